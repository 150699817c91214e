//! Keeps a value that is infinite or NaN from the rows that do not see its key.
//!
//! A weight of 0 times such a value is NaN. So P·V runs on a copy with zeros in their place, and
//! they are then added to just the rows that see them.

use std::ops::BitAnd;

use bytemuck::{Pod, cast_slice_mut};

use super::BLOCK;
use crate::cpu::keys::Keys;
use crate::cpu::sequence::Sequence;
use crate::dtype::DType;
use crate::simd::{Vector, blocks, floats, non_finite_lanes, rows};

/// Replaces the elements that are not finite by zeros.
#[inline(never)]
pub fn zero(dtype: DType, bytes: &mut [u8]) {
    #[inline(always)]
    fn zero_if_all_set<T: Pod + PartialEq + BitAnd<Output = T>>(bytes: &mut [u8], bits: T) {
        for element in cast_slice_mut::<u8, T>(bytes) {
            *element = if *element & bits == bits { T::zeroed() } else { *element };
        }
    }
    match dtype {
        DType::F32 => zero_if_all_set(bytes, f32::INFINITY.to_bits()),
        DType::F16 => zero_if_all_set(bytes, half::f16::INFINITY.to_bits()),
        DType::Bf16 => zero_if_all_set(bytes, half::bf16::INFINITY.to_bits()),
        DType::E4m3 => zero_if_all_set(bytes, 0x7f_u8),
        _ => {
            // A block of a block format is finite, or not, as its scale is.
            let Some(block_bytes) = dtype.block_bytes() else { return };
            for block in bytes.chunks_exact_mut(block_bytes) {
                zero_if_all_set(&mut block[..blocks::SCALE_BYTES], half::f16::INFINITY.to_bits());
            }
        }
    }
}

/// Adds what [`zero`] took from one head's values to the `outputs` of the rows whose `logits`, a
/// block's worth each, are not -inf. `value` is room for one.
#[inline(always)]
pub fn add_to_rows<V: Vector>(
    sequence: &Sequence,
    head: usize,
    keys: &Keys,
    logits: &[V],
    value: &mut [V],
    outputs: &mut [V],
) {
    let (cache, logits) = (&sequence.problem.v.values, floats(logits));
    let rows = outputs.len() / value.len();
    keys.for_each(
        sequence,
        cache,
        head,
        #[inline(always)]
        |key, _, stored| {
            let sees = |row: &usize| logits[row * BLOCK + key] != f32::NEG_INFINITY;
            let Some(first) = (0..rows).find(sees) else { return };
            if cache.dtype.is_block_format() {
                blocks::widen(cache.dtype, stored, 1.0, value)
            } else {
                rows::widen(cache.dtype, stored, value)
            }
            if non_finite_lanes(value) == 0 {
                return;
            }
            for row in (first..rows).filter(sees) {
                for (output, &value) in outputs[row * value.len()..].iter_mut().zip(&*value) {
                    *output = *output + value.if_finite(V::zero(), value);
                }
            }
        },
    )
}
