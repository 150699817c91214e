//! The matrix product on AMX. A tile register is 16 rows of 16 words, so 16 vectors of a micropanel
//! are one tile as they lie.

use super::matmul::Product;
use crate::simd::amx::{ROW_BYTES, SIDE, Tiles};
use crate::simd::prefetch::Prefetcher;

/// A product's rows are a multiple of this, and its depth a multiple of [`SIDE`].
pub const ROW_MULTIPLE: usize = 2 * SIDE;

/// Tiles 0 to 3 hold a 2 x 2 block of sums, 4 and 5 two tiles of `a`, and 6 and 7 two of `b`:
/// one load for each multiply.
///
/// # Safety
/// The product is in bounds, is of whole tiles, and has vectors of [`ROW_BYTES`].
pub unsafe fn multiply<const INT8: bool>(tiles: &Tiles, product: &Product) {
    let &Product { shape, prefetches, a, a_row, b, b_stride, c, c_stride, .. } = product;

    let steps = shape.micropanels.div_ceil(2) * (shape.rows / ROW_MULTIPLE) * (shape.depth / SIDE);
    let mut prefetcher = Prefetcher::new(prefetches, steps);
    for micropanel in (0..shape.micropanels).step_by(2) {
        let both = micropanel + 1 < shape.micropanels;
        for row in (0..shape.rows).step_by(ROW_MULTIPLE) {
            // SAFETY: the caller's promise.
            unsafe {
                let sums = |down: usize, across: usize| {
                    c.add(((micropanel + across) * c_stride + row + down * SIDE) * ROW_BYTES)
                };
                begin::<0>(tiles, sums(0, 0), shape.accumulate);
                begin::<1>(tiles, sums(1, 0), shape.accumulate);
                if both {
                    begin::<2>(tiles, sums(0, 1), shape.accumulate);
                    begin::<3>(tiles, sums(1, 1), shape.accumulate);
                }
                for step in (0..shape.depth).step_by(SIDE) {
                    let words = |down: usize| a.add((row + down * SIDE) * a_row + step).cast();
                    let lanes = |across: usize| {
                        b.add(((micropanel + across) * b_stride + step) * ROW_BYTES)
                    };
                    tiles.load::<4>(words(0), 4 * a_row);
                    tiles.load::<6>(lanes(0), ROW_BYTES);
                    tiles.dot::<INT8, 0, 4, 6>();
                    tiles.load::<5>(words(1), 4 * a_row);
                    tiles.dot::<INT8, 1, 5, 6>();
                    if both {
                        tiles.load::<7>(lanes(1), ROW_BYTES);
                        tiles.dot::<INT8, 2, 4, 7>();
                        tiles.dot::<INT8, 3, 5, 7>();
                    }
                    prefetcher.step();
                }
                tiles.store::<0>(sums(0, 0));
                tiles.store::<1>(sums(1, 0));
                if both {
                    tiles.store::<2>(sums(0, 1));
                    tiles.store::<3>(sums(1, 1));
                }
            }
        }
    }
}

/// Starts a tile of sums from those in memory, or from zero.
#[inline(always)]
pub(super) unsafe fn begin<const TILE: u8>(tiles: &Tiles, sums: *const u8, accumulate: bool) {
    // SAFETY: the promise of `multiply`.
    if accumulate { unsafe { tiles.load::<TILE>(sums, ROW_BYTES) } } else { tiles.zero::<TILE>() }
}
