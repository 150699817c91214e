//! The general entry points, on `[B,H,S,D]` tensors with any strides.

use std::ffi::{c_char, c_void};

use super::context::{custom_sdpa_context, with_context};
use super::types::*;
use crate::context::Context;
use crate::error::{Result, error, require};
use crate::request::{Append, Attention, CacheWrite, Dropout, Precision};
use crate::tensor::{Device, Workspace};

/// flags: a row sees no key past its own position.
pub const CUSTOM_SDPA_CAUSAL: u32 = 1;
/// flags: scale is given.
pub const CUSTOM_SDPA_HAS_SCALE: u32 = 2;
/// flags: start_pos is given.
pub const CUSTOM_SDPA_HAS_START_POS: u32 = 4;
/// flags: window_left is given.
pub const CUSTOM_SDPA_HAS_WINDOW_LEFT: u32 = 8;
/// flags: window_right is given.
pub const CUSTOM_SDPA_HAS_WINDOW_RIGHT: u32 = 16;
/// flags: a sequence's result must not depend on the rest of the batch. Always so on the CPU,
/// except beside a shared prefix.
pub const CUSTOM_SDPA_BATCH_INVARIANT: u32 = 32;
const KNOWN_FLAGS: u32 = 63;

/// An attention call. Zero it, set struct_size, q, k, v and out, and then what you need.
/// Every tensor is on the context's device. Lengths, positions and pages are int32 or int64.
#[repr(C)]
pub struct custom_sdpa_attention_args {
    /// sizeof(custom_sdpa_attention_args).
    pub struct_size: u32,
    /// Any of the flags above. A field that has a flag must be zero without it.
    pub flags: u32,
    /// [B,Hq,Sq,D]. Each of q, k and v has out's type, or is int8 or e4m3 with scales. k and v may
    /// also be in a block format, or be f16 or bf16 where out is f32.
    pub q: Descriptor,
    /// [B,Hkv,Sk,D], or [pages,Hkv,page size,D] with page_table. Hq is a multiple of Hkv.
    pub k: Descriptor,
    /// As k, with a last dimension Dv of its own.
    pub v: Descriptor,
    /// [B,Hq,Sq,Dv]: f32, f16 or bf16.
    pub out: Descriptor,
    /// Receives each row's natural log-sum-exp: f32 [B,Hq,Sq].
    pub lse: Descriptor,
    /// Additive (of any float type) or bool (true: visible); broadcast against [B,Hq,Sq,Sk] from
    /// the right.
    pub attn_mask: Descriptor,
    /// Multiplies Q*K; 1/sqrt(D) by default.
    pub scale: f64,
    /// The position of row 0, of any value. By default kv_lens - Sq with kv_lens, else 0.
    pub start_pos: i64,
    /// [B]: a start_pos for each sequence.
    pub start_positions: Descriptor,
    /// [B]: how many keys of each sequence are valid.
    pub kv_lens: Descriptor,
    /// [B+1]: sequence b owns tokens q_offsets[b] to q_offsets[b+1] of q, out, lse and attn_mask,
    /// whose batch size is then 1.
    pub q_offsets: Descriptor,
    /// [B,pages per sequence]: the pages of k and v that hold each sequence's keys, in order.
    pub page_table: Descriptor,
    /// A row at position p sees no key before p - window_left.
    pub window_left: i64,
    /// A row at position p sees no key past p + window_right.
    pub window_right: i64,
    /// c in score = c * tanh(score / c); 0 for none.
    pub softcap: f64,
    /// [Hq], f32 or out's type: one more logit for each head, which carries no value.
    pub sinks: Descriptor,
    /// An 8-bit element x stands for (x - zero point) * scale. Scales are f32, broadcast from the
    /// left against their tensor's first three dimensions: [1], [B,H], [B,H,S] or [B,H,S,1].
    /// Those of q may also have Hkv heads.
    pub q_scales: Descriptor,
    pub k_scales: Descriptor,
    pub v_scales: Descriptor,
    /// Optional, beside int8 values: int8, broadcast like the scales.
    pub q_zero_points: Descriptor,
    pub k_zero_points: Descriptor,
    pub v_zero_points: Descriptor,
    /// [B,Hkv,Sk], f32 or out's type: the dynamic mask. Each row keeps the best-scoring keys among
    /// those that it may see, the earlier on a tie, and adds their scores to its logits.
    pub key_scores: Descriptor,
    /// How many keys each row keeps.
    pub keep: i64,
    /// A CUSTOM_SDPA_PRECISION_* value.
    pub precision: i64,
    /// Used in place of the context's own scratch. It needs no alignment or contents.
    pub workspace: *mut c_void,
    /// In bytes; at least what custom_sdpa_workspace_size reports.
    pub workspace_size: usize,
    /// [B+1]: sequence b owns keys k_offsets[b] to k_offsets[b+1] of k and v, whose batch size is
    /// then 1. They place the rows as kv_lens do. Not beside page_table, attn_mask or key_scores.
    pub k_offsets: Descriptor,
    /// From 0 to 1: drops weights after the softmax with this probability, and scales
    /// the others by 1/(1-p). The seed, the offset and a weight's position alone decide, so give
    /// the backward pass the same values, and each other call another offset.
    pub dropout_p: f64,
    pub dropout_seed: u64,
    pub dropout_offset: u64,
    /// [B, 1 or Hkv or Hq, ceil(Sq/r), n]: rows i*r to i*r+r-1 see only the blocks that list i
    /// names. Index x stands for the sequence's keys x*c to x*c+c-1, and -1 for none. The order is
    /// free, and a block that is listed twice counts twice. An index past the cache is refused on
    /// the host and hidden on CUDA. With q_offsets it is indexed as q is, and r is 1.
    pub key_indices: Descriptor,
    /// r and c; 0 stands for 1.
    pub index_block_rows: i64,
    pub index_block_keys: i64,
    /// A promise that every sequence's first keys and values, this many, are sequence 0's, so
    /// that they can be read once for the whole batch.
    pub shared_prefix: i64,
    /// int64 [2]: the dropout's seed and offset, in place of dropout_seed and dropout_offset. The
    /// device reads them, so each replay of a graph can have others.
    pub dropout_state: Descriptor,
}

/// An append to one cache, or to a K and a V cache at once. Zero it, and set struct_size.
#[repr(C)]
pub struct custom_sdpa_append_args {
    /// sizeof(custom_sdpa_append_args).
    pub struct_size: u32,
    /// Must be 0.
    pub flags: u32,
    /// [B,H,S,D]: the cache's type, or a float type to be quantised into int8, e4m3 or a block format.
    pub key: Descriptor,
    /// [B,H,slots,D], or [pages,H,page size,D] with page_table.
    pub key_cache: Descriptor,
    /// To quantise with given scales: f32, broadcast from the left against the cache's first three
    /// dimensions.
    pub key_fixed_scales: Descriptor,
    /// To quantise each token by its largest magnitude: f32, shaped as the cache's first three
    /// dimensions. Receives the scales.
    pub key_token_scales: Descriptor,
    /// The same four for a second cache, or all NULL, as for a latent cache. value_cache may be a
    /// view of key_cache's first channels, which then receive value.
    pub value: Descriptor,
    pub value_cache: Descriptor,
    pub value_fixed_scales: Descriptor,
    pub value_token_scales: Descriptor,
    /// The position of token 0.
    pub start_pos: i64,
    /// [B]: a start_pos for each sequence.
    pub start_positions: Descriptor,
    /// [B,S]: a position for each token, or -1 to skip it. Of two tokens with one position, the
    /// later stays.
    pub indices: Descriptor,
    /// As in custom_sdpa_attention_args. A token whose page is -1 is skipped.
    pub q_offsets: Descriptor,
    pub page_table: Descriptor,
}

/// Computes attention. A row that sees no key gets zeros, and a log-sum-exp of -inf or its sink.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_attention(
    ctx: *mut custom_sdpa_context,
    args: *const custom_sdpa_attention_args,
) -> i32 {
    // SAFETY: the pointers are as the header asks.
    unsafe { with_request(ctx, args, &Context::attention) }
}

/// Reports the bytes of workspace that this call needs in this context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_workspace_size(
    ctx: *mut custom_sdpa_context,
    args: *const custom_sdpa_attention_args,
    bytes: *mut usize,
) -> i32 {
    // SAFETY: the pointers are as the header asks.
    unsafe {
        with_request(ctx, args, &|context, request| {
            result_slot("bytes", bytes)?.write(context.workspace_size(request)?);
            Ok(())
        })
    }
}

/// Names the kernel that this call would run on, in a static string. It is for logs: names may
/// change between releases.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_kernel_name(
    ctx: *mut custom_sdpa_context,
    args: *const custom_sdpa_attention_args,
    name: *mut *const c_char,
) -> i32 {
    // SAFETY: the pointers are as the header asks.
    unsafe {
        with_request(ctx, args, &|context, request| {
            result_slot("name", name)?.write(context.kernel_name(request)?.as_ptr());
            Ok(())
        })
    }
}

/// Writes new tokens into their caches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_append(
    ctx: *mut custom_sdpa_context,
    args: *const custom_sdpa_append_args,
) -> i32 {
    // SAFETY: the pointers are as the header asks.
    unsafe { with_context(ctx, |context| context.append(&append(read_struct("args", args)?)?)) }
}

/// Merges 1 to 32 results over separate sets of keys into the result over all of them.
/// part_outs and part_lses are arrays of count descriptors, typed and shaped as out, [B,H,S,D],
/// and lse, f32 [B,H,S]. lse may be NULL. Give sinks to only one of the parts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_merge(
    ctx: *mut custom_sdpa_context,
    part_outs: Descriptor,
    part_lses: Descriptor,
    count: usize,
    out: Descriptor,
    lse: Descriptor,
) -> i32 {
    // SAFETY: the pointers are as the header asks.
    unsafe {
        let parts = (0..count).map(|i| {
            Ok((part_outs.nth(i).input("part_outs")?, part_lses.nth(i).input("part_lses")?))
        });
        with_context(ctx, |context| {
            context.merge_parts(parts, out.output("out")?, lse.optional_output("lse")?)
        })
    }
}

/// The dynamic mask's scores, as f32 [B,H,S], of the tokens in v, [B,H,S,D]:
/// exp(a[h] * softplus(dt_weight[h] . x + dt_bias[h])), where x is a token's H*D values.
/// dt_weight is [H,H*D], a and dt_bias (which may be NULL) are [H]; each is f32 or v's type.
/// When decoding, pass the new tokens, and their slice of the score cache as out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_key_scores(
    ctx: *mut custom_sdpa_context,
    v: Descriptor,
    dt_weight: Descriptor,
    dt_bias: Descriptor,
    a: Descriptor,
    out: Descriptor,
) -> i32 {
    let body = |context: &mut Context| {
        let (dt_weight, dt_bias) = (dt_weight.input("dt_weight")?, dt_bias.optional("dt_bias")?);
        context.key_scores(v.input("v")?, dt_weight, dt_bias, a.input("a")?, out.output("out")?)
    };
    // SAFETY: the pointers are as the header asks.
    unsafe { with_context(ctx, body) }
}

/// # Safety
/// `ctx`, `args` and the pointers in it are as the header asks.
#[inline(never)]
pub(super) unsafe fn with_request(
    ctx: *mut custom_sdpa_context,
    args: *const custom_sdpa_attention_args,
    body: &dyn Fn(&mut Context, &Attention) -> Result<()>,
) -> i32 {
    // SAFETY: the caller's promise.
    unsafe {
        with_context(ctx, |context| {
            let args = read_struct("args", args)?;
            require_known_flags(args.flags, KNOWN_FLAGS)?;
            let (q, k, v) = (args.q.input("q")?, args.k.input("k")?, args.v.input("v")?);
            let mut request = Attention::new(q, k, v, args.out.output("out")?);
            set_options(&mut request, &args, context.device())?;
            body(context, &request)
        })
    }
}

/// # Safety
/// The workspace is as the header asks.
unsafe fn set_options(
    request: &mut Attention,
    args: &custom_sdpa_attention_args,
    device: Device,
) -> Result<()> {
    args.q_scales.set_if_given("q_scales", &mut request.q.scales)?;
    args.q_zero_points.set_if_given("q_zero_points", &mut request.q.zero_points)?;
    args.k_scales.set_if_given("k_scales", &mut request.k.scales)?;
    args.k_zero_points.set_if_given("k_zero_points", &mut request.k.zero_points)?;
    args.v_scales.set_if_given("v_scales", &mut request.v.scales)?;
    args.v_zero_points.set_if_given("v_zero_points", &mut request.v.zero_points)?;
    args.attn_mask.set_if_given("attn_mask", &mut request.attn_mask)?;
    args.start_positions.set_if_given("start_positions", &mut request.start_positions)?;
    args.kv_lens.set_if_given("kv_lens", &mut request.kv_lens)?;
    args.q_offsets.set_if_given("q_offsets", &mut request.q_offsets)?;
    args.k_offsets.set_if_given("k_offsets", &mut request.k_offsets)?;
    args.page_table.set_if_given("page_table", &mut request.page_table)?;
    args.sinks.set_if_given("sinks", &mut request.sinks)?;
    args.key_scores.set_if_given("key_scores", &mut request.key_scores)?;
    args.key_indices.set_if_given("key_indices", &mut request.key_indices)?;
    args.dropout_state.set_if_given("dropout_state", &mut request.dropout_state)?;
    let (rows, keys, prefix) = (args.index_block_rows, args.index_block_keys, args.shared_prefix);
    require!(
        rows >= 0 && keys >= 0,
        "index_block is ({rows}, {keys}); expected sizes of 1 or more"
    );
    require!(prefix >= 0, "shared_prefix is {prefix}; expected 0 or more");
    request.index_block = (rows.max(1) as usize, keys.max(1) as usize);
    request.shared_prefix = prefix as usize;
    let &custom_sdpa_attention_args { flags, keep, workspace, workspace_size, .. } = args;
    require!(keep >= 0, "keep is {keep}; expected 1 or more beside key_scores");
    request.lse = args.lse.optional_output("lse")?;
    request.is_causal = flags & CUSTOM_SDPA_CAUSAL != 0;
    request.scale = flagged("scale", args.scale, flags & CUSTOM_SDPA_HAS_SCALE)?;
    request.start_pos = flagged("start_pos", args.start_pos, flags & CUSTOM_SDPA_HAS_START_POS)?;
    request.window_left =
        flagged("window_left", args.window_left, flags & CUSTOM_SDPA_HAS_WINDOW_LEFT)?;
    request.window_right =
        flagged("window_right", args.window_right, flags & CUSTOM_SDPA_HAS_WINDOW_RIGHT)?;
    request.softcap = (args.softcap != 0.0).then_some(args.softcap);
    request.keep = (keep != 0).then_some(keep as usize);
    request.precision = precision(args.precision)?;
    request.batch_invariant = flags & CUSTOM_SDPA_BATCH_INVARIANT != 0;
    let (p, seed, offset) = (args.dropout_p, args.dropout_seed, args.dropout_offset);
    request.dropout = (p != 0.0).then_some(Dropout { p, seed, offset });
    request.workspace = (!workspace.is_null() || workspace_size != 0)
        // SAFETY: the caller's promise.
        .then(|| unsafe { Workspace::from_raw(workspace, workspace_size, device) });
    Ok(())
}

fn append<'a>(args: custom_sdpa_append_args) -> Result<Append<'a>> {
    require_known_flags(args.flags, 0)?;
    let key = CacheWrite {
        tokens: args.key.input("key")?,
        cache: args.key_cache.output("key_cache")?,
        fixed_scales: args.key_fixed_scales.optional("key_fixed_scales")?,
        token_scales: args.key_token_scales.optional_output("key_token_scales")?,
    };
    let value = || -> Result<_> {
        Ok(CacheWrite {
            tokens: args.value.input("value")?,
            cache: args.value_cache.output("value_cache")?,
            fixed_scales: args.value_fixed_scales.optional("value_fixed_scales")?,
            token_scales: args.value_token_scales.optional_output("value_token_scales")?,
        })
    };
    let value_fields =
        [args.value, args.value_cache, args.value_fixed_scales, args.value_token_scales];
    let value = value_fields.iter().any(|field| field.is_given()).then(value).transpose()?;
    Ok(Append {
        start_pos: args.start_pos,
        start_positions: args.start_positions.optional("start_positions")?,
        indices: args.indices.optional("indices")?,
        q_offsets: args.q_offsets.optional("q_offsets")?,
        page_table: args.page_table.optional("page_table")?,
        ..Append::new(key, value)
    })
}

pub(super) fn require_known_flags(flags: u32, known: u32) -> Result<()> {
    match flags & !known {
        0 => Ok(()),
        unknown => Err(error!(
            Unsupported,
            "flags has bits {unknown:#x}, which this version does not know; expected only {known:#x}"
        )),
    }
}

/// A value without its flag is a mistake, and would otherwise be ignored in silence.
fn flagged<T: Default + PartialEq + std::fmt::Display>(
    name: &str,
    value: T,
    flag: u32,
) -> Result<Option<T>> {
    require!(
        flag != 0 || value == T::default(),
        "{name} is {value} but its CUSTOM_SDPA_HAS_ bit is not in flags; expected both"
    );
    Ok((flag != 0).then_some(value))
}

fn precision(code: i64) -> Result<Precision> {
    let all = [Precision::Exact, Precision::Int8, Precision::Int8Fp8, Precision::Fp8];
    all.into_iter()
        .find(|&precision| precision as i64 == code)
        .ok_or_else(|| error!(InvalidArgument, "precision is {code}; expected 0 to 3"))
}
