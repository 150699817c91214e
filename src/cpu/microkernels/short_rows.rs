//! The decode kernel's tiles for a few queries on heads that are a few vectors long.
//!
//! There the loops around a general tile take as many instructions as the tile. These span a whole
//! row of the cache, and keep the queries in registers.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use super::cache_rows::{CacheRows, Lookahead, farthest_level};
use super::gemv::{Dots, SCORE_STRIDE, Tiles, WeightedSums, weighted_tile};
use super::word_pairs;
use crate::simd::stored::Stored;
use crate::simd::{Vector, vectorized};

/// Declares the shapes that have tiles: each count of queries, with the vectors that a row may
/// have.
macro_rules! shapes {
    ($($rows:literal: $($width:literal)+;)+) => {
        /// Whether there are tiles for this many queries, and vectors in a row.
        #[inline]
        pub fn fits(rows: usize, vectors: usize) -> bool {
            matches!((rows, vectors), $($(($rows, $width))|+)|+)
        }

        /// The tiles for a shape that [`fits`].
        pub fn tiles<V: Vector, T: Stored>(rows: usize, vectors: usize) -> Tiles<V> {
            match (rows, vectors) {
                $($(($rows, $width) => of_shape::<V, T, $rows, $width>(),)+)+
                _ => unreachable!("the catalogue asks `fits` first"),
            }
        }
    };
}

// Head sizes 64 to 128 on AVX-512, as far as the registers go.
shapes!(1: 4 5 6 8; 2: 4 5 6 8; 3: 4 5 6; 4: 4 5;);

fn of_shape<V: Vector, T: Stored, const ROWS: usize, const WIDTH: usize>() -> Tiles<V> {
    // SAFETY: each passes its caller's promise on.
    unsafe {
        Tiles {
            dots: |job| vectorized!(V, { dots::<V, T, ROWS, WIDTH>(*job) }),
            weighted_sums: |job| vectorized!(V, { weighted_sums::<V, T, ROWS, WIDTH>(*job) }),
            span_rows: true,
            prefetch: farthest_level::<V, T>(),
        }
    }
}

#[inline(always)]
unsafe fn dots<V: Vector, T: Stored, const ROWS: usize, const WIDTH: usize>(mut job: Dots) {
    (job.rows, job.keys.vectors) = (ROWS, WIDTH);
    // SAFETY: the caller's promise.
    unsafe {
        job.keys.steps::<true>(
            WIDTH * V::LANES * T::BYTES,
            #[inline(always)]
            |head, first_key, keys, next| {
                dot_tiles::<V, T, ROWS, WIDTH>(job.of_step::<V>(head, first_key, keys), next)
            },
        )
    }
}

#[inline(always)]
unsafe fn weighted_sums<V: Vector, T: Stored, const ROWS: usize, const WIDTH: usize>(
    mut job: WeightedSums<V>,
) {
    (job.rows, job.values.vectors) = (ROWS, WIDTH);
    // SAFETY: the caller's promise.
    unsafe {
        job.values.steps::<true>(
            WIDTH * V::LANES * T::BYTES,
            #[inline(always)]
            |head, first_key, values, next| {
                let job = job.of_step(head, first_key, values);
                weighted_tile::<V, T, false, ROWS, WIDTH>(job, next, 0, 0);
            },
        )
    }
}

/// Tiles of 4 keys.
#[inline(always)]
unsafe fn dot_tiles<V: Vector, T: Stored, const ROWS: usize, const WIDTH: usize>(
    job: Dots,
    next: Lookahead,
) {
    let (CacheRows { base, offsets, count, prefetch, .. }, scores) = (job.keys, job.scores);
    let vector_bytes = V::LANES * T::BYTES;
    let (later, later_offsets) = next.of_columns::<V, T, WIDTH>(job.keys, 0);
    // SAFETY: the promise of `dots`.
    unsafe {
        let queries = *job.queries.cast::<[[V; WIDTH]; ROWS]>();
        for tile in 0..count.div_ceil(4) {
            let mut sums = [[V::zero(); 4]; ROWS];
            for key in 0..4 {
                let nth = 4 * tile + key;
                let start = later.wrapping_add(*later_offsets.add(nth));
                next.fetch::<V, T, 1>(prefetch, [start], WIDTH * vector_bytes);
                let from = base.add(*offsets.add(nth));
                for column in 0..WIDTH {
                    let loaded: V = word_pairs::load::<V, T>(from, column, WIDTH);
                    for row in 0..ROWS {
                        sums[row][key] = match column {
                            0 => loaded * queries[row][column],
                            _ => loaded.mul_add(queries[row][column], sums[row][key]),
                        };
                    }
                }
            }
            for row in 0..ROWS {
                *scores.add(row * SCORE_STRIDE + 4 * tile).cast() = V::sums(sums[row]);
            }
        }
    }
}
