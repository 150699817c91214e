//! A validated attention call.

use super::Validated;
use super::batch::{Batch, Placement};
use super::check::{Arg, optional_view};
use super::key_lists::KeyLists;
use super::overlap::{Named, require_apart};
use crate::dtype::DType;
use crate::error::{Result, error, require};
use crate::request::{self, Attention, Operand, Precision};
use crate::tensor::{Device, Tensor, Workspace};
use crate::view::{Layout, View};
use crate::visibility::{VisibleKeys, Window};

/// Q, K or V as `[B,H,S,D]`, with contiguous rows.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    /// The output's type, int8 or e4m3. A cache may also be in a block format, or hold 16-bit floats
    /// where the output is f32.
    pub values: View<'a>,
    /// f32, indexed as the rows of `values` are. Present exactly when they are 8-bit.
    pub scales: Option<View<'a>>,
    /// int8, indexed likewise. Only beside int8 values.
    pub zero_points: Option<View<'a>>,
    /// Head `h` has the scales of head `h / heads_per_scale`: 1, or the group size for a Q that
    /// is scaled by KV head.
    pub heads_per_scale: usize,
}

impl<'a> Input<'a> {
    fn unscaled(values: View<'a>) -> Self {
        Self { values, scales: None, zero_points: None, heads_per_scale: 1 }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct DynamicMask<'a> {
    /// `[B,Hkv,slots]`: f32, or the output's type.
    pub scores: View<'a>,
    /// At least 1, and at most `max(slots, 1)`.
    pub keep: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Dropout<'a> {
    /// A weight is dropped if its draw of 24 bits is below this.
    pub threshold: u32,
    /// What the other weights are multiplied by.
    pub factor: f32,
    pub seed: u64,
    pub offset: u64,
    /// Those two in memory. On the host they have been read from it.
    pub state: Option<View<'a>>,
}

#[derive(Debug)]
pub struct AttentionProblem<'a> {
    pub batch: Batch<'a>,
    pub q_heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub value_size: usize,
    pub q: Input<'a>,
    pub k: Input<'a>,
    pub v: Input<'a>,
    pub out: View<'a>,
    /// f32, indexed as the rows of `out` are.
    pub lse: Option<View<'a>>,
    /// Indexed as the rows of `out` are, and then by key: bool, or any float type.
    pub mask: Option<View<'a>>,
    /// Every sequence's valid keys, or with `kv_lens` or `k_offsets` their upper bound.
    pub max_kv_len: usize,
    pub kv_lens: Option<View<'a>>,
    /// With neither this nor `start_positions`, a sequence's last row sits at its last valid key.
    pub start_pos: Option<i64>,
    pub start_positions: Option<View<'a>>,
    pub window: Window,
    pub scale: f32,
    /// Positive.
    pub softcap: Option<f32>,
    /// `[Hq]`: f32, or the output's type.
    pub sinks: Option<View<'a>>,
    pub dynamic_mask: Option<DynamicMask<'a>>,
    /// Never beside a dynamic mask.
    pub key_lists: Option<KeyLists<'a>>,
    /// Every sequence's first keys and values, this many, are sequence 0's. A back end may ignore
    /// that. It is at most `batch.slots`, but may exceed a sequence's length, which still hides.
    pub shared_prefix: usize,
    pub precision: Precision,
    pub batch_invariant: bool,
    /// The caller's scratch, as `shape[0]` bytes of any alignment.
    pub workspace: Option<View<'a>>,
    /// Absent if the probability is 0.
    pub dropout: Option<Dropout<'a>>,
    pub(super) _validated: (),
}

impl<'a> AttentionProblem<'a> {
    pub fn new(request: &'a Attention, device: Device) -> Result<Validated<Self>> {
        let q = Arg::new("q", &request.q.values, device)?.rows()?;
        let k = Arg::new("k", &request.k.values, device)?.rows()?;
        let v = Arg::new("v", &request.v.values, device)?.rows()?;
        let out =
            Arg::new("out", request.out.described(), device)?.rows()?.dtype(&DType::FLOATS)?;
        if !q.view.dtype.is_quantized() {
            out.dtype(&[q.dtype(&DType::FLOATS)?.view.dtype])?;
        }
        check_shapes(&q, &k, &v, &out, device)?;
        let batch = Batch::new(device, q, k, placement(request)?)?;

        let [_, q_heads, _, head_size] = q.view.shape;
        let (kv_heads, value_size) = (v.view.shape[1], v.view.head_size());
        require!(
            request.start_pos.is_none() || request.start_positions.is_none(),
            "start_pos and start_positions are both given; expected at most one"
        );
        require!(
            request.shared_prefix <= batch.slots,
            "shared_prefix is {}; expected 0 to {}, the length of the cache",
            request.shared_prefix,
            batch.slots
        );
        let placed = request.start_positions.is_some()
            || request.kv_lens.is_some()
            || request.k_offsets.is_some();
        let mut problem = Self {
            batch,
            q_heads,
            kv_heads,
            head_size,
            value_size,
            q: Input::unscaled(q.view),
            k: Input::unscaled(k.view),
            v: Input::unscaled(v.view),
            out: out.view,
            lse: None,
            mask: None,
            max_kv_len: batch.slots,
            kv_lens: None,
            start_pos: request.start_pos.or((!placed).then_some(0)),
            start_positions: None,
            window: window(request)?,
            scale: scale(request.scale, head_size)?,
            softcap: request.softcap.map(softcap).transpose()?.flatten(),
            sinks: None,
            dynamic_mask: None,
            key_lists: None,
            shared_prefix: request.shared_prefix,
            precision: request.precision,
            batch_invariant: request.batch_invariant,
            workspace: None,
            dropout: None,
            _validated: (),
        };
        problem.add_optional_tensors(request)?;
        if let Some(given) = &request.dropout {
            problem.dropout = dropout(given, request.dropout_state.as_ref(), device)?;
        }
        require_apart(&problem.outputs(), &problem.inputs())?;
        if device == Device::Host {
            problem.check_indices()?;
        }
        Ok(Validated(problem))
    }

    /// Query heads per KV head.
    pub fn group(&self) -> usize {
        self.q_heads / self.kv_heads
    }

    /// As in a [B,S,H,D] cache or a page, where address order goes through all the heads in turn.
    pub fn heads_are_interleaved(&self) -> bool {
        self.batch.page_table.is_some()
            || [&self.k, &self.v]
                .iter()
                .any(|cache| cache.values.strides[1] < cache.values.strides[2])
    }

    /// V is a view of K's first channels, as in latent attention. Their scales may still differ.
    pub fn value_is_in_key(&self) -> bool {
        self.v.values.is_start_of(&self.k.values)
    }

    /// There is nothing to write.
    pub fn is_empty(&self) -> bool {
        self.out.is_empty() || self.batch.size == 0
    }

    /// The keys that a sequence's tokens see. Only for a problem in host memory.
    pub fn visible_keys(&self, sequence: usize) -> VisibleKeys {
        let read = |view: &View| view.integer([sequence]);
        let owned = || self.batch.slots_of(sequence).len().min(self.max_kv_len) as i64;
        let kv_len = self.kv_lens.as_ref().map_or_else(owned, read);
        let start_pos = self.start_pos.or(self.start_positions.as_ref().map(read));
        let start_pos =
            start_pos.unwrap_or_else(|| kv_len - self.batch.tokens_of(sequence).1.len() as i64);
        VisibleKeys::new(self.window, start_pos, kv_len as usize)
    }

    /// In place, so that an absent one costs a test and no copy.
    fn add_optional_tensors(&mut self, request: &'a Attention) -> Result<()> {
        let (batch, dtype, device) = (&self.batch, self.out.dtype, self.out.device);
        for (input, operand, names) in [
            (&mut self.q, &request.q, ["q", "q_scales", "q_zero_points"]),
            (&mut self.k, &request.k, ["k", "k_scales", "k_zero_points"]),
            (&mut self.v, &request.v, ["v", "v_scales", "v_zero_points"]),
        ] {
            if input.values.dtype != dtype
                || operand.scales.is_some()
                || operand.zero_points.is_some()
            {
                *input = converted_input(operand, names, dtype, self.kv_heads, device)?;
            }
        }
        let [q_batch, q_heads, tokens, _] = self.out.shape;
        if let Some(lse) = &request.lse {
            let lse = Arg::new("lse", lse.described(), device)?.dtype(&[DType::F32])?;
            self.lse = Some(lse.shape(&[q_batch, q_heads, tokens])?.view);
        }
        if let Some(mask) = &request.attn_mask {
            let types = [DType::F32, DType::F16, DType::Bf16, DType::Bool];
            let mask = Arg::new("attn_mask", mask, device)?.dtype(&types)?;
            self.mask =
                Some(mask.broadcast_from_right([q_batch, q_heads, tokens, batch.slots])?.view);
        }
        if let Some(kv_lens) = &request.kv_lens {
            self.kv_lens = batch.per_sequence("kv_lens", Some(kv_lens))?;
        }
        if let Some(positions) = &request.start_positions {
            self.start_positions = batch.per_sequence("start_positions", Some(positions))?;
        }
        if let Some(sinks) = &request.sinks {
            let sinks = Arg::new("sinks", sinks, device)?.dtype(&[DType::F32, dtype])?;
            self.sinks = Some(sinks.shape(&[q_heads])?.view);
        }
        if request.key_scores.is_some() || request.keep.is_some() {
            self.dynamic_mask = dynamic_mask(request, batch, self.kv_heads, dtype)?;
        }
        if request.key_indices.is_some() || request.index_block != (1, 1) {
            self.key_lists = Some(KeyLists::new(request, &self.out, self.kv_heads)?);
        }
        if let Some(lent) = &request.workspace {
            self.workspace = Some(workspace(lent, device)?);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn outputs(&self) -> [Named<'_>; 3] {
        [
            ("out", Some(&self.out)),
            ("lse", self.lse.as_ref()),
            ("workspace", self.workspace.as_ref()),
        ]
    }

    #[inline(always)]
    pub(super) fn inputs(&self) -> [Named<'_>; 19] {
        [
            ("q", Some(&self.q.values)),
            ("k", Some(&self.k.values)),
            ("v", Some(&self.v.values)),
            ("q_scales", self.q.scales.as_ref()),
            ("k_scales", self.k.scales.as_ref()),
            ("v_scales", self.v.scales.as_ref()),
            ("q_zero_points", self.q.zero_points.as_ref()),
            ("k_zero_points", self.k.zero_points.as_ref()),
            ("v_zero_points", self.v.zero_points.as_ref()),
            ("attn_mask", self.mask.as_ref()),
            ("kv_lens", self.kv_lens.as_ref()),
            ("start_positions", self.start_positions.as_ref()),
            ("q_offsets", self.batch.q_offsets.as_ref()),
            ("k_offsets", self.batch.k_offsets.as_ref()),
            ("page_table", self.batch.page_table.as_ref()),
            ("sinks", self.sinks.as_ref()),
            ("key_scores", self.dynamic_mask.as_ref().map(|mask| &mask.scores)),
            ("key_indices", self.key_lists.as_ref().map(|lists| &lists.indices)),
            ("dropout_state", self.dropout.as_ref().and_then(|dropout| dropout.state.as_ref())),
        ]
    }

    fn check_indices(&self) -> Result<()> {
        let batch = &self.batch;
        if self.kv_lens.is_none() && batch.page_table.is_none() && self.key_lists.is_none() {
            return Ok(());
        }
        for sequence in 0..batch.size {
            if let Some(kv_lens) = &self.kv_lens {
                let (kv_len, slots) = (kv_lens.integer([sequence]), batch.slots_of(sequence).len());
                require!(
                    (0..=slots as i64).contains(&kv_len),
                    "kv_lens[{sequence}] is {kv_len}; expected 0 to {slots}, the length of its cache"
                );
            }
            // Pages that a window has left behind, or that no list names, may have been given back.
            let (visible, tokens) =
                (self.visible_keys(sequence), batch.tokens_of(sequence).1.len());
            match &self.key_lists {
                Some(lists) => lists.check(batch, sequence, visible)?,
                None => batch.check_pages(sequence, visible.seen_by_any(0..tokens), false)?,
            }
        }
        Ok(())
    }
}

impl Validated<AttentionProblem<'_>> {
    /// Hides every key from `count` on.
    pub fn limit_keys(&mut self, count: usize) {
        self.0.max_kv_len = self.max_kv_len.min(count);
    }
}

fn placement<'a>(request: &'a Attention) -> Result<Placement<'a>> {
    if request.k_offsets.is_some() {
        for (name, by_key) in
            [("attn_mask", &request.attn_mask), ("key_scores", &request.key_scores)]
        {
            if by_key.is_some() {
                return Err(error!(
                    Unsupported,
                    "{name} is given beside k_offsets; expected keys that are padded or paged"
                ));
            }
        }
    }
    Ok(Placement {
        q_offsets: request.q_offsets.as_ref(),
        k_offsets: request.k_offsets.as_ref(),
        page_table: request.page_table.as_ref(),
    })
}

fn check_shapes(q: &Arg, k: &Arg, v: &Arg, out: &Arg, device: Device) -> Result<()> {
    let [q_batch, q_heads, tokens, head_size] = q.view.shape;
    let [pages, kv_heads, page_size, _] = k.view.shape;
    let value_size = v.view.head_size();
    for (name, size, limit_on_cuda) in [("q", head_size, 576), ("v", value_size, 512)] {
        let limit = if device == Device::Host { 4096 } else { limit_on_cuda };
        require!(
            (1..=limit).contains(&size),
            "{name} has head size {size}; expected 1 to {limit} on {device}"
        );
    }
    k.head_size(head_size, "q")?;
    v.size(0, "batch size", pages, "k")?.size(1, "head count", kv_heads, "k")?.size(
        2,
        "sequence length",
        page_size,
        "k",
    )?;
    require!(
        kv_heads > 0 && q_heads % kv_heads == 0,
        "q has {q_heads} heads; expected a multiple of k's {kv_heads} heads, which must be at least 1"
    );
    out.size(0, "batch size", q_batch, "q")?
        .size(1, "head count", q_heads, "q")?
        .size(2, "sequence length", tokens, "q")?
        .size(3, "head size", value_size, "v")?;
    Ok(())
}

/// An input whose type is not simply the output's.
fn converted_input<'a>(
    operand: &Operand<'a>,
    [name, scales_name, zero_points_name]: [&'static str; 3],
    float: DType,
    kv_heads: usize,
    device: Device,
) -> Result<Input<'a>> {
    let values = Arg::new(name, &operand.values, device)?;
    match (operand.scales, operand.zero_points) {
        (None, None) => {
            require!(
                !values.view.dtype.is_quantized(),
                "{} has dtype {} but no {scales_name}; expected scales, or dtype {float}",
                values.name,
                values.view.dtype
            );
            match float {
                DType::F32 => {
                    values.dtype(&[float, DType::F16, DType::Bf16, DType::Q8_0, DType::Q4_0])?
                }
                _ => values.dtype(&[float, DType::Q8_0, DType::Q4_0])?,
            }
        }
        (Some(_), None) => values.dtype(&[DType::I8, DType::E4m3])?,
        (scales, Some(_)) => {
            require!(
                scales.is_some(),
                "{zero_points_name} is given without {scales_name}; expected both"
            );
            values.dtype(&[DType::I8])?
        }
    };
    let [batch, heads, tokens, _] = values.view.shape;
    let by_kv_head = operand
        .scales
        .is_some_and(|scales| kv_heads > 1 && scales.shape().get(1) == Some(&kv_heads));
    let full = [batch, if by_kv_head { kv_heads } else { heads }, tokens, 1];
    let per_row = |name, tensor, dtype| {
        optional_view(name, tensor, device, |arg| arg.dtype(&[dtype])?.broadcast_from_left(full))
    };
    Ok(Input {
        values: values.view,
        scales: per_row(scales_name, operand.scales.as_ref(), DType::F32)?,
        zero_points: per_row(zero_points_name, operand.zero_points.as_ref(), DType::I8)?,
        heads_per_scale: if by_kv_head { (heads / kv_heads).max(1) } else { 1 },
    })
}

fn window(request: &Attention) -> Result<Window> {
    let (left, right) = (request.window_left, request.window_right);
    for (name, bound) in [("window_left", left.unwrap_or(0)), ("window_right", right.unwrap_or(0))]
    {
        require!(bound >= 0, "{name} is {bound}; expected 0 or more");
    }
    Ok(Window { left, right: if request.is_causal { Some(0) } else { right } })
}

fn scale(scale: Option<f64>, head_size: usize) -> Result<f32> {
    let scale = scale.unwrap_or_else(|| (head_size as f64).sqrt().recip());
    require!(
        (scale as f32).is_finite(),
        "scale is {scale:?}; expected a number that is finite in f32"
    );
    Ok(scale as f32)
}

fn softcap(cap: f64) -> Result<Option<f32>> {
    require!(
        cap > 0.0 && (cap as f32).is_normal(),
        "softcap is {cap:?}; expected a positive number that is finite in f32"
    );
    // A cap this high changes no score, and dividing by it would underflow.
    Ok((cap < 1e30).then_some(cap as f32))
}

fn dropout<'a>(
    &request::Dropout { p, seed, offset }: &request::Dropout,
    state: Option<&Tensor<'a>>,
    device: Device,
) -> Result<Option<Dropout<'a>>> {
    require!((0.0..=1.0).contains(&p), "dropout_p is {p:?}; expected 0 to 1");
    let threshold = (p * f64::from(1 << 24) + 0.5) as u32;
    let factor = if p < 1.0 { (1.0 - p).recip() as f32 } else { 0.0 };
    let state =
        optional_view("dropout_state", state, device, |arg| arg.dtype(&[DType::I64])?.shape(&[2]))?;
    let [seed, offset] = match state {
        Some(state) if device == Device::Host => [0, 1].map(|word| state.integer([word]) as u64),
        _ => [seed, offset],
    };
    Ok((p > 0.0).then_some(Dropout { threshold, factor, seed, offset, state }))
}

fn dynamic_mask<'a>(
    request: &'a Attention,
    batch: &Batch,
    kv_heads: usize,
    float: DType,
) -> Result<Option<DynamicMask<'a>>> {
    let scores = optional_view("key_scores", request.key_scores.as_ref(), batch.device, |arg| {
        arg.dtype(&[DType::F32, float])?.shape(&[batch.size, kv_heads, batch.slots])
    })?;
    let keep = request.keep.unwrap_or(0);
    require!(
        scores.is_some() || request.keep.is_none(),
        "keep is {keep} but there are no key_scores; expected both"
    );
    require!(scores.is_none() || keep > 0, "keep is {keep}; expected 1 or more beside key_scores");
    Ok(scores.map(|scores| DynamicMask { scores, keep: keep.min(batch.slots.max(1)) }))
}

fn workspace<'a>(lent: &'a Workspace, device: Device) -> Result<View<'a>> {
    let (data, len, place) = lent.parts();
    require!(place == device, "workspace is on {place}; expected the context's device, {device}");
    require!(len == 0 || !data.is_null(), "workspace is null; expected memory for its {len} bytes");
    require!(
        len <= isize::MAX as usize && data.addr().checked_add(len).is_some(),
        "workspace has a size of {len} bytes, which overflows"
    );
    let layout =
        Layout { data, dtype: DType::I8, device, shape: [len, 1, 1, 1], strides: [1, 0, 0, 0] };
    // SAFETY: these are the workspace's bytes.
    Ok(unsafe { View::new(layout) })
}
