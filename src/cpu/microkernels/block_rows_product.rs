//! The integer product of a block format's tile and rows of 32 int8, which Q·K and P·V share.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use super::block_rows_tile::{Column, KEYS, WORDS};
use crate::simd::dot::Dot;
use crate::simd::{Vector, keep_the_loop};

/// Quantised rows. For each method, there must be such a row.
pub trait Int8Rows {
    /// Four codes.
    unsafe fn word(&self, row: usize, nth: usize) -> f32;
    /// The bits that the row's sums start from, and what one unit of a sum stands for.
    unsafe fn start_and_scale(&self, row: usize) -> (f32, f32);
}

/// Whether half of the registers hold two columns, while one row after another passes them. A
/// single column would wait for each sum in turn, so with fewer registers, pairs of rows read four
/// columns from memory.
pub const fn holds_columns<V: Vector>() -> bool {
    V::REGISTERS >= 4 * WORDS
}

/// The columns of a [`Product`].
pub const fn width<V: Vector>() -> usize {
    if holds_columns::<V>() { 2 } else { 4 }
}

/// The first column of each product that it takes to cover this many of a tile's lanes.
#[inline(always)]
pub fn first_columns<V: Vector>(lanes: usize) -> impl Iterator<Item = usize> {
    let turns = (KEYS / V::LANES / width::<V>()).min(lanes.div_ceil(V::LANES * width::<V>()));
    (0..turns.max(1)).map(|nth| nth * width::<V>())
}

/// `sums[row][lane] += rows[row] · columns[lane]`, times the scales of both.
pub struct Product<'a, V, R> {
    pub rows: &'a R,
    /// The rows, not the columns, take the instruction's unsigned side.
    pub unsigned_rows: bool,
    pub columns: *const Column<V>,
    pub column_scales: Option<[V; 4]>,
    pub sums: *mut V,
    /// The vectors from one row's sums to the next's.
    pub stride: usize,
}

impl<V: Vector, R: Int8Rows> Product<'_, V, R> {
    /// # Safety
    /// There are this many rows, and [`width`] columns and sums for each.
    #[inline(always)]
    pub unsafe fn add<S: Dot<V>>(mut self, dot: S, rows: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            let held: [Column<V>; 2];
            if holds_columns::<V>() {
                held = self.columns.cast::<[Column<V>; 2]>().read();
                self.columns = held.as_ptr();
            }
            let pairs = if holds_columns::<V>() { 0 } else { rows / 2 };
            for pair in 0..pairs {
                self.add_rows::<S, 2>(dot, 2 * pair);
            }
            for row in 2 * pairs..rows {
                self.add_rows::<S, 1>(dot, row);
            }
        }
    }

    #[inline(always)]
    unsafe fn add_rows<S: Dot<V>, const ROWS: usize>(&self, dot: S, first: usize) {
        let (mut sums, mut own) = ([[V::zero(); 4]; ROWS], [V::zero(); ROWS]);
        // SAFETY: the promise of `add`.
        unsafe {
            for row in 0..ROWS {
                sums[row] = [V::splat(self.rows.start_and_scale(first + row).0); 4];
            }
            for word in 0..WORDS {
                for row in 0..ROWS {
                    own[row] = V::splat(self.rows.word(first + row, word));
                }
                for i in 0..width::<V>() {
                    let codes = (*self.columns.add(i))[word];
                    for row in 0..ROWS {
                        let (a, b) =
                            if self.unsigned_rows { (codes, own[row]) } else { (own[row], codes) };
                        sums[row][i] = dot.accumulate(sums[row][i], a, b).before_later_loads();
                    }
                }
            }
            for row in 0..ROWS {
                let own = V::splat(self.rows.start_and_scale(first + row).1);
                for i in 0..width::<V>() {
                    let scale =
                        if let Some(scales) = self.column_scales { scales[i] * own } else { own };
                    let total = self.sums.add((first + row) * self.stride + i);
                    *total = dot.widen_sum(sums[row][i]).ints_to_floats().mul_add(scale, *total);
                }
            }
        }
        keep_the_loop();
    }
}
