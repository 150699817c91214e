//! The decode kernel's tiles for 16 registers, on rows of an even number of vectors.
//!
//! There a general tile is so small that the loops around it take as many instructions. These fill
//! the registers, have no partial vector to look for, and can prefetch [`STREAMS`] side by side.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use super::cache_rows::{CacheRows, Lookahead, STEP, STREAMS};
use super::gemv::{Dots, SCORE_STRIDE, Tiles, WeightedSums, add_to_outputs, store_scores};
use crate::simd::prefetch::Level;
use crate::simd::stored::Stored;
use crate::simd::{Vector, in_a_register, vectorized};

/// From this many rows on, packing the cache for prefill is faster than these tiles.
pub const LEADS_BELOW: usize = 30;

/// Whether there are tiles for this many vectors in a row.
#[inline]
pub fn fits(vectors: usize) -> bool {
    vectors.is_multiple_of(2)
}

/// The tiles for a shape that [`fits`].
pub fn tiles<V: Vector, T: Stored>() -> Tiles<V> {
    // SAFETY: each passes its caller's promise on.
    unsafe {
        Tiles {
            dots: |job| vectorized!(V, { dots::<V, T>(*job) }),
            weighted_sums: |job| vectorized!(V, { weighted_sums::<V, T>(*job) }),
            span_rows: false,
            prefetch: Level::L1,
        }
    }
}

/// Whether a tile has 12 sums, which with 3 vectors held and 1 passing leave no register for
/// widening. f32 waits for memory, which smaller tiles read faster.
const fn has_twelve_sums<T: Stored>() -> bool {
    T::BYTES == 2 && T::CONSTANTS == 0
}

/// The rows of the next tile. Twelve sums serve three best, unless that leaves one over.
const fn height<T: Stored>(left: usize) -> usize {
    match left {
        ..=4 => left,
        _ if has_twelve_sums::<T>() => 3,
        _ => 4,
    }
}

/// The columns that a tile of P·V takes for this many rows. Q·K takes 4 keys if this is 4, or else 2.
const fn width<T: Stored>(rows: usize) -> usize {
    match rows {
        ..=2 => 4,
        _ if has_twelve_sums::<T>() => 12 / rows,
        3 if T::BYTES == 2 => 3,
        _ => 2,
    }
}

/// As the tiles read piece `nth` of a key, they prefetch at `base + offsets[key] + nth * advance`.
#[derive(Clone, Copy)]
struct Ahead {
    base: *const u8,
    offsets: *const usize,
    advance: usize,
}

/// Calls `visit(head, first key, rows, ahead)` for each step of each head. The tiles take `keys`
/// through all their pieces of `piece_bytes`, and then the next as many. Whatever that order, a run
/// of memory is prefetched upwards.
///
/// # Safety
/// The offsets are as their field says.
#[inline(always)]
unsafe fn steps<V: Vector, T: Stored>(
    cache: CacheRows,
    keys: usize,
    piece_bytes: usize,
    mut visit: impl FnMut(usize, usize, CacheRows, Ahead),
) {
    let (row_bytes, turns) = (cache.row_bytes::<V, T>(), cache.step / STREAMS);
    let (per_turn, stream_advance) =
        if keys > STREAMS { (piece_bytes, turns * piece_bytes) } else { (row_bytes, piece_bytes) };
    // From a stream's first key of a step to its last, if the heads fill all between them.
    let side_by_side = cache.in_streams && (cache.heads == 1 || cache.head_stride == row_bytes);
    let run_bytes = if side_by_side { (turns - 1) * cache.heads * row_bytes } else { usize::MAX };
    let (mut in_one_run, mut in_streams, mut streams_are_runs) = ([0; STEP], [0; STEP], false);
    if cache.count > cache.step {
        for key in 0..STEP {
            let within = key & (keys - 1);
            in_one_run[key] = (key - within) * row_bytes + within * piece_bytes;
        }
    }
    // SAFETY: the caller's promise, and `AHEAD` offsets follow each step.
    unsafe {
        cache.steps::<false>(
            row_bytes,
            #[inline(always)]
            |head, first_key, rows, next| {
                let later = rows.offsets.add(cache.step);
                if head == 0 {
                    // A wrong guess only wastes some prefetches.
                    let last_turn = *later.add(cache.step - STREAMS);
                    streams_are_runs = last_turn.wrapping_sub(*later) == run_bytes;
                }
                if head == 0 && streams_are_runs {
                    for key in 0..STEP {
                        let start = *later.add(key % STREAMS);
                        in_streams[key] = start.wrapping_add(key / STREAMS * per_turn);
                    }
                }
                let (base, offsets, advance) = match next {
                    _ if streams_are_runs => {
                        let base = cache.base.wrapping_add(head * turns * row_bytes);
                        (base, in_streams.as_ptr(), stream_advance)
                    }
                    Lookahead::Contiguous(start) => {
                        (start, in_one_run.as_ptr(), keys * piece_bytes)
                    }
                    Lookahead::Rows(base, offsets) => (base, offsets, piece_bytes),
                    Lookahead::Nothing => (rows.base, rows.offsets, 0),
                };
                visit(head, first_key, rows, Ahead { base, offsets, advance })
            },
        )
    }
}

/// Runs `$tiles` over `$rows` rows, with `$first` and the constant `$height`. Only the first rows'
/// tiles move through `$ahead`.
macro_rules! for_heights {
    ($rows:expr, $ahead:ident, |$first:ident, $height:ident| $tiles:expr) => {{
        let mut $first = 0;
        while $first < $rows {
            let height = height::<T>($rows - $first);
            super::gemv::for_row_tiles!(@match height, $height, $tiles, 1 => 1, 2 => 2, 3 => 3, _ => 4);
            ($first, $ahead.advance) = ($first + height, 0);
        }
    }};
}

#[inline(always)]
unsafe fn dots<V: Vector, T: Stored>(job: Dots) {
    // SAFETY: all that the job describes is in bounds.
    unsafe {
        steps::<V, T>(
            job.keys,
            if width::<T>(height::<T>(job.rows)) == 4 { 4 } else { 2 },
            2 * V::LANES * T::BYTES,
            #[inline(always)]
            |head, first_key, keys, mut ahead| {
                let job = job.of_step::<V>(head, first_key, keys);
                for_heights!(job.rows, ahead, |row, ROWS| match width::<T>(ROWS) {
                    4 => dot_tiles::<V, T, ROWS, 4>(job, ahead, row),
                    _ => dot_tiles::<V, T, ROWS, 2>(job, ahead, row),
                })
            },
        )
    }
}

/// The scores of `ROWS` rows from `first_row` on. A piece is two vectors.
#[inline(always)]
unsafe fn dot_tiles<V: Vector, T: Stored, const ROWS: usize, const KEYS: usize>(
    job: Dots,
    ahead: Ahead,
    first_row: usize,
) {
    let (CacheRows { base, offsets, count, vectors, .. }, bytes) = (job.keys, V::LANES * T::BYTES);
    let first_query = job.queries.cast::<V>().wrapping_add(first_row * vectors);
    for tile in 0..count.div_ceil(KEYS) {
        let mut sums = [[V::zero(); KEYS]; ROWS];
        // SAFETY: the promise of `dots`.
        unsafe {
            let of_tile = |list: *const usize| list.cast::<[usize; KEYS]>().add(tile).read();
            let (offsets, later_offsets) = (of_tile(offsets), of_tile(ahead.offsets));
            // There are registers for these running pointers, but not for one for each key and row.
            let (mut from, mut later, mut queries) = (base, ahead.base, first_query);
            loop {
                for column in 0..2 {
                    for key in column * KEYS / 2..(column + 1) * KEYS / 2 {
                        Level::L1.lines(later.wrapping_add(later_offsets[key]), 2 * bytes);
                    }
                    add_products(
                        &mut sums,
                        #[inline(always)]
                        |row| *queries.add(row * vectors + column),
                        #[inline(always)]
                        |key| T::load(from.add(offsets[key]).add(column * bytes)),
                    );
                }
                from = in_a_register(from.wrapping_add(2 * bytes));
                later = in_a_register(later.wrapping_add(ahead.advance));
                queries = in_a_register(queries.add(2));
                if queries == first_query.add(vectors) {
                    break;
                }
            }
            store_scores(job.scores.add(first_row * SCORE_STRIDE + tile * KEYS), &sums);
        }
    }
}

#[inline(always)]
unsafe fn weighted_sums<V: Vector, T: Stored>(job: WeightedSums<V>) {
    // SAFETY: all that the job describes is in bounds.
    unsafe {
        steps::<V, T>(
            job.values,
            job.values.step,
            width::<T>(height::<T>(job.rows)) * V::LANES * T::BYTES,
            #[inline(always)]
            |head, first_key, values, mut ahead| {
                let job = job.of_step(head, first_key, values);
                for_heights!(job.rows, ahead, |row, ROWS| {
                    weighted_rows::<V, T, ROWS>(job, ahead, row)
                })
            },
        )
    }
}

/// The outputs of `ROWS` rows from `first_row` on. A piece is a tile's columns.
#[inline(always)]
unsafe fn weighted_rows<V: Vector, T: Stored, const ROWS: usize>(
    job: WeightedSums<V>,
    mut ahead: Ahead,
    first_row: usize,
) {
    let mut column = 0;
    while column < job.values.vectors {
        let at = [first_row, column];
        // SAFETY: the promise of `weighted_sums`.
        column += unsafe {
            match (width::<T>(ROWS), job.values.vectors - column) {
                (4, 4..) => weighted_tile::<V, T, ROWS, 4>(job, ahead, at),
                (3, 3 | 5..) => weighted_tile::<V, T, ROWS, 3>(job, ahead, at),
                _ => weighted_tile::<V, T, ROWS, 2>(job, ahead, at),
            }
        };
        ahead.base = in_a_register(ahead.base.wrapping_add(ahead.advance));
    }
}

/// `WIDTH` vectors of the outputs of `ROWS` rows. Returns `WIDTH`.
#[inline(always)]
unsafe fn weighted_tile<V: Vector, T: Stored, const ROWS: usize, const WIDTH: usize>(
    job: WeightedSums<V>,
    ahead: Ahead,
    at @ [first_row, first_column]: [usize; 2],
) -> usize {
    let (CacheRows { base, offsets, count, .. }, bytes) = (job.values, V::LANES * T::BYTES);
    let mut sums = [[V::zero(); WIDTH]; ROWS];
    // SAFETY: the promise of `weighted_sums`.
    unsafe {
        let base = in_a_register(base.add(first_column * bytes));
        // Zen 3 reads memory slower if this loop is unrolled.
        for key in 0..count {
            Level::L1.lines(ahead.base.wrapping_add(*ahead.offsets.add(key)), WIDTH * bytes);
            let from = base.add(*offsets.add(key));
            add_products(
                &mut sums,
                #[inline(always)]
                |row| V::splat(*job.weights.add((first_row + row) * SCORE_STRIDE + key)),
                #[inline(always)]
                |column| T::load(from.add(column * bytes)),
            )
        }
        add_to_outputs::<V, T, ROWS, WIDTH>(job, sums, at, 0);
    }
    WIDTH
}

/// Multiplies a vector for each row by `N` of the cache's. The shorter side stays in registers, and
/// the other passes through one.
#[inline(always)]
fn add_products<V: Vector, const ROWS: usize, const N: usize>(
    sums: &mut [[V; N]; ROWS],
    of_row: impl Fn(usize) -> V,
    of_cache: impl Fn(usize) -> V,
) {
    let (mut held, shorter) = ([V::zero(); 3], ROWS.min(N));
    for i in 0..shorter {
        held[i] = if ROWS < N { of_row(i) } else { of_cache(i) };
    }
    for j in 0..ROWS.max(N) {
        let passing = if ROWS < N { of_cache(j) } else { of_row(j) };
        for i in 0..shorter {
            let sum = if ROWS < N { &mut sums[i][j] } else { &mut sums[j][i] };
            *sum = passing.mul_add(held[i], *sum).before_later_loads();
        }
    }
}
