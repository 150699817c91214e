//! A mask of any type, as the f32 that it adds to the scores.

use std::ops::Range;

use bytemuck::{Pod, cast_slice};
use half::bf16;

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
        return strided(mask, at, keys, floats_mut(to));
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

#[inline(never)]
fn strided(mask: &View, at: [usize; 3], keys: Range<usize>, to: &mut [f32]) {
    for (to, key) in to.iter_mut().zip(keys) {
        *to = one(mask, at, key);
    }
}

/// [`span`], for a list of keys.
#[inline(never)]
pub fn list(mask: &View, at: [usize; 3], keys: &[u32], to: &mut [f32]) {
    #[inline(always)]
    fn gather<T: Pod>(row: &[u8], keys: &[u32], to: &mut [f32], widen: impl Fn(T) -> f32) {
        let row: &[T] = cast_slice(row);
        for (to, &key) in to.iter_mut().zip(keys) {
            *to = widen(row[key as usize]);
        }
    }
    match mask.dtype {
        DType::Bool if mask.strides[3] == 1 => {
            gather(mask.row(at), keys, to, |x: u8| from_bool(x != 0))
        }
        DType::Bf16 if mask.strides[3] == 1 => gather(mask.row(at), keys, to, bf16::to_f32),
        DType::F32 if mask.strides[3] == 1 => gather(mask.row(at), keys, to, |x: f32| x),
        _ => to.iter_mut().zip(keys).for_each(|(to, &key)| *to = one(mask, at, key as usize)),
    }
}

/// `score + addend`, but -inf hides a key whatever its score.
#[inline(always)]
pub fn add<V: Vector>(score: V, addend: V) -> V {
    addend.if_below(V::splat(f32::MIN), addend, score + addend)
}

#[inline(always)]
fn from_bool(visible: bool) -> f32 {
    // Arithmetic, since a branch on a scattered mask would be mispredicted.
    f32::from_bits(u32::from(visible).wrapping_sub(1) & f32::NEG_INFINITY.to_bits())
}
