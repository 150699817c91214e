//! Decode's matrix-vector products. Vectors run along the head dimension, and each one
//! that is loaded from the cache, and widened, serves up to four query rows.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use super::cache_rows::{CacheRows, Lookahead, farthest_level};
use super::word_pairs;
use crate::simd::dot::{Dot, Fma};
use crate::simd::prefetch::Level;
use crate::simd::stored::Stored;
use crate::simd::{Vector, vectorized};

/// Rows of scores are this many floats apart.
pub const SCORE_STRIDE: usize = 128;

/// `scores[row][key] = queries[row] · keys[key]`, for each head in turn.
#[derive(Clone, Copy)]
pub struct Dots {
    pub keys: CacheRows,
    /// `rows` rows of `keys.vectors` vectors.
    pub queries: *const u8,
    pub rows: usize,
    pub scores: *mut f32,
}

impl Dots {
    #[inline(always)]
    pub(super) fn of_step<V>(self, head: usize, first_key: usize, keys: CacheRows) -> Self {
        Self {
            keys,
            queries: self.queries.wrapping_add(head * self.rows * keys.vectors * size_of::<V>()),
            scores: self.scores.wrapping_add(head * self.rows * SCORE_STRIDE + first_key),
            ..self
        }
    }
}

/// `outputs[row] += Σ weights[row][key] · (values[key] - zero_points[key])`, for each head in turn.
#[derive(Clone, Copy)]
pub struct WeightedSums<V> {
    pub values: CacheRows,
    /// Read only by the `SHIFTED` kernel: a row of scores' worth for each head.
    pub zero_points: *const f32,
    /// Laid out as scores are, with `weight_rows` rows for each head.
    pub weights: *const f32,
    pub weight_rows: usize,
    pub rows: usize,
    /// `rows` rows of `values.vectors` vectors.
    pub outputs: *mut V,
}

impl<V> WeightedSums<V> {
    #[inline(always)]
    pub(super) fn of_step(self, head: usize, first_key: usize, values: CacheRows) -> Self {
        Self {
            values,
            zero_points: self.zero_points.wrapping_add(head * SCORE_STRIDE + first_key),
            weights: self.weights.wrapping_add(head * self.weight_rows * SCORE_STRIDE + first_key),
            outputs: self.outputs.wrapping_add(head * self.rows * values.vectors),
            ..self
        }
    }
}

/// Runs `$tile` over `$rows` rows, up to four at a time, with `$first` and the constant `$height`.
macro_rules! for_row_tiles {
    ($rows:expr, |$first:ident, $height:ident| $tile:expr) => {
        for $first in (0..$rows).step_by(4) {
            for_row_tiles!(@match $rows - $first, $height, $tile, 1 => 1, 2 => 2, 3 => 3, _ => 4)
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

/// The two products on one type of cache, for float queries.
#[derive(Clone, Copy)]
pub struct Tiles<V> {
    pub dots: unsafe fn(&Dots),
    pub weighted_sums: unsafe fn(&WeightedSums<V>),
    /// Each tile spans a whole row of the cache, so it reads in address order however long a step
    /// is.
    pub span_rows: bool,
    /// The farthest level that the tiles can prefetch to.
    pub prefetch: Level,
}

impl<V: Vector> Tiles<V> {
    /// The tiles that take any number of rows and any head size.
    pub fn general<T: Stored>() -> Self {
        // SAFETY: each passes its caller's promise on.
        unsafe {
            Self {
                dots: |job| dots::<V, T, _>(Fma, job),
                weighted_sums: |job| vectorized!(V, { weighted_sums::<V, T, false>(*job) }),
                span_rows: false,
                prefetch: farthest_level::<V, T>(),
            }
        }
    }
}

/// # Safety
/// All that the job describes is in bounds.
#[inline(always)]
pub unsafe fn dots<V: Vector, T: Stored, S: Dot<V>>(dot: S, job: &Dots) {
    // SAFETY: the caller's promise.
    dot.run(
        #[inline(always)]
        move || unsafe { dot_steps::<V, T, S>(dot, *job) },
    )
}

#[inline(always)]
unsafe fn dot_steps<V: Vector, T: Stored, S: Dot<V>>(dot: S, job: Dots) {
    // SAFETY: the promise of `dots`.
    unsafe {
        job.keys.steps::<false>(
            job.keys.row_bytes::<V, T>(),
            #[inline(always)]
            |head, first_key, keys, next| {
                let (job, mut row) = (job.of_step::<V>(head, first_key, keys), 0);
                while row < job.rows {
                    row += match (job.rows - row, V::REGISTERS) {
                        (left, _) if left == 1 || left < 4 && !V::SPECIALIZES => {
                            dot_tiles::<V, T, S, 1, 4>(dot, job, next, row)
                        }
                        (2, _) => dot_tiles::<V, T, S, 2, 4>(dot, job, next, row),
                        (3, 32) => dot_tiles::<V, T, S, 3, 4>(dot, job, next, row),
                        (3, _) => dot_tiles::<V, T, S, 3, 2>(dot, job, next, row),
                        (_, 32) if row > 0 => {
                            dot_tiles::<V, T, S, 4, 4>(dot, job, Lookahead::Nothing, row)
                        }
                        (_, 32) => dot_tiles::<V, T, S, 4, 4>(dot, job, next, row),
                        _ if row > 0 && V::SPECIALIZES => {
                            dot_tiles::<V, T, S, 4, 2>(dot, job, Lookahead::Nothing, row)
                        }
                        _ => dot_tiles::<V, T, S, 4, 2>(dot, job, next, row),
                    };
                }
            },
        )
    }
}

/// The scores of `ROWS` rows from `first_row` on. Returns `ROWS`.
#[inline(always)]
unsafe fn dot_tiles<V: Vector, T: Stored, S: Dot<V>, const ROWS: usize, const KEYS: usize>(
    dot: S,
    job: Dots,
    next: Lookahead,
    first_row: usize,
) -> usize {
    let CacheRows { base, offsets, count, vectors, overlap, prefetch, .. } = job.keys;
    let (vector_bytes, whole) = (V::LANES * T::BYTES, job.keys.whole_vectors());
    // SAFETY: the promise of `dots`.
    unsafe {
        let queries =
            std::array::from_fn(|row| job.queries.cast::<V>().add((first_row + row) * vectors));
        for tile in 0..count.div_ceil(KEYS) {
            let first_key = tile * KEYS;
            let keys: [_; KEYS] =
                std::array::from_fn(|key| base.add(*offsets.add(first_key + key)));
            let mut sums = [[V::zero(); KEYS]; ROWS];
            // Columns go two at a time, with a prefetch for each line or less of a key.
            let pair_bytes = 2 * vector_bytes;
            let (later, advance): ([_; KEYS], _) = match next {
                Lookahead::Contiguous(start) => (
                    std::array::from_fn(|key| {
                        start.wrapping_add(first_key * vectors * vector_bytes + key * pair_bytes)
                    }),
                    KEYS * pair_bytes,
                ),
                Lookahead::Nothing => (keys, 0),
                Lookahead::Rows(base, offsets) => (
                    std::array::from_fn(|key| base.wrapping_add(*offsets.add(first_key + key))),
                    pair_bytes,
                ),
            };
            let of_pair = |pair: usize| later.map(|later| later.wrapping_add(pair * advance));
            for pair in 0..whole / 2 {
                next.fetch::<V, T, KEYS>(prefetch, of_pair(pair), pair_bytes);
                for nth in 0..2 {
                    let loaded = load_column(
                        keys,
                        #[inline(always)]
                        |key| word_pairs::load::<V, T>(key.add(pair * pair_bytes), nth, 2),
                    );
                    add_column(dot, &mut sums, loaded, queries, (2 * pair + nth) * V::LANES);
                }
            }
            if whole % 2 == 1 {
                next.fetch::<V, T, KEYS>(prefetch, of_pair(whole / 2), vector_bytes);
                let first = (whole - 1) * V::LANES;
                let loaded = load_column(
                    keys,
                    #[inline(always)]
                    |key| T::load(key.add(first * T::BYTES)),
                );
                add_column(dot, &mut sums, loaded, queries, first);
            }
            if !S::INTEGER && V::SPECIALIZES && overlap > 0 {
                let starts =
                    of_pair(whole / 2).map(|start| start.wrapping_add(whole % 2 * vector_bytes));
                next.fetch::<V, T, KEYS>(prefetch, starts, vector_bytes);
                let first = whole * V::LANES - overlap;
                let loaded = load_column(
                    keys,
                    #[inline(always)]
                    |key| drop_lanes(T::load(key.add(first * T::BYTES)), overlap),
                );
                add_column(dot, &mut sums, loaded, queries, first);
            }
            if S::INTEGER {
                for sum in sums.as_flattened_mut() {
                    *sum = sum.ints_to_floats();
                }
            }
            store_scores(job.scores.add(first_row * SCORE_STRIDE + first_key), &sums);
        }
    }
    ROWS
}

/// Adds up the lanes of a tile's sums, four sums at once: a row's four keys, or two rows' two.
///
/// # Safety
/// The tile's scores, from `scores` on, are in bounds.
#[inline(always)]
pub(super) unsafe fn store_scores<V: Vector, const ROWS: usize, const KEYS: usize>(
    scores: *mut f32,
    sums: &[[V; KEYS]; ROWS],
) {
    for group in 0..(ROWS * KEYS).div_ceil(4) {
        let mut four = [V::zero(); 4];
        for i in 0..4.min(ROWS * KEYS - 4 * group) {
            four[i] = sums.as_flattened()[4 * group + i];
        }
        let four = V::sums(four);
        for i in 0..4.min(ROWS * KEYS - 4 * group) {
            let (row, key) = ((4 * group + i) / KEYS, i % KEYS);
            // SAFETY: the caller's promise.
            unsafe { *scores.add(row * SCORE_STRIDE + key) = four[i] };
        }
    }
}

/// Zeroes a vector's first lanes.
#[inline(always)]
fn drop_lanes<V: Vector>(vector: V, count: usize) -> V {
    V::lane_numbers().if_below(V::splat(count as f32), V::zero(), vector)
}

/// `map`, but sure to be inlined.
#[inline(always)]
fn load_column<V: Vector, const KEYS: usize>(
    keys: [*const u8; KEYS],
    load: impl Fn(*const u8) -> V,
) -> [V; KEYS] {
    let mut loaded = [V::zero(); KEYS];
    for key in 0..KEYS {
        loaded[key] = load(keys[key]);
    }
    loaded
}

/// Multiplies a vector of each key by the queries' words from `first` on.
#[inline(always)]
unsafe fn add_column<V: Vector, S: Dot<V>, const ROWS: usize, const KEYS: usize>(
    dot: S,
    sums: &mut [[V; KEYS]; ROWS],
    keys: [V; KEYS],
    queries: [*const V; ROWS],
    first: usize,
) {
    for row in 0..ROWS {
        // SAFETY: the promise of `dots`.
        let query = unsafe { queries[row].byte_add(4 * first).read_unaligned() };
        for key in 0..KEYS {
            sums[row][key] = dot.accumulate(sums[row][key], keys[key], query);
        }
    }
}

/// # Safety
/// All that the job describes is in bounds.
#[inline(always)]
pub unsafe fn weighted_sums<V: Vector, T: Stored, const SHIFTED: bool>(job: WeightedSums<V>) {
    // SAFETY: the caller's promise.
    unsafe {
        job.values.steps::<false>(
            job.values.row_bytes::<V, T>(),
            #[inline(always)]
            |head, first_key, values, next| {
                let (job, mut row) = (job.of_step(head, first_key, values), 0);
                while row < job.rows {
                    row += match job.rows - row {
                        1 => weighted_rows::<V, T, SHIFTED, 1>(job, next, row),
                        2 => weighted_rows::<V, T, SHIFTED, 2>(job, next, row),
                        3 => weighted_rows::<V, T, SHIFTED, 3>(job, next, row),
                        _ if row > 0 && V::SPECIALIZES => {
                            weighted_rows::<V, T, SHIFTED, 4>(job, Lookahead::Nothing, row)
                        }
                        _ => weighted_rows::<V, T, SHIFTED, 4>(job, next, row),
                    };
                }
            },
        )
    }
}

/// The outputs of `ROWS` rows from `first_row` on. Returns `ROWS`.
#[inline(always)]
unsafe fn weighted_rows<V: Vector, T: Stored, const SHIFTED: bool, const ROWS: usize>(
    job: WeightedSums<V>,
    next: Lookahead,
    first_row: usize,
) -> usize {
    // Twelve sums, three loads and a broadcast fill AVX2's registers. It pays for 16-bit values:
    // f32 is read faster in whole lines, and the tiles of later rows would spill.
    let fits = 3 * ROWS + 4 + T::CONSTANTS <= V::REGISTERS;
    let in_threes = V::LANES == 8 && T::BYTES == 2 && ROWS >= 3 && fits && first_row == 0;
    let mut column = 0;
    while column < job.values.vectors {
        // SAFETY: the promise of `weighted_sums`.
        column += unsafe {
            match job.values.whole_vectors() - column {
                3 | 5.. if in_threes => {
                    weighted_tile::<V, T, SHIFTED, ROWS, 3>(job, next, first_row, column)
                }
                // Four sums for each row, the four vectors that are loaded, and a weight.
                4.. if 4 * ROWS + 5 <= V::REGISTERS => {
                    weighted_tile::<V, T, SHIFTED, ROWS, 4>(job, next, first_row, column)
                }
                2.. => weighted_tile::<V, T, SHIFTED, ROWS, 2>(job, next, first_row, column),
                _ => weighted_tile::<V, T, SHIFTED, ROWS, 1>(job, next, first_row, column),
            }
        };
    }
    ROWS
}

/// `WIDTH` vectors of the outputs of `ROWS` rows. Returns `WIDTH`.
#[inline(always)]
pub(super) unsafe fn weighted_tile<
    V: Vector,
    T: Stored,
    const SHIFTED: bool,
    const ROWS: usize,
    const WIDTH: usize,
>(
    job: WeightedSums<V>,
    next: Lookahead,
    first_row: usize,
    first_column: usize,
) -> usize {
    let (later, later_offsets) = next.of_columns::<V, T, WIDTH>(job.values, first_column);
    // SAFETY: the promise of `weighted_sums`.
    unsafe {
        weighted_tile_with::<V, T, SHIFTED, ROWS, WIDTH>(
            job,
            first_row,
            first_column,
            #[inline(always)]
            |key| {
                let start = later.wrapping_add(*later_offsets.add(key));
                next.fetch::<V, T, 1>(job.values.prefetch, [start], WIDTH * V::LANES * T::BYTES);
            },
        )
    };
    WIDTH
}

/// [`weighted_tile`], which calls `before` with each key in place of a prefetch.
#[inline(always)]
pub(super) unsafe fn weighted_tile_with<
    V: Vector,
    T: Stored,
    const SHIFTED: bool,
    const ROWS: usize,
    const WIDTH: usize,
>(
    job: WeightedSums<V>,
    first_row: usize,
    first_column: usize,
    mut before: impl FnMut(usize),
) {
    let CacheRows { base, offsets, count, vectors, .. } = job.values;
    let overlap = if WIDTH == 1 && first_column + 1 == vectors { job.values.overlap } else { 0 };
    let mut sums = [[V::zero(); WIDTH]; ROWS];
    // SAFETY: the promise of `weighted_sums`.
    unsafe {
        let base = base.add((first_column * V::LANES - overlap) * T::BYTES);
        for key in 0..count {
            before(key);
            let mut loaded = [V::zero(); WIDTH];
            for i in 0..WIDTH {
                loaded[i] = word_pairs::load::<V, T>(base.add(*offsets.add(key)), i, WIDTH);
                if SHIFTED {
                    // Subtracted here, because a correction after the sum would cancel.
                    loaded[i] = loaded[i] - V::splat(*job.zero_points.add(key));
                }
            }
            for row in 0..ROWS {
                let weight = V::splat(*job.weights.add((first_row + row) * SCORE_STRIDE + key));
                for i in 0..WIDTH {
                    sums[row][i] = weight.mul_add(loaded[i], sums[row][i]);
                }
            }
        }
        add_to_outputs::<V, T, ROWS, WIDTH>(job, sums, [first_row, first_column], overlap);
    }
}

/// Adds a tile's sums, in the order that [`word_pairs::load`] gives, to its outputs.
///
/// # Safety
/// The tile's outputs are in bounds.
#[inline(always)]
pub(super) unsafe fn add_to_outputs<V: Vector, T: Stored, const ROWS: usize, const WIDTH: usize>(
    job: WeightedSums<V>,
    mut sums: [[V; WIDTH]; ROWS],
    [first_row, first_column]: [usize; 2],
    overlap: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        for row in 0..ROWS {
            word_pairs::restore::<V, T>(&mut sums[row]);
            for i in 0..WIDTH {
                let total =
                    job.outputs.add((first_row + row) * job.values.vectors + first_column + i);
                let total = total.byte_sub(4 * overlap);
                let sum = if WIDTH == 1 { drop_lanes(sums[row][i], overlap) } else { sums[row][i] };
                total.write_unaligned(total.read_unaligned() + sum);
            }
        }
    }
}
