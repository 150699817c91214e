//! The narrow kernel's tiles for many rows, where the limit is arithmetic and not memory.
//!
//! A step of the cache is widened once for all the rows, and the next is prefetched evenly between
//! the tiles. In Q·K a vector holds a quad of each of a *band* of rows, and keys are broadcast a quad
//! at a time. A score is then the sum of 4 lanes, where summing all 16 would cost almost as much
//! as the product at a head size of 64.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use bytemuck::{cast_slice, cast_slice_mut};

use super::cache_rows::{CacheRows, Next, STEP};
use super::dots::{Dots, SCORE_STRIDE, WeightedSums, weighted_tile};
use crate::simd::Vector;
use crate::simd::prefetch::Trickle;
use crate::simd::stored::Stored;

/// The most bands or rows in a tile: 24 sums, with 7 registers for what is loaded.
const TALLEST: usize = 6;

/// With shorter vectors, the wide kernel takes over before this one would pay.
#[inline(always)]
pub fn pays<V: Vector>(rows: usize) -> bool {
    V::LANES == 16 && rows >= 10
}

pub const fn band_rows<V: Vector>() -> usize {
    V::LANES / 4
}

/// Turns a band's rows into vectors that hold a quad of each.
#[inline(always)]
pub fn interleave<V: Vector>(rows: &[V], band: &mut [V]) {
    let (rows, quads) = (cast_slice::<V, [f32; 4]>(rows), band.len());
    for (quad, vector) in cast_slice_mut(band).chunks_exact_mut(band_rows::<V>()).enumerate() {
        for (row, lanes) in vector.iter_mut().enumerate() {
            *lanes = rows[row * quads + quad];
        }
    }
}

/// How a step of a cache becomes f32.
#[derive(Clone, Copy)]
pub struct Reader<V> {
    pub element_bytes: usize,
    /// An instance of [`widen`]. Without one, the cache is f32 and is read in place.
    pub widen: Option<unsafe fn(&CacheRows, *const f32, *mut V)>,
    /// Room for [`STEP`] rows.
    pub stage: *mut V,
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

impl<V: Vector> Reader<V> {
    /// Calls `visit(head, first key, rows of f32, prefetches)` for each step of each head.
    #[inline(always)]
    unsafe fn steps(
        self,
        cache: CacheRows,
        zero_points: *const f32,
        tiles_per_step: usize,
        mut visit: impl FnMut(usize, usize, CacheRows, &mut Trickle),
    ) {
        let row_bytes = cache.vectors * V::LANES * self.element_bytes;
        let staged: [_; STEP] = std::array::from_fn(|key| key * cache.vectors * size_of::<V>());
        // SAFETY: the promise of `dots` or `weighted_sums`.
        unsafe {
            cache.steps::<false>(
                row_bytes,
                #[inline(always)]
                |head, first_key, mut rows, next| {
                    if let Some(widen) = self.widen {
                        let zero_points = zero_points.wrapping_add(head * SCORE_STRIDE + first_key);
                        widen(&{ rows }, zero_points, self.stage);
                        (rows.base, rows.offsets) = (self.stage.cast(), staged.as_ptr());
                    }
                    let wishes = next.wishes(row_bytes);
                    let mut prefetches = Trickle::new(&wishes[..rows.count], tiles_per_step);
                    visit(head, first_key, rows, &mut prefetches)
                },
            )
        }
    }
}

/// The next tile's, such that tiles are few and the last is not low: only 7 ends in less than 4.
#[inline(always)]
fn height(left: usize) -> usize {
    match left {
        ..=TALLEST => left,
        7 | 8 => 4,
        9 | 10 | 13..=15 => 5,
        _ => TALLEST,
    }
}

/// The job's queries are whole bands, and have been through [`interleave`].
///
/// # Safety
/// All that the job and the reader describe is in bounds, and [`pays`] holds for the rows.
#[inline(always)]
pub unsafe fn dots<V: Vector>(job: Dots, reader: Reader<V>) {
    let (bands, quads) = (job.rows / band_rows::<V>(), job.keys.vectors * band_rows::<V>());
    // SAFETY: the caller's promise.
    unsafe {
        reader.steps(
            job.keys,
            std::ptr::null(),
            bands.div_ceil(TALLEST) * job.keys.step / 4,
            #[inline(always)]
            |head, first_key, keys, prefetches| {
                let mut band = 0;
                while band < bands {
                    let queries = job.queries.cast::<V>().add((head * bands + band) * quads);
                    let row = head * job.rows + band * band_rows::<V>();
                    let scores = job.scores.add(row * SCORE_STRIDE + first_key);
                    band += match height(bands - band) {
                        3 => dot_tiles::<V, 3>(keys, queries, scores, prefetches),
                        4 => dot_tiles::<V, 4>(keys, queries, scores, prefetches),
                        5 => dot_tiles::<V, 5>(keys, queries, scores, prefetches),
                        _ => dot_tiles::<V, TALLEST>(keys, queries, scores, prefetches),
                    };
                }
            },
        )
    }
}

/// Tiles of 4 keys. Returns `BANDS`.
#[inline(always)]
unsafe fn dot_tiles<V: Vector, const BANDS: usize>(
    CacheRows { base, offsets, count, vectors, .. }: CacheRows,
    queries: *const V,
    scores: *mut f32,
    prefetches: &mut Trickle,
) -> usize {
    let quads = vectors * band_rows::<V>();
    // SAFETY: the promise of `dots`.
    unsafe {
        for tile in 0..count.div_ceil(4) {
            prefetches.step();
            let keys: [*const [f32; 4]; 4] =
                std::array::from_fn(|key| base.add(*offsets.add(4 * tile + key)).cast());
            let mut sums = [[V::zero(); 4]; BANDS];
            for column in 0..vectors {
                for nth in 0..band_rows::<V>() {
                    let quad = column * band_rows::<V>() + nth;
                    let mut loaded = [V::zero(); BANDS];
                    for band in 0..BANDS {
                        loaded[band] = *queries.add(band * quads + quad);
                    }
                    for key in 0..4 {
                        let splat = V::splat_quad(keys[key].add(quad).read_unaligned());
                        for band in 0..BANDS {
                            sums[band][key] = splat.mul_add(loaded[band], sums[band][key]);
                        }
                    }
                }
            }
            for band in 0..BANDS {
                let totals = [V::quad_sums(sums[band])];
                for (row, &four) in cast_slice::<V, [f32; 4]>(&totals).iter().enumerate() {
                    let row = band * band_rows::<V>() + row;
                    *scores.add(row * SCORE_STRIDE + 4 * tile).cast() = four;
                }
            }
        }
    }
    BANDS
}

/// # Safety
/// As for [`dots`].
#[inline(always)]
pub unsafe fn weighted_sums<V: Vector>(job: WeightedSums<V>, reader: Reader<V>) {
    // SAFETY: the caller's promise.
    unsafe {
        reader.steps(
            job.values,
            job.zero_points,
            job.rows.div_ceil(TALLEST) * job.values.vectors.div_ceil(4),
            #[inline(always)]
            |head, first_key, values, prefetches| {
                let (job, mut row) = (job.of_step(head, first_key, values), 0);
                while row < job.rows {
                    row += match height(job.rows - row) {
                        4 => weighted_rows::<V, 4>(job, row, prefetches),
                        5 => weighted_rows::<V, 5>(job, row, prefetches),
                        _ => weighted_rows::<V, TALLEST>(job, row, prefetches),
                    };
                }
            },
        )
    }
}

/// Returns `ROWS`.
#[inline(always)]
unsafe fn weighted_rows<V: Vector, const ROWS: usize>(
    job: WeightedSums<V>,
    row: usize,
    prefetches: &mut Trickle,
) -> usize {
    let (next, mut column) = (Next::Nothing, 0);
    while column < job.values.vectors {
        prefetches.step();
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
