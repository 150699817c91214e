//! Decode's P·V on an instruction that multiplies pairs of bf16. A word has one channel of two
//! neighbouring keys. Q·K takes the tiles of `many_rows`, with two channels of a key in a word.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use bytemuck::cast_slice_mut;
use half::bf16;

use super::cache_rows::{CacheRows, Lookahead};
use super::gemv::{SCORE_STRIDE, WeightedSums, add_to_outputs, for_row_tiles};
use crate::simd::Vector;
use crate::simd::dot::Dot;

/// Rounds weights to bf16, and leaves each pair in the place of its first. A NaN may be lost, but
/// the row's sum keeps it.
#[inline(always)]
pub fn pair_weights<V: Vector>(weights: &mut [V]) {
    for pair in cast_slice_mut::<V, u64>(weights) {
        let rounded = pair.wrapping_add(0x8000 << 32 | 0x8000);
        *pair = rounded >> 16 & 0xffff | rounded >> 32 & 0xffff_0000;
    }
}

/// # Safety
/// All that the job describes is in bounds, and a row is an even number of vectors. The weights
/// have been through [`pair_weights`].
#[inline(always)]
pub unsafe fn weighted_sums<V: Vector, S: Dot<V>>(dot: S, job: &WeightedSums<V>) {
    // SAFETY: the caller's promise.
    dot.run(
        #[inline(always)]
        move || unsafe { weighted_steps(dot, *job) },
    )
}

#[inline(always)]
unsafe fn weighted_steps<V: Vector, S: Dot<V>>(dot: S, job: WeightedSums<V>) {
    // SAFETY: the promise of `weighted_sums`.
    unsafe {
        job.values.steps::<false>(
            job.values.row_bytes::<V, bf16>(),
            #[inline(always)]
            |head, first_key, values, next| {
                let job = job.of_step(head, first_key, values);
                for_row_tiles!(job.rows, |row, ROWS| {
                    let next = if row == 0 { next } else { Lookahead::Nothing };
                    for column in (0..values.vectors).step_by(4) {
                        match values.vectors - column {
                            2 => weighted_tile::<V, S, ROWS, 2>(dot, job, next, row, column),
                            _ => weighted_tile::<V, S, ROWS, 4>(dot, job, next, row, column),
                        }
                    }
                })
            },
        )
    }
}

/// `WIDTH` vectors of the outputs of `ROWS` rows.
#[inline(always)]
unsafe fn weighted_tile<V: Vector, S: Dot<V>, const ROWS: usize, const WIDTH: usize>(
    dot: S,
    job: WeightedSums<V>,
    next: Lookahead,
    first_row: usize,
    first_column: usize,
) {
    let CacheRows { base, offsets, count, prefetch, .. } = job.values;
    let vector_bytes = V::LANES * size_of::<bf16>();
    let (later, later_offsets) = next.of_columns::<V, bf16, WIDTH>(job.values, first_column);
    let mut sums = [[V::zero(); WIDTH]; ROWS];
    // SAFETY: the promise of `weighted_sums`.
    unsafe {
        let base = base.add(first_column * vector_bytes);
        for key in (0..count).step_by(2) {
            let starts = [key, key + 1].map(|key| later.wrapping_add(*later_offsets.add(key)));
            next.fetch::<V, bf16, 2>(prefetch, starts, WIDTH * vector_bytes);
            // A last key on its own is paired with zeros: what follows it may be NaN.
            let (first, second) = match key + 1 < count {
                true => (base.add(*offsets.add(key)), base.add(*offsets.add(key + 1))),
                false => (base.add(*offsets.add(key)), ZEROS.as_ptr()),
            };
            let mut words = [V::zero(); WIDTH];
            for i in 0..WIDTH / 2 {
                let [a, b] = [first, second].map(|row| row.cast::<V>().add(i).read_unaligned());
                words[2 * i] = a.zip_bits(b, |a, b| a & 0xffff | b << 16);
                words[2 * i + 1] = a.zip_bits(b, |a, b| a >> 16 | b & 0xffff_0000);
            }
            for row in 0..ROWS {
                let weights = V::splat(*job.weights.add((first_row + row) * SCORE_STRIDE + key));
                for i in 0..WIDTH {
                    sums[row][i] = dot.accumulate(sums[row][i], weights, words[i]);
                }
            }
        }
        add_to_outputs::<V, bf16, ROWS, WIDTH>(job, sums, [first_row, first_column], 0);
    }
}

/// A tile's width of one key.
static ZEROS: [u8; 128] = [0; _];
