//! The register tile of the wide kernel: broadcast words times strips of vectors.

use std::ops::Range;

use super::{Product, Step};
use crate::simd::Vector;
use crate::simd::prefetch::Trickle;

/// Any multiple of this is a whole number of tiles.
pub const ROW_MULTIPLE: usize = 8;

/// # Safety
/// The product is in bounds, and the caller enables what `S` needs.
#[inline(always)]
pub unsafe fn multiply<V: Vector, S: Step<V>>(product: Product) {
    // A stride that is known to be 1 goes into the loads' displacements, and takes no instructions.
    // SAFETY: the caller's promise, and `Engine::multiply` has checked that one of the two is 1.
    unsafe {
        if S::TAKES_COLUMNS && product.a_step != 1 {
            choose_tiles::<V, S>(Product { a_row: 1, ..product })
        } else {
            choose_tiles::<V, S>(Product { a_step: 1, ..product })
        }
    }
}

#[inline(always)]
unsafe fn choose_tiles<V: Vector, S: Step<V>>(product: Product) {
    let rows = product.shape.rows;
    // SAFETY: the promise of `multiply`.
    unsafe {
        // A narrow tile is taller, to keep 8 sums in flight: two pipes of latency 4.
        match (product.shape.strips, V::REGISTERS) {
            (1, _) => tiles::<V, S, 1, 8>(product, 0..rows),
            (2, 32) => tiles::<V, S, 2, 8>(product, 0..rows),
            (3, 32) => tiles::<V, S, 3, 4>(product, 0..rows),
            (_, 32) => tiles::<V, S, 4, 4>(product, 0..rows),
            _ => {
                // 12 sums, 2 strips and a broadcast are 15 registers. 3 x 4 would take all 16,
                // and then the compiler spills.
                let tall = if S::NEEDS_A_REGISTER { 0 } else { rows / 12 * 12 };
                tiles::<V, S, 2, 6>(product, 0..tall);
                let wishes = if tall == 0 { product.wishes } else { &[] };
                tiles::<V, S, 2, 4>(Product { wishes, ..product }, tall..rows);
            }
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices are the maths")]
unsafe fn tiles<V: Vector, S: Step<V>, const STRIPS: usize, const ROWS: usize>(
    product: Product,
    rows: Range<usize>,
) {
    let Product { shape, wishes, a, a_row, a_step, b, b_strip, c, c_strip } = product;
    let mut prefetches = Trickle::new(wishes, (rows.len() / ROWS).max(1));
    let (b, c) = (b.cast::<V>(), c.cast::<V>());
    for tile in 0..rows.len() / ROWS {
        prefetches.step();
        let first = rows.start + tile * ROWS;
        // Each block's sums start from 0 and join the total once, which keeps long sums accurate.
        let mut sums = [[V::zero(); STRIPS]; ROWS];
        // SAFETY: the promise of `multiply`.
        unsafe {
            repeat::<4>(
                shape.depth,
                #[inline(always)]
                |step| {
                    let mut lanes = [V::zero(); STRIPS];
                    for strip in 0..STRIPS {
                        lanes[strip] = *b.add(strip * b_strip + step);
                    }
                    for row in 0..ROWS {
                        let word = V::splat(*a.add((first + row) * a_row + step * a_step));
                        for strip in 0..STRIPS {
                            sums[row][strip] = S::step(sums[row][strip], word, lanes[strip]);
                        }
                    }
                },
            );
            for strip in 0..STRIPS {
                for row in 0..ROWS {
                    let (total, sum) = (c.add(strip * c_strip + first + row), sums[row][strip]);
                    *total = if shape.accumulate { *total + sum } else { sum };
                }
            }
        }
    }
}

/// Calls `body` with each number below `count`, `UNROLL` to a turn of the loop.
#[inline(always)]
fn repeat<const UNROLL: usize>(count: usize, mut body: impl FnMut(usize)) {
    for turn in 0..count / UNROLL {
        for nth in 0..UNROLL {
            body(turn * UNROLL + nth);
        }
    }
    for last in count / UNROLL * UNROLL..count {
        body(last);
    }
}
