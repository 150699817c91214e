//! The order of [`many_rows`]' tiles where a row of the cache is long, as in latent attention.
//!
//! Sixteen queries of 576 fill L1 alone, and so do their outputs. So both products go by *strips*
//! of a few columns, which are widened as they are needed. The cache is prefetched into L2 from
//! within the tiles: arithmetic hides main memory only if that never idles.

use std::ops::Range;

use half::{bf16, f16};

use super::cache_rows::{CacheRows, STEP};
use super::gemv::{Dots, SCORE_STRIDE, WeightedSums, weighted_tile_with};
use super::many_rows::{self, TALLEST, Widener, height, pack_rows};
use crate::dtype::DType;
use crate::simd::Vector;
use crate::simd::dot::Fma;
use crate::simd::prefetch::{RowGroup, RowPrefetcher};
use crate::simd::stored::Stored;

/// The columns of a strip of Q·K, which takes [`STEP`] keys: 12 KiB of them, and of 16 queries.
const DOT_COLUMNS: usize = 12;
/// The keys and columns of a strip of P·V: 16 KiB.
pub const SUM_KEYS: usize = 64;
const SUM_COLUMNS: usize = 4;
/// The most packs of queries.
const MAX_PACKS: usize = 15;

/// Whether rows of this many vectors are long. A step of them has room for any strip.
pub const fn fits(vectors: usize) -> bool {
    STEP * vectors > SUM_KEYS * SUM_COLUMNS
}

/// The keys of a strip that are widened before its first tile, if the tiles widen the rest.
const LEAD: usize = 4;

/// Widens a strip of a 16-bit cache from within the first tiles that read it, [`LEAD`] keys ahead.
/// A loop of its own would wait for its stores, which here drain under the arithmetic.
#[derive(Clone, Copy)]
struct Feed<V> {
    /// The stored strip. Its count is 0 if there is nothing to do.
    from: CacheRows,
    is_f16: bool,
    to: *mut V,
}

impl<V: Vector> Feed<V> {
    /// Widens `COLUMNS` from `column` on, for the `KEYS` that are [`LEAD`] after `key`.
    #[inline(always)]
    unsafe fn widen<const KEYS: usize, const COLUMNS: usize>(&self, key: usize, column: usize) {
        // SAFETY: rows are readable up to a whole step, and the staging has room for them.
        unsafe {
            match key + LEAD < self.from.count {
                true if self.is_f16 => self.widen_as::<f16, KEYS, COLUMNS>(key + LEAD, column),
                true => self.widen_as::<bf16, KEYS, COLUMNS>(key + LEAD, column),
                false => {}
            }
        }
    }

    #[inline(always)]
    unsafe fn widen_as<T: Stored, const KEYS: usize, const COLUMNS: usize>(
        &self,
        key: usize,
        column: usize,
    ) {
        let CacheRows { base, offsets, vectors, .. } = self.from;
        for key in key..key + KEYS {
            for column in column..column + COLUMNS {
                // SAFETY: the promise of `widen`.
                unsafe {
                    let from = base.add(*offsets.add(key) + column * V::LANES * T::BYTES);
                    *self.to.add(key * vectors + column) = T::load(from);
                }
            }
        }
    }
}

/// Describes these keys and columns of one head as f32. `staged` is room for their offsets, and
/// `feeds` says that the tiles can take a [`Feed`].
#[inline(always)]
unsafe fn strip<V: Vector>(
    (cache, widener): (&CacheRows, &Widener<V>),
    zero_points: *const f32,
    (keys, columns): (Range<usize>, Range<usize>),
    feeds: bool,
    staged: &mut [usize; SUM_KEYS],
) -> (CacheRows, Feed<V>) {
    let stored = CacheRows {
        base: cache.base.wrapping_add(columns.start * widener.row_bytes / cache.vectors),
        offsets: cache.offsets.wrapping_add(keys.start),
        count: keys.len(),
        vectors: columns.len(),
        ..*cache
    };
    let feeds = feeds && matches!(widener.dtype, DType::F16 | DType::Bf16);
    let feed = Feed {
        from: CacheRows { count: if feeds { keys.len() } else { 0 }, ..stored },
        is_f16: widener.dtype == DType::F16,
        to: widener.staging,
    };
    let Some(widen) = widener.widen else { return (stored, feed) };
    let first =
        CacheRows { count: if feeds { keys.len().min(LEAD) } else { keys.len() }, ..stored };
    // SAFETY: the promise of `dots` or `weighted_sums`.
    unsafe { widen(&first, zero_points.wrapping_add(keys.start), widener.staging) };
    for (key, offset) in staged.iter_mut().enumerate() {
        *offset = key * columns.len() * size_of::<V>();
    }
    (CacheRows { base: widener.staging.cast(), offsets: staged.as_ptr(), ..stored }, feed)
}

/// [`many_rows::dots`] for one head, which prefetches `later` meanwhile.
///
/// # Safety
/// As for that function, and the rows are long.
#[inline(always)]
pub unsafe fn dots<V: Vector>(job: &Dots, widener: &Widener<V>, later: &[RowGroup]) {
    let (CacheRows { count, vectors, .. }, packs) = (job.keys, job.rows / pack_rows::<V>());
    let steps = count.div_ceil(4) * vectors * packs.div_ceil(TALLEST);
    let (prefetcher, staged) = (&mut RowPrefetcher::new(later, steps), &mut [0; SUM_KEYS]);
    // The sums of a step of keys, from one strip to the next.
    let mut kept = std::mem::MaybeUninit::<[[[V; 4]; MAX_PACKS]; STEP / 4]>::uninit();
    assert!(packs <= MAX_PACKS);
    for first_key in (0..count).step_by(STEP) {
        for first_column in (0..vectors).step_by(DOT_COLUMNS) {
            let keys = first_key..count.min(first_key + STEP);
            let columns = first_column..vectors.min(first_column + DOT_COLUMNS);
            // SAFETY: the caller's promise. A row's first strip reads nothing of `kept`.
            unsafe {
                let place = (keys, columns.clone());
                let (keys, mut feed) =
                    strip((&job.keys, widener), std::ptr::null(), place, true, staged);
                let mut pack = 0;
                while pack < packs {
                    let tiles = DotTiles {
                        keys,
                        feed,
                        queries: job
                            .queries
                            .cast::<V>()
                            .add((pack * vectors + first_column) * pack_rows::<V>()),
                        quads: vectors * pack_rows::<V>(),
                        kept: kept.as_mut_ptr().cast::<[V; 4]>().add(pack),
                        first: first_column == 0,
                        scores: (columns.end == vectors).then(|| {
                            job.scores.add(pack * pack_rows::<V>() * SCORE_STRIDE + first_key)
                        }),
                    };
                    pack += match height(packs - pack) {
                        3 => tiles.run::<3>(prefetcher),
                        4 => tiles.run::<4>(prefetcher),
                        5 => tiles.run::<5>(prefetcher),
                        _ => tiles.run::<TALLEST>(prefetcher),
                    };
                    feed.from.count = 0;
                }
            }
        }
    }
}

/// Some packs of queries against a strip.
struct DotTiles<V> {
    keys: CacheRows,
    feed: Feed<V>,
    /// The first pack's quads for this strip, and the distance between packs.
    queries: *const V,
    quads: usize,
    kept: *mut [V; 4],
    first: bool,
    /// For the last strip.
    scores: Option<*mut f32>,
}

impl<V: Vector> DotTiles<V> {
    /// Returns `PACKS`.
    #[inline(always)]
    unsafe fn run<const PACKS: usize>(self, prefetcher: &mut RowPrefetcher) -> usize {
        for tile in 0..self.keys.count.div_ceil(4) {
            // SAFETY: the promise of `dots`.
            unsafe {
                let kept = self.kept.add(tile * MAX_PACKS).cast::<[[V; 4]; PACKS]>();
                let mut sums = if self.first { [[V::zero(); 4]; PACKS] } else { *kept };
                many_rows::add_products(
                    Fma,
                    &mut sums,
                    (&self.keys, 4 * tile),
                    (self.queries, self.quads),
                    #[inline(always)]
                    |column| {
                        prefetcher.step();
                        self.feed.widen::<4, 1>(4 * tile, column)
                    },
                );
                match self.scores {
                    Some(scores) => many_rows::store_scores(sums, scores.add(4 * tile)),
                    None => *kept = sums,
                }
            }
        }
        PACKS
    }
}

/// [`many_rows::weighted_sums`] for one head, which prefetches `later` meanwhile.
///
/// # Safety
/// As for [`dots`].
#[inline(always)]
pub unsafe fn weighted_sums<V: Vector>(
    job: &WeightedSums<V>,
    widener: &Widener<V>,
    later: &[RowGroup],
) {
    let CacheRows { count, vectors, .. } = job.values;
    let steps = count.div_ceil(4) * vectors.div_ceil(SUM_COLUMNS) * job.rows.div_ceil(TALLEST);
    let (prefetcher, staged) = (&mut RowPrefetcher::new(later, steps), &mut [0; SUM_KEYS]);
    for first_key in (0..count).step_by(SUM_KEYS) {
        for first_column in (0..vectors).step_by(SUM_COLUMNS) {
            let keys = first_key..count.min(first_key + SUM_KEYS);
            let columns = first_column..vectors.min(first_column + SUM_COLUMNS);
            // SAFETY: the caller's promise.
            unsafe {
                let place = (keys, columns.clone());
                let whole = columns.len() == SUM_COLUMNS;
                let (values, mut feed) =
                    strip((&job.values, widener), job.zero_points, place, whole, staged);
                // The tiles take `vectors` as the distance between outputs.
                let mut job = job.of_step(0, first_key, CacheRows { vectors, ..values });
                job.outputs = job.outputs.add(first_column);
                let mut row = 0;
                while row < job.rows {
                    row += match height(job.rows - row) {
                        4 => weighted_rows::<V, 4>(job, row, feed, prefetcher),
                        5 => weighted_rows::<V, 5>(job, row, feed, prefetcher),
                        _ => weighted_rows::<V, TALLEST>(job, row, feed, prefetcher),
                    };
                    feed.from.count = 0;
                }
            }
        }
    }
}

/// A strip's outputs, for `ROWS` rows from `row` on. Returns `ROWS`.
#[inline(always)]
unsafe fn weighted_rows<V: Vector, const ROWS: usize>(
    job: WeightedSums<V>,
    row: usize,
    feed: Feed<V>,
    prefetcher: &mut RowPrefetcher,
) -> usize {
    // SAFETY: the promise of `weighted_sums`.
    unsafe {
        if feed.from.vectors == SUM_COLUMNS {
            weighted_tile_with::<V, f32, false, ROWS, SUM_COLUMNS>(
                job,
                row,
                0,
                #[inline(always)]
                |key| {
                    if key % 4 == 0 {
                        prefetcher.step();
                    }
                    feed.widen::<1, SUM_COLUMNS>(key, 0);
                },
            );
        } else {
            for column in 0..feed.from.vectors {
                weighted_tile_with::<V, f32, false, ROWS, 1>(job, row, column, |_| {});
            }
        }
    }
    ROWS
}
