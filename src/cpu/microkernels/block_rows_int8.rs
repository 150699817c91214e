//! Decode's Q·K on a cache in a block format, in integers. Queries are quantised block by block
//! too.
//!
//! Each lane holds a key of its own, so a block's scales multiply a whole vector of sums, and no
//! sum goes across lanes.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::block_rows::{NextRows, for_row_tiles, scales_of_keys, steps};
use super::cache_rows::{CacheRows, STEP};
use super::gemv::{Dots, SCORE_STRIDE};
use crate::dtype::{BLOCK_VALUES, DType};
use crate::simd::blocks::{BlockFormat, SCALE_BYTES};
use crate::simd::dot::Dot;
use crate::simd::prefetch::Level;
use crate::simd::{Vector, rows};

/// A block of a query, in the place of its floats.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct QueryBlock {
    /// Four int8 each.
    words: [f32; BLOCK_VALUES / 4],
    scale: f32,
    /// An i32 that a sum starts from, to cancel the bias of the keys' codes.
    start: f32,
    unused: [f32; BLOCK_VALUES * 3 / 4 - 2],
}

/// Quantises float queries in place, for [`dots`] with the same format and instruction.
#[inline(always)]
pub fn quantize_queries<V: Vector, F: BlockFormat, S: Dot<V>>(queries: &mut [V]) {
    for block in cast_slice_mut::<V, QueryBlock>(queries) {
        let values: [f32; BLOCK_VALUES] = bytemuck::cast(*block);
        block.scale = rows::symmetric_scale(DType::I8, &values);
        rows::quantize(DType::I8, &values, block.scale, cast_slice_mut(&mut block.words));
        let codes: [i8; BLOCK_VALUES] = bytemuck::cast(block.words);
        let sum: i32 = codes.into_iter().map(i32::from).sum();
        block.start = f32::from_bits((-F::bias(S::UNSIGNED_B) * sum) as u32);
    }
}

/// # Safety
/// All that the job describes is in bounds.
#[inline(always)]
pub unsafe fn dots<V: Vector, F: BlockFormat, S: Dot<V>>(dot: S, job: &Dots) {
    let job = *job;
    // SAFETY: the caller's promise.
    dot.run(
        #[inline(always)]
        move || unsafe {
            steps::<V, F>(
                job.keys,
                #[inline(always)]
                |head, first_key, keys, blocks, next| {
                    let job = job.of_step::<V>(head, first_key, keys);
                    for_row_tiles!(job.rows, |row, ROWS| dot_tiles::<V, F, S, ROWS>(
                        dot, job, blocks, next, row
                    ))
                },
            )
        },
    )
}

/// The scores of `ROWS` rows from `first_row` on, a vector of keys at a time.
#[inline(always)]
unsafe fn dot_tiles<V: Vector, F: BlockFormat, S: Dot<V>, const ROWS: usize>(
    dot: S,
    job: Dots,
    blocks: usize,
    next: &NextRows,
    first_row: usize,
) {
    let CacheRows { base, offsets, count, .. } = job.keys;
    // SAFETY: the promise of `dots`.
    unsafe {
        let queries = job.queries.cast::<QueryBlock>().add(first_row * blocks);
        for tile in 0..count.div_ceil(V::LANES) {
            let first_key = tile * V::LANES;
            let (mut scores, mut prefetched) = ([V::zero(); ROWS], 0);
            for block in 0..blocks {
                let of_key =
                    |key: usize| base.add(block * F::BYTES).add(*offsets.add(first_key + key));
                let of_row = |row: usize| &*queries.add(row * blocks + block);
                // Each block prefetches its share of the keys, whole.
                while prefetched * blocks < (block + 1) * V::LANES {
                    Level::L1.lines(next[(first_key + prefetched) % STEP], blocks * F::BYTES);
                    prefetched += 1;
                }

                let mut sums = [V::zero(); ROWS];
                for row in 0..ROWS {
                    sums[row] = V::splat(of_row(row).start);
                }
                for quad in 0..F::QUADS {
                    let mut stored = [V::zero(); 4];
                    for i in 0..4 {
                        stored[i] = V::load_quads(
                            #[inline(always)]
                            |nth| of_key(4 * nth + i).add(SCALE_BYTES + 16 * quad),
                        );
                    }
                    let stored = V::transpose_quads(stored);
                    for word in 0..4 {
                        // A quad holds one half of a block's values, or both.
                        for half in quad..quad + 2 / F::QUADS {
                            let codes = F::codes(stored[word], half, S::UNSIGNED_B);
                            for row in 0..ROWS {
                                let query = V::splat(of_row(row).words[4 * half + word]);
                                sums[row] = dot.accumulate(sums[row], query, codes);
                            }
                        }
                    }
                }

                let scales = scales_of_keys::<V, F>(job.keys, first_key, block);
                for row in 0..ROWS {
                    let scales = scales * V::splat(of_row(row).scale);
                    scores[row] = sums[row].ints_to_floats().mul_add(scales, scores[row]);
                }
            }
            for row in 0..ROWS {
                let to = job.scores.add((first_row + row) * SCORE_STRIDE + first_key);
                to.cast::<V>().write_unaligned(scores[row]);
            }
        }
    }
}
