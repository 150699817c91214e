//! The decode kernel's tiles for many rows, where the limit is arithmetic and not memory.
//!
//! A step of the cache is widened once for all the rows, and the next is prefetched evenly between
//! the tiles. In Q·K a vector holds a quad of each row of a *pack*, and keys are broadcast a quad
//! at a time. A score is then the sum of 4 lanes, where summing all 16 would cost almost as much
//! as the product at a head size of 64.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use std::slice;

use bytemuck::cast_slice;

use super::cache_rows::{CacheRows, Lookahead, STEP};
use super::gemv::{Dots, SCORE_STRIDE, WeightedSums, weighted_tile};
use crate::dtype::DType;
use crate::simd::Vector;
use crate::simd::blocks::{self, BlockFormat, vectors_per_block};
use crate::simd::dot::Dot;
use crate::simd::prefetch::Prefetcher;
use crate::simd::stored::Stored;

/// The most packs or rows in a tile: 24 sums, with 7 registers for what is loaded.
pub(super) const TALLEST: usize = 6;

/// The fewest rows that the tiles take.
pub const MIN_ROWS: usize = 10;

/// The rows in a pack.
pub const fn pack_rows<V: Vector>() -> usize {
    V::LANES / 4
}

/// Turns a pack's rows into vectors that hold a quad of each.
#[inline(always)]
pub fn interleave<V: Vector>(rows: &[V], pack: &mut [V]) {
    let (rows, quads) = (cast_slice::<V, [f32; 4]>(&rows[..pack.len()]), pack.len());
    for (quad, vector) in pack.iter_mut().enumerate() {
        let of_row = |row: usize| rows.as_ptr().wrapping_add(row * quads + quad).cast();
        // SAFETY: a vector takes a quad from each of its pack's rows, which `rows` has.
        *vector = unsafe { V::load_quads([of_row(0), of_row(1), of_row(2), of_row(3)]) };
    }
}

/// How a step of a cache becomes f32.
#[derive(Clone, Copy)]
pub struct Widener<V> {
    pub dtype: DType,
    /// The bytes of a stored row.
    pub row_bytes: usize,
    /// An instance of [`widen`] or [`decode`]. Without one, the cache's words are read in place.
    pub widen: Option<unsafe fn(&CacheRows, *const f32, *mut V)>,
    /// Room for [`STEP`] rows.
    pub staging: *mut V,
}

/// # Safety
/// The rows, as many zero points if `SHIFTED`, and room for them in `to` are in bounds.
#[inline(always)]
pub unsafe fn widen<V: Vector, T: Stored, const SHIFTED: bool>(
    rows: CacheRows,
    zero_points: *const f32,
    to: *mut V,
) {
    // SAFETY: the caller's promise.
    unsafe {
        for key in 0..rows.count {
            let from = rows.base.add(*rows.offsets.add(key));
            for column in 0..rows.vectors {
                let vector: V = T::load(from.add(column * V::LANES * T::BYTES));
                *to.add(key * rows.vectors + column) =
                    if SHIFTED { vector - V::splat(*zero_points.add(key)) } else { vector };
            }
        }
    }
}

/// [`widen`], for a block format.
///
/// # Safety
/// The rows, and room for them in `to`, are in bounds.
#[inline(always)]
pub unsafe fn decode<V: Vector, F: BlockFormat>(rows: CacheRows, to: *mut V) {
    let row_bytes = rows.vectors / vectors_per_block::<V>() * F::BYTES;
    for key in 0..rows.count {
        // SAFETY: the caller's promise.
        unsafe {
            let row = slice::from_raw_parts(rows.base.add(*rows.offsets.add(key)), row_bytes);
            let to = slice::from_raw_parts_mut(to.add(key * rows.vectors), rows.vectors);
            blocks::decode_row::<V, F>(row, 1.0, to);
        }
    }
}

impl<V: Vector> Widener<V> {
    /// Calls `visit(head, first key, rows of f32, prefetcher)` for each step of each head.
    #[inline(always)]
    unsafe fn steps(
        self,
        cache: CacheRows,
        zero_points: *const f32,
        tiles_per_step: usize,
        mut visit: impl FnMut(usize, usize, CacheRows, &mut Prefetcher),
    ) {
        let row_bytes = self.row_bytes;
        let staged: [_; STEP] = std::array::from_fn(|key| key * cache.vectors * size_of::<V>());
        // SAFETY: the promise of `dots` or `weighted_sums`.
        unsafe {
            cache.steps::<false>(
                row_bytes,
                #[inline(always)]
                |head, first_key, mut rows, next| {
                    if let Some(widen) = self.widen {
                        let zero_points = zero_points.wrapping_add(head * SCORE_STRIDE + first_key);
                        widen(&{ rows }, zero_points, self.staging);
                        (rows.base, rows.offsets) = (self.staging.cast(), staged.as_ptr());
                    }
                    let ranges = next.ranges(row_bytes);
                    let mut prefetcher = Prefetcher::new(&ranges[..rows.count], tiles_per_step);
                    visit(head, first_key, rows, &mut prefetcher)
                },
            )
        }
    }
}

/// The height of the next tile, of `left` packs or rows. Tiles are few and the last is not low:
/// only 7 ends in less than 4.
#[inline(always)]
pub(super) fn height(left: usize) -> usize {
    match left {
        ..=TALLEST => left,
        7 | 8 => 4,
        9 | 10 | 13..=15 => 5,
        _ => TALLEST,
    }
}

/// The job's queries are whole packs, and have been through [`interleave`].
///
/// # Safety
/// All that the job and the widener describe is in bounds, there are at least two packs, and a
/// vector has 16 lanes.
#[inline(always)]
pub unsafe fn dots<V: Vector, S: Dot<V>>(dot: S, job: Dots, widener: Widener<V>) {
    let (packs, quads) = (job.rows / pack_rows::<V>(), job.keys.vectors * pack_rows::<V>());
    // SAFETY: the caller's promise.
    unsafe {
        widener.steps(
            job.keys,
            std::ptr::null(),
            packs.div_ceil(TALLEST) * job.keys.step / 4,
            #[inline(always)]
            |head, first_key, keys, prefetcher| {
                let mut pack = 0;
                while pack < packs {
                    let queries = job.queries.cast::<V>().add((head * packs + pack) * quads);
                    let row = head * job.rows + pack * pack_rows::<V>();
                    let scores = job.scores.add(row * SCORE_STRIDE + first_key);
                    pack += match height(packs - pack) {
                        2 => dot_tiles::<V, S, 2>(dot, keys, queries, scores, prefetcher),
                        3 => dot_tiles::<V, S, 3>(dot, keys, queries, scores, prefetcher),
                        4 => dot_tiles::<V, S, 4>(dot, keys, queries, scores, prefetcher),
                        5 => dot_tiles::<V, S, 5>(dot, keys, queries, scores, prefetcher),
                        _ => dot_tiles::<V, S, TALLEST>(dot, keys, queries, scores, prefetcher),
                    };
                }
            },
        )
    }
}

/// Tiles of 4 keys. Returns `PACKS`.
#[inline(always)]
unsafe fn dot_tiles<V: Vector, S: Dot<V>, const PACKS: usize>(
    dot: S,
    keys: CacheRows,
    queries: *const V,
    scores: *mut f32,
    prefetcher: &mut Prefetcher,
) -> usize {
    for tile in 0..keys.count.div_ceil(4) {
        prefetcher.step();
        let mut sums = [[V::zero(); 4]; PACKS];
        // SAFETY: the promise of `dots`.
        unsafe {
            add_products(
                dot,
                &mut sums,
                (&keys, 4 * tile),
                (queries, keys.vectors * pack_rows::<V>()),
                |_| {},
            );
            store_scores(sums, scores.add(4 * tile));
        }
    }
    PACKS
}

/// Multiplies 4 keys from `first_key` on by packs that are `quads` apart. Calls `before` with each
/// column.
#[inline(always)]
pub(super) unsafe fn add_products<V: Vector, S: Dot<V>, const PACKS: usize>(
    dot: S,
    sums: &mut [[V; 4]; PACKS],
    (keys, first_key): (&CacheRows, usize),
    (queries, quads): (*const V, usize),
    mut before: impl FnMut(usize),
) {
    // SAFETY: the promise of `dots`.
    unsafe {
        let rows: [*const [f32; 4]; 4] =
            std::array::from_fn(|key| keys.base.add(*keys.offsets.add(first_key + key)).cast());
        for column in 0..keys.vectors {
            before(column);
            for nth in 0..pack_rows::<V>() {
                let quad = column * pack_rows::<V>() + nth;
                let mut loaded = [V::zero(); PACKS];
                for pack in 0..PACKS {
                    loaded[pack] = *queries.add(pack * quads + quad);
                }
                for key in 0..4 {
                    let splat = V::splat_quad(rows[key].add(quad).read_unaligned());
                    for pack in 0..PACKS {
                        sums[pack][key] = dot.accumulate(sums[pack][key], splat, loaded[pack]);
                    }
                }
            }
        }
    }
}

/// Adds up each quad of a tile's sums, and stores 4 scores for each of its rows.
#[inline(always)]
pub(super) unsafe fn store_scores<V: Vector, const PACKS: usize>(
    sums: [[V; 4]; PACKS],
    scores: *mut f32,
) {
    for pack in 0..PACKS {
        let totals = [V::quad_sums(sums[pack])];
        for (row, &four) in cast_slice::<V, [f32; 4]>(&totals).iter().enumerate() {
            // SAFETY: the promise of `dots`.
            unsafe { *scores.add((pack * pack_rows::<V>() + row) * SCORE_STRIDE).cast() = four };
        }
    }
}

/// # Safety
/// As for [`dots`], with at least [`MIN_ROWS`] rows.
#[inline(always)]
pub unsafe fn weighted_sums<V: Vector>(job: WeightedSums<V>, widener: Widener<V>) {
    // SAFETY: the caller's promise.
    unsafe {
        widener.steps(
            job.values,
            job.zero_points,
            job.rows.div_ceil(TALLEST) * job.values.vectors.div_ceil(4),
            #[inline(always)]
            |head, first_key, values, prefetcher| {
                let (job, mut row) = (job.of_step(head, first_key, values), 0);
                while row < job.rows {
                    row += match height(job.rows - row) {
                        4 => weighted_rows::<V, 4>(job, row, prefetcher),
                        5 => weighted_rows::<V, 5>(job, row, prefetcher),
                        _ => weighted_rows::<V, TALLEST>(job, row, prefetcher),
                    };
                }
            },
        )
    }
}

/// The outputs of `ROWS` rows from `row` on. Returns `ROWS`.
#[inline(always)]
unsafe fn weighted_rows<V: Vector, const ROWS: usize>(
    job: WeightedSums<V>,
    row: usize,
    prefetcher: &mut Prefetcher,
) -> usize {
    let (next, mut column) = (Lookahead::Nothing, 0);
    while column < job.values.vectors {
        prefetcher.step();
        // SAFETY: the promise of `weighted_sums`.
        column += unsafe {
            match job.values.vectors - column {
                1 => weighted_tile::<V, f32, false, ROWS, 1>(job, next, row, column),
                2 => weighted_tile::<V, f32, false, ROWS, 2>(job, next, row, column),
                3 | 5 | 6 => weighted_tile::<V, f32, false, ROWS, 3>(job, next, row, column),
                _ => weighted_tile::<V, f32, false, ROWS, 4>(job, next, row, column),
            }
        };
    }
    ROWS
}
