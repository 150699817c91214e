//! The matrix product on Arm's `smmla` and `bfmmla`, which multiply two rows of two words by two
//! more. The kernel's layouts have one row in a register, or one word of each of four rows, so the
//! micropanels are interleaved once for the whole product, and `a`'s rows as they are loaded.

use std::mem::MaybeUninit;

use super::matmul::{Product, Shape};
use crate::simd::Vector;
use crate::simd::mmla::{Mmla, Register, zero, zip_halves, zip_words};
use crate::simd::prefetch::Prefetcher;

/// A product's depth is a multiple of this: one register of a row of `a`.
const DEPTH_MULTIPLE: usize = 4;
/// The steps that are interleaved at once: a block of weights, or a bf16 head of 128.
const MAX_DEPTH: usize = 64;

/// Two steps of a micropanel: the operand of its first two lanes, and that of its last two.
type Operands = [Register; 2];

/// # Safety
/// The product is in bounds, has a unit stride along its depth, and is of a multiple of 8 rows.
#[inline(always)]
pub unsafe fn multiply<V: Vector>(mmla: impl Mmla, product: &Product) {
    assert!(align_of::<V>() >= align_of::<Register>() && size_of::<V>() == size_of::<Register>());
    assert!(product.shape.depth.is_multiple_of(DEPTH_MULTIPLE));
    // SAFETY: the caller's promise, and those checks.
    unsafe { multiply_in_parts(mmla, product) }
}

unsafe fn multiply_in_parts(mmla: impl Mmla, product: &Product) {
    for first in (0..product.shape.depth).step_by(MAX_DEPTH) {
        // SAFETY: the promise of `multiply`.
        unsafe {
            let part = Product {
                shape: Shape {
                    depth: (product.shape.depth - first).min(MAX_DEPTH),
                    accumulate: product.shape.accumulate || first > 0,
                    ..product.shape
                },
                prefetches: if first == 0 { product.prefetches } else { &[] },
                a: product.a.add(first),
                b: product.b.add(first * size_of::<Register>()),
                ..*product
            };
            mmla.run(
                // A narrow tile is taller, to keep 16 sums in flight: four pipes of latency 4.
                #[inline(always)]
                move || match part.shape.micropanels {
                    1 => tiles::<1, 4>(mmla, part),
                    2 => tiles::<2, 4>(mmla, part),
                    3 => tiles::<3, 2>(mmla, part),
                    _ => tiles::<4, 2>(mmla, part),
                },
            );
        }
    }
}

/// A tile is `WIDTH` micropanels by `PAIRS` pairs of `a`'s rows.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices are the maths")]
unsafe fn tiles<const WIDTH: usize, const PAIRS: usize>(mmla: impl Mmla, product: Product) {
    let Product { shape, prefetches, a, a_row, c, c_stride, .. } = product;
    let mut buffer = [MaybeUninit::uninit(); MAX_DEPTH / 2];
    // SAFETY: the promise of `multiply`.
    let (b, _) = unsafe { interleave::<WIDTH>(&product, &mut buffer) }.as_chunks::<2>();
    let mut prefetcher = Prefetcher::new(prefetches, shape.rows / (2 * PAIRS));
    for first in (0..shape.rows).step_by(2 * PAIRS) {
        prefetcher.step();
        // As in `register_tile`, sums start from 0. That also bounds the roundings to odd in each.
        let mut sums = [[[zero(); 2]; WIDTH]; PAIRS];
        for (nth, b) in b.iter().enumerate() {
            let mut pairs = [[zero(); 2]; PAIRS];
            for pair in 0..PAIRS {
                // SAFETY: the promise of `multiply`.
                pairs[pair] = unsafe {
                    let upper = a.add((first + 2 * pair) * a_row + nth * DEPTH_MULTIPLE);
                    zip_halves(load(upper), load(upper.add(a_row)))
                };
            }
            for half in 0..2 {
                for micropanel in 0..WIDTH {
                    for lanes in 0..2 {
                        for pair in 0..PAIRS {
                            let sum = &mut sums[pair][micropanel][lanes];
                            *sum = mmla.accumulate(
                                *sum,
                                pairs[pair][half],
                                b[half][micropanel][lanes],
                            );
                        }
                    }
                }
            }
        }
        for micropanel in 0..WIDTH {
            for pair in 0..PAIRS {
                let [low, high] = sums[pair][micropanel];
                for (row, sum) in zip_halves(low, high).into_iter().enumerate() {
                    let at = micropanel * c_stride + first + 2 * pair + row;
                    // SAFETY: the promise of `multiply`.
                    unsafe {
                        let total = c.cast::<Register>().add(at);
                        *total = if shape.accumulate { mmla.add(*total, sum) } else { sum };
                    }
                }
            }
        }
    }
}

/// The product's micropanels as the instruction takes them, in the order that a tile reads them.
#[inline(always)]
unsafe fn interleave<'a, const WIDTH: usize>(
    product: &Product,
    buffer: &'a mut [MaybeUninit<[Operands; WIDTH]>],
) -> &'a [[Operands; WIDTH]] {
    let buffer = &mut buffer[..product.shape.depth / 2];
    // SAFETY: the promise of `multiply`, and the loop writes all that is returned.
    unsafe {
        for (nth, to) in buffer.iter_mut().enumerate() {
            let mut operands = [[zero(); 2]; WIDTH];
            for (micropanel, operands) in operands.iter_mut().enumerate() {
                let even =
                    product.b.cast::<Register>().add(micropanel * product.b_stride + 2 * nth);
                *operands = zip_words(*even, *even.add(1));
            }
            to.write(operands);
        }
        buffer.assume_init_ref()
    }
}

#[inline(always)]
unsafe fn load(words: *const f32) -> Register {
    // SAFETY: the promise of `multiply`.
    unsafe { words.cast::<Register>().read_unaligned() }
}
