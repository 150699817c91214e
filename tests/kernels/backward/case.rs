//! Describes a training step's attention, makes its tensors, and runs both passes on them.

use custom_sdpa::DType::{Bf16, F16, F32};
use custom_sdpa::{
    Attention, Context, DType, Device, Dropout, Gradients, Tensor, TensorMut, Workspace,
};
use fastrand::Rng;

use crate::data::Data;

/// The types of Q and of the cache.
pub const TYPES: [[DType; 2]; 4] = [[F32; 2], [F16; 2], [Bf16; 2], [F32, Bf16]];

/// Each sequence has one token and three keys fewer than the one before, where it can.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Packing {
    /// With `kv_lens`.
    Padded,
    /// With `q_offsets` too, and a token at each end that no sequence owns.
    Queries,
    /// With `q_offsets` and `k_offsets`.
    Both,
}

/// Each sequence's last row sits at its last key.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub types: [DType; 2],
    pub batch: usize,
    pub packing: Packing,
    pub kv_heads: usize,
    pub group: usize,
    pub tokens: usize,
    pub keys: usize,
    pub head_size: usize,
    pub value_size: usize,
    pub scale: f64,
    pub causal: bool,
    pub window: Option<i64>,
    pub softcap: Option<f64>,
    pub keep: Option<usize>,
    /// The dimensions along which the mask varies.
    pub mask: Option<[bool; 4]>,
    pub sinks: bool,
    pub grad_lse: bool,
    pub dropout: Option<Dropout>,
}

pub const PLAIN: Case = Case {
    types: TYPES[0],
    batch: 1,
    packing: Packing::Padded,
    kv_heads: 1,
    group: 1,
    tokens: 20,
    keys: 40,
    head_size: 8,
    value_size: 8,
    scale: 0.3,
    causal: true,
    window: None,
    softcap: None,
    keep: None,
    mask: None,
    sinks: false,
    grad_lse: false,
    dropout: None,
};

/// Row-major: the output, and the gradients of Q, K, V, the mask, the sinks and the key scores.
pub type Results = [Vec<f64>; 7];
pub const NAMES: [&str; 7] = ["out", "dQ", "dK", "dV", "the mask's", "the sinks'", "the scores'"];

/// The tensors of a case. Batch and heads share the first dimension of each `Data`.
pub struct Inputs {
    pub case: Case,
    /// The batch size, heads and length of Q, and of the cache.
    pub q_shape: [usize; 3],
    pub k_shape: [usize; 3],
    pub mask_shape: [usize; 4],
    pub q_offsets: Vec<i32>,
    pub k_offsets: Vec<i32>,
    pub kv_lens: Vec<i32>,
    pub q: Data,
    pub k: Data,
    pub v: Data,
    pub grad_out: Data,
    pub grad_lse: Vec<f32>,
    pub mask: Vec<f32>,
    pub sinks: Vec<f32>,
    pub key_scores: Vec<f32>,
}

impl Inputs {
    /// The slots past the longest sequence are NaN.
    pub fn random(case: Case, seed: u64) -> Self {
        let Case { types, batch, packing, kv_heads, tokens, keys, head_size, value_size, .. } =
            case;
        let (heads, mut rng) = (kv_heads * case.group, Rng::with_seed(seed));
        let lens =
            |most: usize, step: usize| (0..batch).map(move |b| most.saturating_sub(step * b));
        let offsets = |most, step| -> Vec<i32> {
            (0..=batch).map(|b| 1 + lens(most, step).take(b).sum::<usize>() as i32).collect()
        };
        let (q_offsets, k_offsets) = (offsets(tokens, 1), offsets(keys, 3));
        let q_shape = match packing {
            Packing::Padded => [batch, heads, tokens],
            _ => [1, heads, q_offsets[batch] as usize + 1],
        };
        let (k_batch, valid) =
            if packing == Packing::Both { (1, k_offsets[batch] as usize) } else { (batch, keys) };
        let k_shape = [k_batch, kv_heads, valid + 2 * (seed as usize % 2)];
        let mut random = |dtype, [batch, heads, len]: [usize; 3], size, valid| {
            let heads_first = rng.bool();
            Data::random(&mut rng.fork(), dtype, [batch * heads, len, size], valid, heads_first)
        };
        let q = random(types[0], q_shape, head_size, usize::MAX);
        let grad_out = random(types[0], q_shape, value_size, usize::MAX);
        let k = random(types[1], k_shape, head_size, valid);
        let v = random(types[1], k_shape, value_size, valid);
        let (varies, full) =
            (case.mask.unwrap_or_default(), [q_shape[0], heads, q_shape[2], k_shape[2]]);
        let mask_shape: [usize; 4] = std::array::from_fn(|i| if varies[i] { full[i] } else { 1 });
        // Runs of biased, hidden and unbiased keys, long enough to cover whole tiles.
        let first_run = if varies[3] { rng.usize(..3) } else { 0 };
        let addend = |i: usize| match (first_run + i % mask_shape[3] / 140) % 3 {
            0 if rng.u8(..8) > 0 => rng.f32(),
            0 | 1 => f32::NEG_INFINITY,
            _ => 0.0,
        };
        let mask = (0..mask_shape.iter().product()).map(addend).collect();
        let mut floats = |count| (0..count).map(|_| f32::from(rng.i8(-20..20)) / 16.0).collect();
        Self {
            kv_lens: lens(keys, 3).map(|len| len as i32).collect(),
            grad_lse: floats(q_shape.iter().product()),
            sinks: floats(heads),
            key_scores: floats(k_shape.iter().product()),
            case,
            q_shape,
            k_shape,
            mask_shape,
            q_offsets,
            k_offsets,
            q,
            k,
            v,
            grad_out,
            mask,
        }
    }

    /// Both passes. The outputs and the backward pass's workspace start as NaN.
    pub fn run(&self, context: &mut Context) -> Results {
        let Self { case, q_shape, k_shape, .. } = self;
        let blank = |dtype, [batch, heads, len]: [usize; 3], size, valid, heads_first| {
            Data::random(&mut Rng::new(), dtype, [batch * heads, len, size], valid, heads_first)
        };
        let mut out = blank(case.types[0], *q_shape, case.value_size, 0, false);
        let mut grad_q = blank(case.types[0], *q_shape, case.head_size, 0, true);
        let mut grad_k = blank(case.types[1], *k_shape, case.head_size, 0, false);
        let mut grad_v = blank(case.types[1], *k_shape, case.value_size, 0, true);
        let given = [case.mask.is_some(), case.sinks, case.keep.is_some()];
        let [mut lse, mut grad_mask, mut grad_sinks, mut grad_scores] =
            [&self.grad_lse, &self.mask, &self.sinks, &self.key_scores]
                .map(|like| vec![f32::NAN; like.len()]);
        let mut workspace = Vec::new();

        let [q, k, v] = [(&self.q, q_shape), (&self.k, k_shape), (&self.v, k_shape)]
            .map(|(data, shape)| batched(data.operand().values, shape[0]));
        let mut call = Attention::new(q, k, v, batched_mut(out.output(), q_shape[0]))
            .lse(TensorMut::new(&mut lse, q_shape).unwrap())
            .is_causal(case.causal)
            .scale(case.scale);
        (call.window_left, call.softcap) = (case.window, case.softcap);
        (call.keep, call.dropout) = (case.keep, case.dropout);
        let indices = |values| Some(Tensor::new::<i32>(values, &[values.len()]).unwrap());
        call.q_offsets = indices(&self.q_offsets).filter(|_| case.packing != Packing::Padded);
        call.k_offsets = indices(&self.k_offsets).filter(|_| case.packing == Packing::Both);
        call.kv_lens = indices(&self.kv_lens).filter(|_| case.packing != Packing::Both);
        let mut gradients = Gradients::new(
            batched(self.grad_out.operand().values, q_shape[0]),
            batched_mut(grad_q.output(), q_shape[0]),
            batched_mut(grad_k.output(), k_shape[0]),
            batched_mut(grad_v.output(), k_shape[0]),
        );
        gradients.grad_lse = case.grad_lse.then(|| Tensor::new(&self.grad_lse, q_shape).unwrap());
        if case.mask.is_some() {
            call.attn_mask = Some(Tensor::new(&self.mask, &self.mask_shape).unwrap());
            gradients.grad_attn_mask =
                Some(TensorMut::new(&mut grad_mask, &self.mask_shape).unwrap());
        }
        if case.sinks {
            call.sinks = Some(Tensor::new(&self.sinks, &q_shape[1..2]).unwrap());
            gradients.grad_sinks = Some(TensorMut::new(&mut grad_sinks, &q_shape[1..2]).unwrap());
        }
        if case.keep.is_some() {
            call.key_scores = Some(Tensor::new(&self.key_scores, k_shape).unwrap());
            gradients.grad_key_scores = Some(TensorMut::new(&mut grad_scores, k_shape).unwrap());
        }
        context.attention(&call).unwrap();
        workspace.resize(context.backward_workspace_size(&call, &gradients).unwrap(), u8::MAX);
        context
            .attention_backward(&call.workspace(Workspace::new(&mut workspace)), &gradients)
            .unwrap();

        let mut given = given.into_iter();
        let [mask, sinks, scores] = [grad_mask, grad_sinks, grad_scores].map(|values| {
            let is_given = given.next().unwrap();
            values.into_iter().filter(|_| is_given).map(f64::from).collect()
        });
        [out.values(), grad_q.values(), grad_k.values(), grad_v.values(), mask, sinks, scores]
    }
}

fn split_heads(shape: &[usize], strides: &[usize], batch: usize) -> [[usize; 4]; 2] {
    let heads = shape[1] / batch;
    [[batch, heads, shape[2], shape[3]], [heads * strides[1], strides[1], strides[2], 1]]
}

/// `[1,B*H,S,D]` as `[B,H,S,D]`.
fn batched(tensor: Tensor<'_>, batch: usize) -> Tensor<'_> {
    let [shape, strides] = split_heads(tensor.shape(), tensor.strides(), batch);
    // SAFETY: the same elements, for as long.
    unsafe { Tensor::from_raw(tensor.as_ptr(), tensor.dtype(), Device::Host, &shape, &strides) }
        .unwrap()
}

fn batched_mut(tensor: TensorMut<'_>, batch: usize) -> TensorMut<'_> {
    let [shape, strides] = split_heads(tensor.shape(), tensor.strides(), batch);
    let data = tensor.as_ptr().cast_mut();
    // SAFETY: likewise, and `tensor` is consumed.
    unsafe { TensorMut::from_raw(data, tensor.dtype(), Device::Host, &shape, &strides) }.unwrap()
}
