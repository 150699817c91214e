//! Decode's products on a cache in a block format, which is decoded in registers.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use std::ops::Range;

use super::cache_rows::{CacheRows, Lookahead, STEP};
use super::gemv::{Dots, SCORE_STRIDE, Tiles, WeightedSums, store_scores};
use crate::simd::blocks::{BlockFormat, scale_of, vectors_per_block};
use crate::simd::prefetch::{LINE, Level};
use crate::simd::{MAX_LANES, Vector, vectorized};

/// The tiles for float queries.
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

/// [`CacheRows::steps`], for a cache of blocks. `visit` gets the blocks in a row too.
///
/// # Safety
/// As for that function.
#[inline(always)]
pub(super) unsafe fn steps<V: Vector, F: BlockFormat>(
    cache: CacheRows,
    mut visit: impl FnMut(usize, usize, CacheRows, usize, Lookahead),
) {
    let blocks = cache.vectors / vectors_per_block::<V>();
    // SAFETY: the caller's promise.
    unsafe {
        cache.steps::<false>(
            blocks * F::BYTES,
            #[inline(always)]
            |head, first_key, rows, next| visit(head, first_key, rows, blocks, next),
        )
    }
}

/// Prefetches as much of the next step as these of its keys have in one block.
///
/// # Safety
/// `next` came from [`steps`].
#[inline(always)]
pub(super) unsafe fn prefetch<F: BlockFormat>(
    next: Lookahead,
    keys: Range<usize>,
    block: usize,
    blocks: usize,
) {
    let last = blocks * F::BYTES - 1;
    match next {
        Lookahead::Contiguous(start) => {
            let done = (keys.start * blocks + block * keys.len()) * F::BYTES;
            Level::L1.lines(start.wrapping_add(done), keys.len() * F::BYTES);
        }
        // Line `block` of each row, if it has one: a block is shorter than a line.
        Lookahead::Rows(base, offsets) if block * LINE < last + LINE => {
            let base = base.wrapping_add(last.min(block * LINE));
            for key in keys {
                // SAFETY: a step's offsets follow each step.
                Level::L1.lines(base.wrapping_add(unsafe { *offsets.add(key) }), 1);
            }
        }
        _ => {}
    }
}

/// Runs `$tile` over `$rows` rows, up to four at a time, with `$first` and the constant `$height`.
macro_rules! for_row_tiles {
    ($rows:expr, |$first:ident, $height:ident| $tile:expr) => {
        for $first in (0..$rows).step_by(4) {
            $crate::cpu::microkernels::block_rows::for_row_tiles!(
                @match $rows - $first, $height, $tile, 1 => 1, 2 => 2, 3 => 3, _ => 4
            )
        }
    };
    (@match $left:expr, $height:ident, $tile:expr, $($pattern:pat => $value:literal),+) => {
        match $left {
            $($pattern => {
                const $height: usize = $value;
                $tile
            })+
        }
    };
}
pub(super) use for_row_tiles;

#[inline(always)]
unsafe fn dots<V: Vector, F: BlockFormat>(job: Dots) {
    // SAFETY: all that the job describes is in bounds.
    unsafe {
        steps::<V, F>(
            job.keys,
            #[inline(always)]
            |head, first_key, keys, blocks, next| {
                let job = job.of_step::<V>(head, first_key, keys);
                for_row_tiles!(job.rows, |row, ROWS| match V::REGISTERS {
                    32 => dot_tiles::<V, F, ROWS, 4>(job, blocks, next, row),
                    _ => dot_tiles::<V, F, ROWS, 2>(job, blocks, next, row),
                })
            },
        )
    }
}

/// The scores of `ROWS` rows from `first_row` on, `KEYS` keys at a time.
#[inline(always)]
unsafe fn dot_tiles<V: Vector, F: BlockFormat, const ROWS: usize, const KEYS: usize>(
    job: Dots,
    blocks: usize,
    next: Lookahead,
    first_row: usize,
) {
    let CacheRows { base, offsets, count, vectors, .. } = job.keys;
    // SAFETY: the promise of `dots`.
    unsafe {
        let queries = job.queries.cast::<V>().add(first_row * vectors);
        for tile in 0..count.div_ceil(KEYS) {
            let first_key = tile * KEYS;
            let keys: [_; KEYS] =
                std::array::from_fn(|key| base.add(*offsets.add(first_key + key)));
            let mut sums = [[V::zero(); KEYS]; ROWS];
            for block in 0..blocks {
                prefetch::<F>(next, first_key..first_key + KEYS, block, blocks);
                let mut scales = [V::zero(); KEYS];
                for key in 0..KEYS {
                    scales[key] = scale_of(keys[key].add(block * F::BYTES));
                }
                for nth in 0..vectors_per_block::<V>() {
                    let mut decoded = [V::zero(); KEYS];
                    for key in 0..KEYS {
                        decoded[key] = F::decode(keys[key].add(block * F::BYTES), nth, scales[key]);
                    }
                    for row in 0..ROWS {
                        let query =
                            *queries.add(row * vectors + block * vectors_per_block::<V>() + nth);
                        for key in 0..KEYS {
                            sums[row][key] = decoded[key].mul_add(query, sums[row][key]);
                        }
                    }
                }
            }
            store_scores(job.scores.add(first_row * SCORE_STRIDE + first_key), &sums);
        }
    }
}

#[inline(always)]
unsafe fn weighted_sums<V: Vector, F: BlockFormat>(job: WeightedSums<V>) {
    // SAFETY: all that the job describes is in bounds.
    unsafe {
        steps::<V, F>(
            job.values,
            #[inline(always)]
            |head, first_key, values, blocks, next| {
                let job = job.of_step(head, first_key, values);
                for_row_tiles!(job.rows, |row, ROWS| weighted_rows::<V, F, ROWS>(
                    job, blocks, next, row
                ))
            },
        )
    }
}

/// The outputs of `ROWS` rows from `row` on.
#[inline(always)]
unsafe fn weighted_rows<V: Vector, F: BlockFormat, const ROWS: usize>(
    job: WeightedSums<V>,
    blocks: usize,
    next: Lookahead,
    row: usize,
) {
    // Four sums for each row, and the vectors that are decoded.
    let width = if 4 * ROWS + 6 <= V::REGISTERS { 4 } else { 2 };
    let per_block = vectors_per_block::<V>();
    let mut block = 0;
    // SAFETY: the promise of `weighted_sums`.
    unsafe {
        while width > per_block && block + 2 <= blocks {
            prefetch::<F>(next, 0..STEP, block, blocks);
            let first = scaled_weights::<V, F, ROWS>(job, row, block);
            let weights = [first, scaled_weights::<V, F, ROWS>(job, row, block + 1)];
            prefetch::<F>(next, 0..STEP, block + 1, blocks);
            weighted_tile::<V, F, ROWS, 4>(job, &weights, row, block, 0);
            block += 2;
        }
        for block in block..blocks {
            prefetch::<F>(next, 0..STEP, block, blocks);
            let weights = &[scaled_weights::<V, F, ROWS>(job, row, block)];
            let width = width.min(per_block);
            for part in 0..per_block / width {
                match width {
                    4 => weighted_tile::<V, F, ROWS, 4>(job, weights, row, block, 4 * part),
                    _ => weighted_tile::<V, F, ROWS, 2>(job, weights, row, block, 2 * part),
                }
            }
        }
    }
}

/// Each row's weights for a step, times the scales of one block of each key. That is one
/// multiplication for a vector of keys, where scaling the values takes one for each vector of them.
#[inline(always)]
unsafe fn scaled_weights<V: Vector, F: BlockFormat, const ROWS: usize>(
    job: WeightedSums<V>,
    first_row: usize,
    block: usize,
) -> [[f32; STEP]; ROWS] {
    let mut scaled = [[0.0; STEP]; ROWS];
    for first_key in (0..STEP).step_by(V::LANES) {
        // SAFETY: the promise of `weighted_sums`. A row of weights is a whole number of steps.
        unsafe {
            let scales = scales_of_keys::<V, F>(job.values, first_key, block);
            for row in 0..ROWS {
                let from = job.weights.add((first_row + row) * SCORE_STRIDE + first_key);
                let to = scaled[row].as_mut_ptr().add(first_key);
                to.cast::<V>().write_unaligned(from.cast::<V>().read_unaligned() * scales);
            }
        }
    }
    scaled
}

/// The scale of one block of each key, for a vector of keys.
///
/// # Safety
/// The keys are within a step of the cache.
#[inline(always)]
pub(super) unsafe fn scales_of_keys<V: Vector, F: BlockFormat>(
    CacheRows { base, offsets, .. }: CacheRows,
    first_key: usize,
    block: usize,
) -> V {
    let mut halves = [0u16; MAX_LANES];
    // SAFETY: the caller's promise, and the array is as long as any vector.
    unsafe {
        for key in 0..V::LANES {
            let from = base.add(block * F::BYTES).add(*offsets.add(first_key + key));
            halves[key] = from.cast::<u16>().read_unaligned();
        }
        V::load_f16(halves.as_ptr().cast())
    }
}

/// `WIDTH` vectors of the outputs of `ROWS` rows: whole blocks from `first_block` on, or the part
/// of that block from its vector `first`. `weights` has the [`scaled_weights`] of each block.
#[inline(always)]
unsafe fn weighted_tile<V: Vector, F: BlockFormat, const ROWS: usize, const WIDTH: usize>(
    job: WeightedSums<V>,
    weights: &[[[f32; STEP]; ROWS]],
    first_row: usize,
    first_block: usize,
    first: usize,
) {
    let CacheRows { base, offsets, count, vectors, .. } = job.values;
    let (per_block, skipped) = (vectors_per_block::<V>(), first_block * F::BYTES);
    let mut sums = [[V::zero(); WIDTH]; ROWS];
    // SAFETY: the promise of `weighted_sums`.
    unsafe {
        for key in 0..count.min(STEP) {
            let mut codes = [V::zero(); WIDTH];
            for i in 0..WIDTH {
                let block = base.add(skipped + *offsets.add(key) + i / per_block * F::BYTES);
                codes[i] = F::decode(block, first + i % per_block, V::splat(1.0));
            }
            for row in 0..ROWS {
                for i in 0..WIDTH {
                    let weight = V::splat(weights[i / per_block][row][key]);
                    sums[row][i] = weight.mul_add(codes[i], sums[row][i]);
                }
            }
        }
        let outputs = job.outputs.add(first_row * vectors + first_block * per_block + first);
        for row in 0..ROWS {
            for i in 0..WIDTH {
                let total = outputs.add(row * vectors + i);
                *total = *total + sums[row][i];
            }
        }
    }
}
