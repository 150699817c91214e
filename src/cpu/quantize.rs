//! Quantises a float row of Q or K to int8, for `precision="int8"`.
//!
//! Both are first turned by one signed Hadamard matrix. That keeps their products, and spreads an
//! outlier, which would else set the row's step, over all the channels.

use super::encode::{self, Affine};
use super::microkernels::Format;
use crate::arena::Arena;
use crate::dtype::DType;
use crate::problem::AttentionProblem;
use crate::simd::{Vector, floats, rows};

/// Arbitrary. Without them a row that is constant over its channels would become an outlier.
const SIGNS: [f32; 128] = {
    let (bits, mut signs, mut i) = (0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c834_u128, [1.0; 128], 0);
    while i < signs.len() {
        signs[i] = if bits >> i & 1 == 0 { 1.0 } else { -1.0 };
        i += 1;
    }
    signs
};

pub struct Quantizer<'a, V> {
    /// The row, padded with zeros.
    floats: &'a mut [V],
    /// The vectors of `floats` that the head size fills.
    filled: usize,
    bytes: &'a mut [u8],
    rotates: bool,
}

/// A rotation needs both sides, so there is none if the caller has quantised one to int8.
fn rotates(problem: &AttentionProblem) -> bool {
    [problem.q, problem.k].iter().all(|input| input.values.dtype != DType::I8)
}

/// The elements of a row of Q or K in an integer format.
pub fn encoded_size<V: Vector>(problem: &AttentionProblem) -> usize {
    match rotates(problem) {
        true => problem.head_size.next_multiple_of(V::LANES).max(2 * V::LANES),
        false => problem.head_size,
    }
}

impl<'a, V: Vector> Quantizer<'a, V> {
    pub fn new(problem: &AttentionProblem, arena: &mut Arena<'a>) -> Self {
        let size = encoded_size::<V>(problem);
        Self {
            floats: arena.take(size.div_ceil(V::LANES)),
            filled: problem.head_size.div_ceil(V::LANES),
            bytes: arena.take(size),
            rotates: rotates(problem),
        }
    }

    /// Where the next row is to be put.
    #[inline(always)]
    pub fn row(&mut self) -> &mut [V] {
        &mut self.floats[..self.filled]
    }

    /// Consumes the row.
    #[inline(always)]
    pub fn quantize(&mut self, format: Format, to: &mut [V]) -> Affine {
        if self.rotates {
            if let Some(padding) = self.floats.get_mut(self.filled) {
                *padding = V::zero();
            }
            rotate(self.floats);
        }
        let scale = rows::symmetric_scale(DType::I8, floats(self.floats));
        // A scale of 0 or NaN decides the scores alone, whatever the bytes.
        let inverse = scale.recip();
        for (byte, value) in self.bytes.iter_mut().zip(floats(self.floats)) {
            // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
            *byte = (value * inverse + 12_582_912.0).to_bits() as u8;
        }
        Affine { scale, zero: 0.0, sum: encode::integers(format, self.bytes, to) }
    }
}

/// An orthonormal transform: Walsh-Hadamard on the longest runs, a power of two, that divide the row.
/// If that is one vector, the runs are two, and the last overlaps the one before it.
#[inline(always)]
fn rotate<V: Vector>(row: &mut [V]) {
    let run = 1 << row.len().trailing_zeros().max(1);
    let gain = V::splat(((run * V::LANES) as f32).sqrt().recip());
    for pair in 0..row.len().div_ceil(2) {
        let first = (2 * pair).min(row.len() - 2);
        let (mut a, mut b) =
            (row[first] * signs(2 * pair) * gain, row[first + 1] * signs(2 * pair + 1) * gain);
        // Each perfect shuffle brings the next bit of a channel's index to the top.
        for _ in 0..V::LANES.ilog2() {
            (a, b) = (a + b).zip(a - b);
        }
        (row[first], row[first + 1]) = (a + b, a - b);
    }
    let mut half = 2;
    while half < run {
        for run in row.chunks_exact_mut(2 * half) {
            let (low, high) = run.split_at_mut(half);
            for (a, b) in low.iter_mut().zip(high) {
                (*a, *b) = (*a + *b, *a - *b);
            }
        }
        half *= 2;
    }
}

#[inline(always)]
fn signs<V: Vector>(vector: usize) -> V {
    let first = vector * V::LANES % SIGNS.len();
    bytemuck::pod_read_unaligned(bytemuck::cast_slice(&SIGNS[first..first + V::LANES]))
}
