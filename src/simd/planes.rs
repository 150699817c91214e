//! The vector work around AMX's products of f32. A processor with [`Tiles`] has AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable};

use super::amx::{SIDE, Tiles};
use super::avx512::Avx512;
use super::{Vector, keep_the_loop, transpose};

/// A row of a tile.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line([f32; SIDE]);

pub type Square = [Line; SIDE];

/// How an f32 becomes a sum of bf16.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Split {
    /// Two planes, and three products for a pair of numbers, with an error of about 4e-6 of their
    /// product. That serves sums whose terms do not cancel.
    Rounded,
    /// Three planes, and six products.
    Exact,
}

impl Split {
    pub fn planes(self) -> usize {
        self as usize + 2
    }
}

/// For `vfixupimm`: the classes of NaN and infinity give 0, and the others stay.
const ZERO_UNLESS_FINITE: i32 = 0x1188_1188;
const UNCHANGED: i32 = 0x1111_1111;

#[inline(always)]
fn load(line: &Line) -> __m512 {
    // SAFETY: any bits are a vector.
    unsafe { std::mem::transmute(*line) }
}

#[inline(always)]
fn line(vector: __m512) -> Line {
    // SAFETY: any bits are floats.
    unsafe { std::mem::transmute(vector) }
}

/// Words of the high halves of two vectors' lanes. From intrinsics, the compiler makes this two or
/// three micro-operations.
#[inline]
#[target_feature(enable = "avx512bw")]
fn high_halves(low: __m512, high: __m512) -> __m512i {
    let high_to_low = _mm512_broadcast_i32x4(_mm_setr_epi32(0x302, 0x706, 0xb0a, 0xf0e));
    let mut words = _mm512_castps_si512(high);
    // SAFETY: touches these registers alone.
    unsafe {
        asm!(
            "vpshufb {}{{{}}}, {}, {}",
            inout(zmm_reg) words, in(kreg) u64::MAX / 5, in(zmm_reg) low, in(zmm_reg) high_to_low,
            options(pure, nomem, nostack, preserves_flags),
        )
    };
    words
}

impl Tiles {
    /// As [`Vector::run`], for a kernel that calls the methods below.
    #[inline(always)]
    pub fn run<R>(&self, kernel: impl FnOnce() -> R) -> R {
        Avx512::run(kernel)
    }

    /// Splits two squares, whose lines are `stride` apart, into `N` planes. A word pairs their
    /// elements, so neither side of a product needs a shuffle across lanes. Returns the count after
    /// which the planes are zeros.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "a row indexes every plane")]
    pub fn split<const N: usize>(
        &self,
        [low, high]: [&[Line]; 2],
        stride: usize,
        to: &mut [Square; N],
    ) -> usize {
        assert!(stride.saturating_mul(SIDE - 1) < low.len().min(high.len()));
        // SAFETY: the lines were just checked, and `self` proves the instructions.
        unsafe {
            let mut last = _mm512_setzero_si512();
            for row in 0..SIDE {
                let low = self.planes_of::<N>(load(low.get_unchecked(row * stride)));
                let high = self.planes_of::<N>(load(high.get_unchecked(row * stride)));
                for plane in 0..N {
                    let words = high_halves(low[plane], high[plane]);
                    to[plane][row] = line(_mm512_castsi512_ps(words));
                    if plane == N - 1 {
                        last = _mm512_or_si512(last, words);
                    }
                }
                keep_the_loop();
            }
            N - usize::from(_mm512_test_epi32_mask(last, last) == 0)
        }
    }

    /// The planes are the high halves of these. An infinity or a NaN is left to the last, which meets
    /// only the other side's first. In another plane, an infinity would meet zeros and give NaN.
    #[inline(always)]
    fn planes_of<const N: usize>(&self, x: __m512) -> [__m512; 3] {
        // SAFETY: `self` proves the instructions.
        unsafe {
            let top_8 = _mm512_castsi512_ps(_mm512_set1_epi32(-1 << 16));
            if N == 3 {
                let finite = _mm512_fixupimm_ps::<0>(x, x, _mm512_set1_epi32(ZERO_UNLESS_FINITE));
                let two = _mm512_and_ps(finite, _mm512_castsi512_ps(_mm512_set1_epi32(-1 << 8)));
                [finite, _mm512_sub_ps(two, _mm512_and_ps(finite, top_8)), _mm512_sub_ps(x, two)]
            } else {
                let clamped = _mm512_range_ps::<2>(x, _mm512_set1_ps(half::bf16::MAX.to_f32()));
                let half_up =
                    _mm512_add_epi32(_mm512_castps_si512(clamped), _mm512_set1_epi32(0x8000));
                let one = _mm512_and_ps(_mm512_castsi512_ps(half_up), top_8);
                // The factor adds about half a step, and unlike an integer sum keeps a NaN.
                [one, _mm512_mul_ps(_mm512_sub_ps(x, one), _mm512_set1_ps(1.0027)), x]
            }
        }
    }

    /// Copies so many lines and lanes of a square, with zeros for the rest.
    #[inline(always)]
    pub fn stage(
        &self,
        (from, stride): (&[Line], usize),
        [lines, lanes]: [usize; 2],
        finite: bool,
        to: &mut Square,
    ) {
        let classes = if finite { ZERO_UNLESS_FINITE } else { UNCHANGED };
        let lanes = ((1u32 << lanes) - 1) as u16;
        for (row, to) in to.iter_mut().enumerate() {
            // SAFETY: `self` proves the instructions.
            *to = line(unsafe {
                let x = if row < lines { load(&from[row * stride]) } else { _mm512_setzero_ps() };
                _mm512_maskz_fixupimm_ps::<0>(lanes, x, x, _mm512_set1_epi32(classes))
            });
            keep_the_loop();
        }
    }

    #[inline(always)]
    pub fn transpose(&self, square: &mut Square) {
        let from: [Avx512; SIDE] = bytemuck::cast(*square);
        transpose(|i| from[i], |i, vector| square[i] = bytemuck::cast(vector));
    }

    /// Adds `sums` to the start of `totals`.
    #[inline(always)]
    pub fn add(&self, sums: &[Line], totals: &mut [Line]) {
        for (total, sum) in totals[..sums.len()].iter_mut().zip(sums) {
            // SAFETY: `self` proves the instruction.
            *total = line(unsafe { _mm512_add_ps(load(total), load(sum)) });
        }
    }
}
