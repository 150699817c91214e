//! A request for attention.

use super::{InUse, builders};
use crate::tensor::{Tensor, TensorMut, Workspace};

/// The arithmetic of the two matrix products. The values are the C ABI's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Nothing is quantised that the caller did not quantise.
    #[default]
    Exact = 0,
    /// SageAttention: Q·K in int8.
    Int8 = 1,
    /// SageAttention 2: Q·K in int8, P·V in fp8. Hopper alone.
    Int8Fp8 = 2,
    /// Both products in fp8. Hopper alone.
    Fp8 = 3,
}

/// Q, K or V: `[B,H,S,D]`. An 8-bit element `x` stands for `(x - zero_point) * scale`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Operand<'a> {
    /// The output's type, int8 or e4m3. K and V may also be in a block format, or be 16-bit floats
    /// where the output is f32.
    pub values: Tensor<'a>,
    /// For 8-bit values: f32, broadcast against `[B,H,S]` from the left.
    pub scales: Option<Tensor<'a>>,
    /// For int8 values, optional: int8, broadcast like the scales.
    pub zero_points: Option<Tensor<'a>>,
}

impl<'a> Operand<'a> {
    /// 8-bit values with their scales.
    pub fn quantized(values: Tensor<'a>, scales: Tensor<'a>) -> Self {
        Self { values, scales: Some(scales), zero_points: None }
    }

    builders!(zero_points: Tensor<'a>);
}

impl<'a> From<Tensor<'a>> for Operand<'a> {
    fn from(values: Tensor<'a>) -> Self {
        Self { values, scales: None, zero_points: None }
    }
}

/// Drops weights after the softmax, and scales the others by `1 / (1 - p)`. The seed, the offset and
/// a weight's position alone decide, so a backward pass with the same values drops the same ones.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Dropout {
    /// The probability of a drop, from 0 to 1.
    pub p: f64,
    /// Any value.
    pub seed: u64,
    /// Any value. Each gives an independent choice, so it may count a model's calls.
    pub offset: u64,
}

/// An attention call. Make it with [`Attention::new`], then chain its builders or set its fields.
/// Lengths, positions and page tables are int32 or int64.
#[derive(Debug)]
#[non_exhaustive]
pub struct Attention<'a> {
    /// `[B,Hq,Sq,D]`.
    pub q: Operand<'a>,
    /// `[B,Hkv,Sk,D]`, or `[pages,Hkv,page size,D]` with a page table.
    pub k: Operand<'a>,
    /// As `k`, with a last dimension `Dv` of its own.
    pub v: Operand<'a>,
    /// `[B,Hq,Sq,Dv]`: f32, f16 or bf16.
    pub out: TensorMut<'a>,
    /// Receives each row's natural log-sum-exp: f32 `[B,Hq,Sq]`.
    pub lse: Option<TensorMut<'a>>,
    /// Additive or bool, broadcast against `[B,Hq,Sq,Sk]` from the right.
    pub attn_mask: Option<Tensor<'a>>,
    /// A row sees no key past its own position.
    pub is_causal: bool,
    /// Multiplies Q·K; `1/sqrt(D)` by default.
    pub scale: Option<f64>,
    /// The position of row 0. By default `kv_lens - Sq` with `kv_lens`, else 0.
    pub start_pos: Option<i64>,
    /// `[B]`: a `start_pos` for each sequence.
    pub start_positions: Option<Tensor<'a>>,
    /// `[B]`: how many keys of each sequence are valid.
    pub kv_lens: Option<Tensor<'a>>,
    /// `[B+1]`: sequence `b` owns tokens `q_offsets[b]..q_offsets[b+1]` of `q`, `out`, `lse` and the
    /// mask, whose batch size is then 1.
    pub q_offsets: Option<Tensor<'a>>,
    /// `[B+1]`: sequence `b` owns keys `k_offsets[b]..k_offsets[b+1]` of `k` and `v`, whose batch
    /// size is then 1. They place the rows as `kv_lens` do.
    pub k_offsets: Option<Tensor<'a>>,
    /// `[B,pages per sequence]`: the pages of `k` and `v` that hold each sequence's keys, in order.
    pub page_table: Option<Tensor<'a>>,
    /// A row at position `p` sees no key before `p - window_left`.
    pub window_left: Option<i64>,
    /// A row at position `p` sees no key past `p + window_right`.
    pub window_right: Option<i64>,
    /// `c` in `score = c * tanh(score / c)`.
    pub softcap: Option<f64>,
    /// `[Hq]`: one more logit for each head, which carries no value.
    pub sinks: Option<Tensor<'a>>,
    /// `[B,Hkv,Sk]`: the dynamic mask's score of each key. Needs `keep`.
    pub key_scores: Option<Tensor<'a>>,
    /// How many of the best-scoring keys each row keeps.
    pub keep: Option<usize>,
    /// `[B, 1 or Hkv or Hq, ceil(Sq/r), n]`, or indexed as `q` is with `q_offsets`: rows `i*r..i*r+r`
    /// see only the blocks that list `i` names. Index `x` stands for keys `x*c..x*c+c`, and -1 for
    /// none. A block that is listed twice counts twice.
    pub key_indices: Option<Tensor<'a>>,
    /// `(r, c)`: the rows that share a list, and the keys of a block.
    pub index_block: (usize, usize),
    /// A promise that every sequence's first keys and values, this many, are sequence 0's.
    pub shared_prefix: usize,
    /// Whether the products may be quantised.
    pub precision: Precision,
    /// A sequence's result must not depend on the rest of the batch. Always so on the CPU,
    /// except beside a shared prefix.
    pub batch_invariant: bool,
    /// Used in place of the context's own scratch.
    pub workspace: Option<Workspace<'a>>,
    /// For training.
    pub dropout: Option<Dropout>,
    /// int64 `[2]`: the dropout's seed and offset, in place of its own. The device reads them, so
    /// each replay of a graph can have others.
    pub dropout_state: Option<Tensor<'a>>,
    pub(crate) in_use: InUse,
}

impl<'a> Attention<'a> {
    /// Attention in which every row sees every key.
    #[inline]
    pub fn new(
        q: impl Into<Operand<'a>>,
        k: impl Into<Operand<'a>>,
        v: impl Into<Operand<'a>>,
        out: TensorMut<'a>,
    ) -> Self {
        Self {
            q: q.into(),
            k: k.into(),
            v: v.into(),
            out,
            lse: None,
            attn_mask: None,
            is_causal: false,
            scale: None,
            start_pos: None,
            start_positions: None,
            kv_lens: None,
            q_offsets: None,
            k_offsets: None,
            page_table: None,
            window_left: None,
            window_right: None,
            softcap: None,
            sinks: None,
            key_scores: None,
            keep: None,
            key_indices: None,
            index_block: (1, 1),
            shared_prefix: 0,
            precision: Precision::Exact,
            batch_invariant: false,
            workspace: None,
            dropout: None,
            dropout_state: None,
            in_use: InUse::default(),
        }
    }

    builders! {
        lse: TensorMut<'a>,
        attn_mask: Tensor<'a>,
        is_causal: bool,
        scale: f64,
        start_pos: i64,
        start_positions: Tensor<'a>,
        kv_lens: Tensor<'a>,
        q_offsets: Tensor<'a>,
        k_offsets: Tensor<'a>,
        page_table: Tensor<'a>,
        window_left: i64,
        window_right: i64,
        softcap: f64,
        sinks: Tensor<'a>,
        key_scores: Tensor<'a>,
        keep: usize,
        key_indices: Tensor<'a>,
        index_block: (usize, usize),
        shared_prefix: usize,
        precision: Precision,
        batch_invariant: bool,
        workspace: Workspace<'a>,
        dropout: Dropout,
        dropout_state: Tensor<'a>,
    }
}
