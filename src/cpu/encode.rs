//! Turns a row of Q, K or V into the words that a microkernel multiplies.

use bytemuck::{Pod, Zeroable};

use crate::cpu::microkernels::Format;
use crate::dtype::DType;
use crate::problem::{AttentionProblem, Input};
use crate::simd::stored::I8Pairs;
use crate::simd::{Vector, blocks, floats_mut, math, rows, vectorized};

/// What an encoded row stands for: `(x - zero) * scale`. For integer rows `q` and `k`,
///
/// `Σ (q - q.zero)(k - k.zero) = Σ q k - q.zero * k.sum - k.zero * q.sum`
///
/// where `k.sum` is `Σ k` and `q.sum` is `Σ (q - q.zero)`. Up to a head size of 256 every term is
/// an integer below 2^24, so f32 adds no error.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Affine {
    pub scale: f32,
    pub zero: f32,
    pub sum: f32,
}

impl Affine {
    /// The scale and zero point that a row is stored with. The sum is left 0.
    #[inline(always)]
    fn stored(input: &Input, [batch, head, token]: [usize; 3]) -> Self {
        let Some(scales) = &input.scales else { return Self { scale: 1.0, zero: 0.0, sum: 0.0 } };
        let at = [
            batch,
            if input.heads_per_scale == 1 { head } else { head / input.heads_per_scale },
            token,
        ];
        Self {
            scale: scales.float(at),
            zero: input.zero_points.as_ref().map_or(0.0, |zeros| zeros.float(at)),
            sum: 0.0,
        }
    }
}

/// Whether Q and K are int8 already, and short enough for [`Affine`]'s sums to be exact.
pub fn multiplies_as_stored(problem: &AttentionProblem) -> bool {
    [problem.q, problem.k].iter().all(|input| input.values.dtype == DType::I8)
        && problem.head_size <= 256
}

/// The row's real values times `factor`, padded with zeros to whole vectors, which `to` is.
#[inline(always)]
pub fn real_values<V: Vector>(input: &Input, at: [usize; 3], factor: f32, to: &mut [V]) {
    let (dtype, row) = (input.values.dtype, input.values.row(at));
    if dtype.is_block_format() {
        return blocks::widen(dtype, row, factor, to);
    }
    if input.scales.is_none() {
        return rows::widen_scaled(dtype, row, factor, to);
    }
    rows::widen(dtype, row, to);
    dequantize(input, at, factor, to);
}

/// The second half of [`real_values`], on a row that has been widened.
#[inline(never)]
pub fn dequantize<V: Vector>(input: &Input, at: [usize; 3], factor: f32, to: &mut [V]) {
    vectorized!(V, {
        let values = &input.values;
        let Affine { scale, zero, .. } = Affine::stored(input, at);
        if (scale * factor, zero) != (1.0, 0.0) {
            for vector in to.iter_mut() {
                *vector = (*vector - V::splat(zero)) * V::splat(scale * factor);
            }
            if !values.shape[3].is_multiple_of(V::LANES) {
                floats_mut(to)[values.shape[3]..].fill(0.0);
            }
        }
    })
}

/// Encodes a query in `format`, with `factor` in its scale or in its values. For an integer format
/// it is int8 already.
#[inline(always)]
pub fn query<V: Vector>(
    format: Format,
    input: &Input,
    at: [usize; 3],
    factor: f32,
    to: &mut [V],
) -> Affine {
    let scale = match format {
        Format::F32 => {
            real_values(input, at, factor, to);
            1.0
        }
        _ if format.is_bf16::<V>() => {
            let exact = math::exact_part(factor);
            rows::load_and_map::<V, f32>(
                input.values.row(at),
                to,
                #[inline(always)]
                |words| {
                    let low = words.map_bits(|word| word << 16) * V::splat(exact);
                    let high = words.map_bits(|word| word & 0xffff_0000) * V::splat(exact);
                    low.zip_bits(high, |low, high| low >> 16 | high & 0xffff_0000)
                },
            );
            factor / exact
        }
        _ => return integer_query(format, input, at, factor, to),
    };
    Affine { scale, zero: 0.0, sum: 0.0 }
}

#[inline(never)]
fn integer_query<V: Vector>(
    format: Format,
    input: &Input,
    at: [usize; 3],
    factor: f32,
    to: &mut [V],
) -> Affine {
    let offset = format.query_offset();
    let Affine { scale, zero, sum } = vectorized!(V, {
        let affine = stored_integers(format, input, at, to);
        if offset != 0 {
            for words in to {
                *words = words.map_bits(|bytes| bytes ^ u32::from_ne_bytes([offset; 4]));
            }
        }
        affine
    });
    Affine {
        scale: scale * factor,
        zero: zero + f32::from(offset),
        sum: sum - zero * input.values.shape[3] as f32,
    }
}

/// Encodes a row of int8 in an integer format.
#[inline(always)]
pub fn stored_integers<V: Vector>(
    format: Format,
    input: &Input,
    at: [usize; 3],
    to: &mut [V],
) -> Affine {
    let bytes = input.values.row(at);
    if format == Format::I16 {
        rows::load::<V, I8Pairs>(bytes, to)
    } else {
        rows::load::<V, f32>(bytes, to)
    }
    let mut sum = 0;
    for &byte in bytes {
        sum += i32::from(byte as i8);
    }
    Affine { sum: sum as f32, ..Affine::stored(input, at) }
}
