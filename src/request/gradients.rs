//! A request for attention's backward pass.

use super::{InUse, builders};
use crate::tensor::{Tensor, TensorMut};

/// The gradients that a backward pass reads and writes. Each has the shape of the tensor that it is
/// named for, and strides of its own. Every element of an output is overwritten.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gradients<'a> {
    /// Read; of `out`'s type.
    pub grad_out: Tensor<'a>,
    /// Read; f32. Absent, it is 0.
    pub grad_lse: Option<Tensor<'a>>,
    /// Of `q`'s type.
    pub grad_q: TensorMut<'a>,
    /// Of `k`'s type.
    pub grad_k: TensorMut<'a>,
    /// Of `v`'s type.
    pub grad_v: TensorMut<'a>,
    /// f32, for an additive mask: the sum over what the mask broadcasts along.
    pub grad_attn_mask: Option<TensorMut<'a>>,
    /// f32.
    pub grad_sinks: Option<TensorMut<'a>>,
    /// f32. Which keys a row keeps counts as constant.
    pub grad_key_scores: Option<TensorMut<'a>>,
    pub(crate) in_use: InUse,
}

impl<'a> Gradients<'a> {
    /// The gradients of Q, K and V, from that of the output.
    pub fn new(
        grad_out: Tensor<'a>,
        grad_q: TensorMut<'a>,
        grad_k: TensorMut<'a>,
        grad_v: TensorMut<'a>,
    ) -> Self {
        Self {
            grad_out,
            grad_lse: None,
            grad_q,
            grad_k,
            grad_v,
            grad_attn_mask: None,
            grad_sinks: None,
            grad_key_scores: None,
            in_use: InUse::default(),
        }
    }

    builders! {
        grad_lse: Tensor<'a>,
        grad_attn_mask: TensorMut<'a>,
        grad_sinks: TensorMut<'a>,
        grad_key_scores: TensorMut<'a>,
    }
}
