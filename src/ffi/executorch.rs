//! The entry points that are shaped like ExecuTorch's ops. Seq-dim flags become strides here.

use super::context::{custom_sdpa_context, with_context};
use super::types::Descriptor;
use crate::context::Context;
use crate::dtype::DType;
use crate::error::{Result, require};
use crate::problem::{AppendProblem, AttentionProblem, Validated, require_apart, require_room};
use crate::request::{Append, Attention, CacheWrite};
use crate::tensor::{Device, Tensor, TensorMut};

/// Attention over a KV cache, as ExecuTorch's custom_sdpa: f32, f16 or bf16.
///
/// Each flag is false for [B,S,H,D] and true for [B,H,S,D]. is_seq_dim_2 is for q and out.
/// Row i sees
///   with is_causal:  keys 0 to start_pos + i, inclusive
///   with attn_mask:  every slot of the cache that the mask allows, wherever start_pos is
///   with both:       what both allow
///   with neither:    the first start_pos + Sq keys.
/// attn_mask may be NULL, and so may scale, for 1/sqrt(D). dropout_p is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_out(
    ctx: *mut custom_sdpa_context,
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    start_pos: i64,
    attn_mask: Descriptor,
    dropout_p: f64,
    is_causal: bool,
    scale: *const f64,
    is_seq_dim_2: bool,
    is_k_seq_dim_2: bool,
    is_v_seq_dim_2: bool,
    out: Descriptor,
) -> i32 {
    let seq_dim_2 = [is_seq_dim_2, is_k_seq_dim_2, is_v_seq_dim_2];
    let op = Op {
        qkv: [q, k, v],
        start_pos,
        attn_mask,
        _dropout_p: dropout_p,
        is_causal,
        scale,
        seq_dim_2,
        out,
    };
    // SAFETY: the pointers are as the header asks.
    unsafe {
        with_context(ctx, |context| context.attend(&*problem(&op.request()?, context.device())?))
    }
}

/// custom_sdpa_out by the standard, untiled algorithm: two cblas_sgemm calls with a softmax between
/// them. For f32 on the host, in a build with BLAS; at most 1 GiB of scores for one head.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_gemm_out(
    ctx: *mut custom_sdpa_context,
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    start_pos: i64,
    attn_mask: Descriptor,
    dropout_p: f64,
    is_causal: bool,
    scale: *const f64,
    is_seq_dim_2: bool,
    is_k_seq_dim_2: bool,
    is_v_seq_dim_2: bool,
    out: Descriptor,
) -> i32 {
    let seq_dim_2 = [is_seq_dim_2, is_k_seq_dim_2, is_v_seq_dim_2];
    let op = Op {
        qkv: [q, k, v],
        start_pos,
        attn_mask,
        _dropout_p: dropout_p,
        is_causal,
        scale,
        seq_dim_2,
        out,
    };
    // SAFETY: the pointers are as the header asks.
    unsafe {
        with_context(ctx, |context| {
            context.attend_untiled(&*problem(&op.request()?, context.device())?)
        })
    }
}

/// Writes key and value into their caches at start_pos, and then does custom_sdpa_out over the
/// caches, as ExecuTorch's sdpa_with_kv_cache. is_seq_dim_2 is for q, key, value and out; the other
/// two flags are for the caches. A refusal leaves both caches as they were.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_with_kv_cache_out(
    ctx: *mut custom_sdpa_context,
    q: Descriptor,
    key: Descriptor,
    value: Descriptor,
    key_cache: Descriptor,
    value_cache: Descriptor,
    start_pos: i64,
    attn_mask: Descriptor,
    dropout_p: f64,
    is_causal: bool,
    scale: *const f64,
    is_seq_dim_2: bool,
    is_k_seq_dim_2: bool,
    is_v_seq_dim_2: bool,
    out: Descriptor,
) -> i32 {
    let (qkv, seq_dim_2) =
        ([q, key_cache, value_cache], [is_seq_dim_2, is_k_seq_dim_2, is_v_seq_dim_2]);
    let op =
        Op { qkv, start_pos, attn_mask, _dropout_p: dropout_p, is_causal, scale, seq_dim_2, out };
    let body = |context: &mut Context| {
        let key =
            cache_write(("key", key, is_seq_dim_2), ("key_cache", key_cache, is_k_seq_dim_2))?;
        let value = cache_write(
            ("value", value, is_seq_dim_2),
            ("value_cache", value_cache, is_v_seq_dim_2),
        )?;
        let (append, attention) =
            (Append::new(key, Some(value)).start_pos(start_pos), op.request()?);
        let append = AppendProblem::new(&append, context.device())?;
        let attention = problem(&attention, context.device())?;
        let (new, rows) = (append.batch.tokens, attention.batch.tokens);
        require!(new == rows, "key has sequence length {new}; expected {rows}, to match q");
        require_apart(
            &[
                ("key_cache", Some(&attention.k.values)),
                ("value_cache", Some(&attention.v.values)),
                ("out", Some(&attention.out)),
            ],
            &[
                ("q", Some(&attention.q.values)),
                ("key", Some(&append.key.tokens)),
                ("value", append.value.as_ref().map(|value| &value.tokens)),
                ("attn_mask", attention.mask.as_ref()),
            ],
        )?;
        context.write_cache_and_attend(&append, &attention)
    };
    // SAFETY: the pointers are as the header asks.
    unsafe { with_context(ctx, body) }
}

/// custom_sdpa_out on int8 q, k and v, as ExecuTorch's custom_quantized_sdpa. An element x stands
/// for (x - zero point) * scale. The zero points (int8, or NULL for 0) and the scales (f32) have
/// their tensor's shape and layout, with a last dimension of 1. out is f32, f16 or bf16.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_quantized_out(
    ctx: *mut custom_sdpa_context,
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    start_pos: i64,
    attn_mask: Descriptor,
    dropout_p: f64,
    is_causal: bool,
    scale: *const f64,
    q_zero_points: Descriptor,
    q_scales: Descriptor,
    k_zero_points: Descriptor,
    k_scales: Descriptor,
    v_zero_points: Descriptor,
    v_scales: Descriptor,
    is_seq_dim_2: bool,
    is_k_seq_dim_2: bool,
    is_v_seq_dim_2: bool,
    out: Descriptor,
) -> i32 {
    let seq_dim_2 = [is_seq_dim_2, is_k_seq_dim_2, is_v_seq_dim_2];
    let op = Op {
        qkv: [q, k, v],
        start_pos,
        attn_mask,
        _dropout_p: dropout_p,
        is_causal,
        scale,
        seq_dim_2,
        out,
    };
    let body = |context: &mut Context| {
        let mut request = op.request()?;
        let operands = [
            ("q", &mut request.q, ("q_scales", q_scales), ("q_zero_points", q_zero_points)),
            ("k", &mut request.k, ("k_scales", k_scales), ("k_zero_points", k_zero_points)),
            ("v", &mut request.v, ("v_scales", v_scales), ("v_zero_points", v_zero_points)),
        ];
        for ((name, operand, scales, zero_points), flag) in operands.into_iter().zip(seq_dim_2) {
            let dtype = operand.values.dtype();
            require!(dtype == DType::I8, "{name} has dtype {dtype}; expected int8");
            let per_token = |(name, descriptor): (&str, Descriptor)| {
                let tensor = descriptor.input(name)?;
                let rank = tensor.shape().len();
                require!(rank == 4, "{name} has rank (ndim) {rank}; expected 4 dimensions");
                Ok(heads_first(tensor, flag))
            };
            operand.scales = Some(per_token(scales)?);
            operand.zero_points =
                zero_points.1.is_given().then(|| per_token(zero_points)).transpose()?;
        }
        context.attend(&*problem(&request, context.device())?)
    };
    // SAFETY: the pointers are as the header asks.
    unsafe { with_context(ctx, body) }
}

/// Copies value into cache from start_pos on, as ExecuTorch's update_cache. Both have one dtype.
/// Each flag is false for [B,S,H,D] and true for [B,H,S,D].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_update_cache(
    ctx: *mut custom_sdpa_context,
    value: Descriptor,
    cache: Descriptor,
    start_pos: i64,
    is_value_seq_dim_2: bool,
    is_cache_seq_dim_2: bool,
) -> i32 {
    let body = |context: &mut Context| {
        let write = cache_write(
            ("value", value, is_value_seq_dim_2),
            ("cache", cache, is_cache_seq_dim_2),
        )?;
        update_cache(context, &Append { start_pos, ..Append::new(write, None) })
    };
    // SAFETY: the pointers are as the header asks.
    unsafe { with_context(ctx, body) }
}

/// custom_sdpa_update_cache with a slot for each token: indices is int64 or int32 [B,S]. Of two
/// tokens with one slot, the later stays.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_update_cache_with_indices(
    ctx: *mut custom_sdpa_context,
    value: Descriptor,
    cache: Descriptor,
    indices: Descriptor,
    is_value_seq_dim_2: bool,
    is_cache_seq_dim_2: bool,
) -> i32 {
    let body = |context: &mut Context| {
        let write = cache_write(
            ("value", value, is_value_seq_dim_2),
            ("cache", cache, is_cache_seq_dim_2),
        )?;
        update_cache(
            context,
            &Append { indices: Some(indices.input("indices")?), ..Append::new(write, None) },
        )
    };
    // SAFETY: the pointers are as the header asks.
    unsafe { with_context(ctx, body) }
}

/// The arguments that the attention ops share.
struct Op {
    qkv: [Descriptor; 3],
    start_pos: i64,
    attn_mask: Descriptor,
    /// Ignored, as in ExecuTorch: this is inference.
    _dropout_p: f64,
    is_causal: bool,
    scale: *const f64,
    seq_dim_2: [bool; 3],
    out: Descriptor,
}

impl Op {
    fn request<'a>(&self) -> Result<Attention<'a>> {
        let operand = |i: usize, name| Ok(heads_first(self.qkv[i].input(name)?, self.seq_dim_2[i]));
        let (q, k, v) = (operand(0, "q")?, operand(1, "k")?, operand(2, "v")?);
        let out = output(("out", self.out, self.seq_dim_2[0]))?;
        Ok(Attention {
            attn_mask: self.attn_mask.optional("attn_mask")?,
            is_causal: self.is_causal,
            // SAFETY: an `Op` holds C's arguments, which are as the header asks.
            scale: unsafe { self.scale.as_ref() }.copied(),
            start_pos: Some(self.start_pos),
            ..Attention::new(q, k, v, out)
        })
    }
}

/// Applies ExecuTorch's rule: the valid keys end with the last row, unless a mask alone decides.
fn problem<'a>(request: &'a Attention, device: Device) -> Result<Validated<AttentionProblem<'a>>> {
    let mut problem = AttentionProblem::new(request, device)?;
    let start_pos = request.start_pos.unwrap_or(0);
    require!(start_pos >= 0, "start_pos is {start_pos}; expected 0 or more");
    if request.is_causal || request.attn_mask.is_none() {
        require_room("start_pos", start_pos, problem.batch.tokens, problem.batch.slots)?;
        problem.limit_keys(start_pos as usize + problem.batch.tokens);
    }
    Ok(problem)
}

fn update_cache(context: &mut Context, request: &Append) -> Result<()> {
    context.write_cache(&*AppendProblem::of_update_cache(request, context.device())?)
}

/// A tensor's name, its descriptor and its seq-dim flag.
type Flagged = (&'static str, Descriptor, bool);

fn cache_write<'a>((name, tokens, flag): Flagged, cache: Flagged) -> Result<CacheWrite<'a>> {
    Ok(CacheWrite::new(heads_first(tokens.input(name)?, flag), output(cache)?))
}

fn output<'a>((name, descriptor, is_seq_dim_2): Flagged) -> Result<TensorMut<'a>> {
    let tensor = descriptor.output(name)?;
    Ok(if is_seq_dim_2 { tensor } else { tensor.transposed() })
}

fn heads_first(tensor: Tensor, is_seq_dim_2: bool) -> Tensor {
    if is_seq_dim_2 { tensor } else { tensor.transposed() }
}
