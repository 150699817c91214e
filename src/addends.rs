//! A mask of any type, as the f32 that it adds to the scores.

use std::ops::Range;

use crate::dtype::DType;
use crate::simd::{Vector, floats_mut, rows};
use crate::view::View;

/// What the mask adds to one score.
#[inline(always)]
pub fn one(mask: &View, [batch, head, token]: [usize; 3], key: usize) -> f32 {
    let value = mask.float([batch, head, token, key]);
    if mask.dtype == DType::Bool { from_bool(value != 0.0) } else { value }
}

/// Fills the start of `to` with what the mask adds to a row's scores of `keys`.
#[inline(always)]
pub fn span<V: Vector>(mask: &View, at: [usize; 3], keys: Range<usize>, to: &mut [V]) {
    if mask.strides[3] != 1 || keys.is_empty() {
        for (to, key) in floats_mut(to).iter_mut().zip(keys) {
            *to = one(mask, at, key);
        }
        return;
    }
    let bytes = mask.run([at[0], at[1], at[2], keys.start], keys.len());
    if mask.dtype == DType::Bool {
        for (to, &byte) in floats_mut(to).iter_mut().zip(bytes) {
            *to = from_bool(byte != 0);
        }
    } else {
        rows::widen(mask.dtype, bytes, to);
    }
}

#[inline(always)]
fn from_bool(visible: bool) -> f32 {
    if visible { 0.0 } else { f32::NEG_INFINITY }
}
