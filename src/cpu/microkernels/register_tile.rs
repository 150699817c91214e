//! The matrix product in vector registers: broadcast words times micropanels.

use std::ops::Range;

use super::matmul::Product;
use crate::simd::Vector;
use crate::simd::dot::Dot;
use crate::simd::prefetch::Prefetcher;

/// Any multiple of this is a whole number of tiles.
pub const ROW_MULTIPLE: usize = 8;

/// # Safety
/// The product is in bounds, and its rows are a multiple of [`ROW_MULTIPLE`].
#[inline(always)]
pub unsafe fn multiply<V: Vector, S: Dot<V>>(dot: S, product: &Product) {
    // SAFETY: the caller's promise.
    dot.run(
        #[inline(always)]
        move || unsafe { with_unit_stride(dot, *product) },
    )
}

#[inline(always)]
unsafe fn with_unit_stride<V: Vector, S: Dot<V>>(dot: S, product: Product) {
    // A stride that is known to be 1 goes into the loads' displacements, and takes no instructions.
    // SAFETY: the promise of `multiply`, and `Matmul::multiply` has checked that one of the two is
    // 1.
    unsafe {
        if S::TAKES_COLUMNS && product.a_step != 1 {
            choose_tiles::<V, S>(dot, Product { a_row: 1, ..product })
        } else {
            choose_tiles::<V, S>(dot, Product { a_step: 1, ..product })
        }
    }
}

#[inline(always)]
unsafe fn choose_tiles<V: Vector, S: Dot<V>>(dot: S, product: Product) {
    let rows = product.shape.rows;
    // SAFETY: the promise of `multiply`.
    unsafe {
        // A narrow tile is taller, to keep 8 sums in flight: two pipes of latency 4.
        match (product.shape.micropanels, V::REGISTERS) {
            (1, _) => tiles::<V, S, 1, 8>(dot, product, 0..rows),
            (2, 32) => tiles::<V, S, 2, 8>(dot, product, 0..rows),
            (3, 32) => tiles::<V, S, 3, 4>(dot, product, 0..rows),
            (_, 32) => tiles::<V, S, 4, 4>(dot, product, 0..rows),
            _ => {
                // 12 sums, 2 micropanels and a broadcast are 15 registers. 3 x 4 would take all 16,
                // and then the compiler spills.
                let tall = if S::NEEDS_A_REGISTER { 0 } else { rows / 12 * 12 };
                tiles::<V, S, 2, 6>(dot, product, 0..tall);
                let prefetches = if tall == 0 { product.prefetches } else { &[] };
                tiles::<V, S, 2, 4>(dot, Product { prefetches, ..product }, tall..rows);
            }
        }
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices are the maths")]
unsafe fn tiles<V: Vector, S: Dot<V>, const WIDTH: usize, const ROWS: usize>(
    dot: S,
    product: Product,
    rows: Range<usize>,
) {
    let Product { shape, prefetches, a, a_row, a_step, b, b_stride, c, c_stride } = product;
    let mut prefetcher = Prefetcher::new(prefetches, (rows.len() / ROWS).max(1));
    let (b, c) = (b.cast::<V>(), c.cast::<V>());
    for tile in 0..rows.len() / ROWS {
        prefetcher.step();
        let first = rows.start + tile * ROWS;
        // Each block's sums start from 0 and join the total once, which keeps long sums accurate.
        let mut sums = [[V::zero(); WIDTH]; ROWS];
        // SAFETY: the promise of `multiply`.
        unsafe {
            repeat(
                shape.depth,
                if V::SPECIALIZES { 4 } else { 2 },
                #[inline(always)]
                |step| {
                    let mut lanes = [V::zero(); WIDTH];
                    for micropanel in 0..WIDTH {
                        lanes[micropanel] = *b.add(micropanel * b_stride + step);
                    }
                    for row in 0..ROWS {
                        let word = V::splat(*a.add((first + row) * a_row + step * a_step));
                        for micropanel in 0..WIDTH {
                            sums[row][micropanel] =
                                dot.accumulate(sums[row][micropanel], word, lanes[micropanel]);
                        }
                    }
                },
            );
            for micropanel in 0..WIDTH {
                for row in 0..ROWS {
                    let (total, sum) =
                        (c.add(micropanel * c_stride + first + row), sums[row][micropanel]);
                    *total = if shape.accumulate { *total + sum } else { sum };
                }
            }
        }
    }
}

/// Calls `body` with each number below `count`, `unroll` to a turn of the loop.
#[inline(always)]
fn repeat(count: usize, unroll: usize, mut body: impl FnMut(usize)) {
    for turn in 0..count / unroll {
        for nth in 0..unroll {
            body(turn * unroll + nth);
        }
    }
    for last in count / unroll * unroll..count {
        body(last);
    }
}
