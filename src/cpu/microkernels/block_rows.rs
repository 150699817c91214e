//! Decode's products on a cache in a block format, in floats. A block's scale multiplies a vector
//! of keys' sums or weights, and never the values.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use std::mem::MaybeUninit;

use super::block_rows_tile::{KEYS, Scales, Step, Tile, WORDS, steps};
use super::gemv::{Dots, SCORE_STRIDE, Tiles, WeightedSums, for_row_tiles};
use crate::dtype::BLOCK_VALUES;
use crate::simd::blocks::{BlockFormat, vectors_per_block};
use crate::simd::prefetch::Level;
use crate::simd::{Vector, keep_the_loop, vectorized};

/// Q·K converts a code in the top byte of its lane, where it counts this many times.
const TOP_BYTE: f32 = (1 << 24) as f32;
/// Queries are divided by the largest sum of a block's codes, so that a sum overflows only if its
/// score does.
const HEADROOM: f32 = (128 * BLOCK_VALUES) as f32;

/// The tiles for queries that have been through [`scale_queries`].
pub fn tiles<V: Vector, F: BlockFormat>() -> Tiles<V> {
    // SAFETY: each passes its caller's promise on.
    unsafe {
        Tiles {
            dots: |job| vectorized!(V, { dots::<V, F>(*job) }),
            weighted_sums: |job| vectorized!(V, { weighted_sums::<V, F>(*job) }),
            span_rows: false,
            prefetch: Level::L1,
        }
    }
}

/// Makes room for [`TOP_BYTE`] and [`HEADROOM`].
#[inline(always)]
pub fn scale_queries<V: Vector>(queries: &mut [V]) {
    for query in queries {
        *query = *query * V::splat(1.0 / (TOP_BYTE * HEADROOM));
    }
}

/// The vectors of sums that each of `ROWS` rows keeps in registers.
const fn width<V: Vector, const ROWS: usize>() -> usize {
    if 4 * ROWS + 6 <= V::REGISTERS && vectors_per_block::<V>() >= 4 { 4 } else { 2 }
}

/// Multiplies [`width`] vectors of codes by one factor for each row.
#[inline(always)]
fn add_products<V: Vector, const ROWS: usize>(
    sums: &mut [[V; 4]; ROWS],
    codes: [V; 4],
    factor_of: impl Fn(usize) -> f32,
) {
    for row in 0..ROWS {
        let factor = V::splat(factor_of(row));
        for i in 0..width::<V, ROWS>() {
            sums[row][i] = codes[i].mul_add(factor, sums[row][i]);
        }
    }
}

/// A vector of a row's scores for a step.
#[inline(always)]
pub(super) fn scores<V: Vector>(job: Dots, row: usize, column: usize) -> *mut V {
    job.scores.wrapping_add(row * SCORE_STRIDE + column * V::LANES).cast()
}

/// Zeroes a step's scores, to which each block then adds its share.
///
/// # Safety
/// The job is in bounds. A row of scores is a whole number of steps.
#[inline(always)]
pub(super) unsafe fn clear_scores<V: Vector>(job: Dots) {
    for row in 0..job.rows {
        for column in 0..KEYS / V::LANES {
            // SAFETY: the caller's promise.
            unsafe { *scores(job, row, column) = V::zero() };
        }
        keep_the_loop();
    }
}

/// A vector of a row's weights for a step, with zeros past the last key.
///
/// # Safety
/// The job is in bounds. A row of weights is a whole number of steps.
#[inline(always)]
pub(super) unsafe fn weights<V: Vector>(job: WeightedSums<V>, row: usize, nth: usize) -> V {
    let left = V::splat(job.values.count as f32 - (nth * V::LANES) as f32);
    // SAFETY: the caller's promise.
    let weights = unsafe { *job.weights.add(row * SCORE_STRIDE).cast::<V>().add(nth) };
    V::lane_numbers().if_below(left, weights, V::zero())
}

#[inline(always)]
unsafe fn dots<V: Vector, F: BlockFormat>(job: Dots) {
    let mut tile = Tile::UNSET;
    // SAFETY: all that the job describes is in bounds.
    unsafe {
        steps::<V, F>(
            job.keys,
            #[inline(always)]
            |head, first_key, step| {
                let job = job.of_step::<V>(head, first_key, step.rows);
                clear_scores::<V>(job);
                for block in 0..step.blocks {
                    step.load_keys::<V, F>(block, false, &mut tile);
                    for_row_tiles!(job.rows, |row, ROWS| {
                        dot_tile::<V, F, ROWS>(job, step, &tile, block, row)
                    })
                }
            },
        )
    }
}

/// One block's share of the scores of `ROWS` rows from `first_row` on.
#[inline(always)]
unsafe fn dot_tile<V: Vector, F: BlockFormat, const ROWS: usize>(
    job: Dots,
    step: Step,
    tile: &Tile,
    block: usize,
    first_row: usize,
) {
    // SAFETY: the promise of `dots`.
    unsafe {
        let size = step.blocks * BLOCK_VALUES;
        let queries = job.queries.cast::<f32>().add(first_row * size + block * BLOCK_VALUES);
        let width = width::<V, ROWS>();
        for part in 0..KEYS / V::LANES / width {
            if part > 0 && part * width * V::LANES >= step.rows.count {
                break;
            }
            let mut sums = [[V::zero(); 4]; ROWS];
            for word in 0..WORDS {
                if first_row + part + word % (WORDS / 2) == 0 {
                    step.prefetch::<F>(block, 2 + word / (WORDS / 2));
                }
                for byte in 0..4 {
                    let mut codes = [V::zero(); 4];
                    for i in 0..width {
                        let words = (*tile.columns::<V>(part * width + i))[word];
                        codes[i] = words.top_byte(byte).ints_to_floats();
                    }
                    add_products(&mut sums, codes, |row| {
                        *queries.add(row * size + 4 * word + byte)
                    });
                }
                keep_the_loop();
            }
            for i in 0..width {
                let column = part * width + i;
                let scales = tile.scales.finite_or_nan::<V>(column) * V::splat(F::UNIT * HEADROOM);
                for row in 0..ROWS {
                    let score = scores::<V>(job, first_row + row, column);
                    *score = sums[row][i].mul_add(scales, *score);
                }
            }
        }
    }
}

/// A product takes this many blocks through each stage together, so that none waits for the one before.
pub(super) const BLOCKS_AT_ONCE: usize = 4;

#[inline(always)]
unsafe fn weighted_sums<V: Vector, F: BlockFormat>(job: WeightedSums<V>) {
    let mut scales = [Scales::UNSET; BLOCKS_AT_ONCE];
    // SAFETY: all that the job describes is in bounds.
    unsafe {
        steps::<V, F>(
            job.values,
            #[inline(always)]
            |head, first_key, step| {
                let job = job.of_step(head, first_key, step.rows);
                for first in (0..step.blocks).step_by(BLOCKS_AT_ONCE) {
                    for (scales, block) in scales.iter_mut().zip(first..step.blocks) {
                        scales.load::<F>(step, block);
                        keep_the_loop();
                    }
                    for (scales, block) in scales.iter().zip(first..step.blocks) {
                        for_row_tiles!(job.rows, |row, ROWS| {
                            weighted_tile::<V, F, ROWS>(job, step, scales, block, row)
                        })
                    }
                }
            },
        )
    }
}

/// One block of the outputs of `ROWS` rows from `first_row` on.
#[inline(always)]
unsafe fn weighted_tile<V: Vector, F: BlockFormat, const ROWS: usize>(
    job: WeightedSums<V>,
    step: Step,
    scales: &Scales,
    block: usize,
    first_row: usize,
) {
    let (per_block, width) = (vectors_per_block::<V>(), width::<V, ROWS>());
    let mut room = MaybeUninit::<[[V; KEYS / 4]; ROWS]>::uninit();
    let scaled = room.as_mut_ptr().cast::<V>();
    // SAFETY: the promise of `weighted_sums`.
    unsafe {
        for nth in 0..KEYS / V::LANES {
            for row in 0..ROWS {
                let weights = weights(job, first_row + row, nth);
                *scaled.add(row * KEYS / V::LANES + nth) = weights * scales.vector(nth);
            }
        }
        for part in 0..per_block / width {
            // From both halves of the block, which may share their bytes.
            let column = |i: usize| part * width / 2 + i / 2 + i % 2 * per_block / 2;
            let mut sums = [[V::zero(); 4]; ROWS];
            for quarter in 0..step.rows.count.div_ceil(8) {
                if first_row + part == 0 {
                    step.prefetch::<F>(block, quarter);
                }
                let weights = scaled.cast::<f32>().add(8 * quarter);
                for key in 0..8 {
                    let from = step.block::<F>(8 * quarter + key, block);
                    let mut codes = [V::zero(); 4];
                    for i in 0..width {
                        codes[i] = F::decode(from, column(i), V::splat(1.0));
                    }
                    add_products(&mut sums, codes, |row| *weights.add(row * KEYS + key));
                }
            }
            for row in 0..ROWS {
                let outputs =
                    job.outputs.add(((first_row + row) * step.blocks + block) * per_block);
                for i in 0..width {
                    *outputs.add(column(i)) = *outputs.add(column(i)) + sums[row][i];
                }
            }
        }
    }
}
