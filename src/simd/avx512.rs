//! AVX-512 F, BW, DQ and VL.

#![allow(clippy::undocumented_unsafe_blocks, reason = "all are intrinsics: see the parent module")]

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable};

use super::avx2::{e4m3_as_f16, sums_of_quads};
use super::dot::{Absent, extension};
use super::{Vector, operators};
use crate::isa::Path;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Avx512(__m512);

unsafe impl Zeroable for Avx512 {}
unsafe impl Pod for Avx512 {}

operators!(Avx512: _mm512_add_ps, _mm512_sub_ps, _mm512_mul_ps, _mm512_div_ps);

impl Avx512 {
    #[inline(always)]
    fn bits(self) -> __m512i {
        unsafe { _mm512_castps_si512(self.0) }
    }

    #[inline(always)]
    fn from_bits(bits: __m512i) -> Self {
        Self(unsafe { _mm512_castsi512_ps(bits) })
    }
}

/// Keeps the compiler from merging the shuffles on either side, which it then does in many more.
#[inline]
#[target_feature(enable = "avx512f")]
fn opaque(mut vector: __m512i) -> __m512i {
    unsafe {
        std::arch::asm!("/* {} */", inout(zmm_reg) vector, options(pure, nomem, nostack, preserves_flags))
    };
    vector
}

#[inline(always)]
unsafe fn load_halves(low: *const u8, high: *const u8) -> __m512i {
    unsafe {
        let low = _mm512_castsi256_si512(_mm256_loadu_si256(low.cast()));
        opaque(_mm512_inserti64x4::<1>(low, _mm256_loadu_si256(high.cast())))
    }
}

/// The columns of four rows of 16 bytes, which start at these words of two vectors.
#[inline(always)]
unsafe fn byte_columns(low: __m512i, high: __m512i, [a, b, c, d]: [i32; 4]) -> Avx512 {
    Avx512::from_bits(unsafe {
        let quads = _mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3);
        let words = _mm512_add_epi32(_mm512_setr4_epi32(a, b, c, d), quads);
        let order = _mm512_broadcast_i32x4(bytemuck::cast(super::TRANSPOSE_BYTES));
        _mm512_shuffle_epi8(opaque(_mm512_permutex2var_epi32(low, words, high)), order)
    })
}

impl Vector for Avx512 {
    const REGISTERS: usize = 32;

    type Int8Dot = Vnni;
    type Maddubs = Absent;
    type Bf16Dot = DotBf16;

    #[inline(always)]
    fn run<R>(kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn avx512<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        unsafe { avx512(kernel) }
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { _mm512_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(unsafe { _mm512_max_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self(unsafe {
            _mm512_mask_blend_ps(_mm512_cmplt_ps_mask(self.0, limit.0), otherwise.0, then.0)
        })
    }

    #[inline(always)]
    fn any_below(self, limit: Self) -> bool {
        unsafe { _mm512_cmplt_ps_mask(self.0, limit.0) != 0 }
    }

    #[inline(always)]
    fn lanes_below(self, limit: Self) -> u32 {
        unsafe { _mm512_cmplt_ps_mask(self.0, limit.0).into() }
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        unsafe { _mm512_reduce_max_ps(self.0) }
    }

    #[inline(always)]
    fn sums(vectors: [Self; 4]) -> [f32; 4] {
        let Self(quads) = Self::quad_sums(vectors);
        unsafe {
            sums_of_quads(_mm256_add_ps(
                _mm512_castps512_ps256(quads),
                _mm512_extractf32x8_ps::<1>(quads),
            ))
        }
    }

    #[inline(always)]
    fn quad_sums([a, b, c, d]: [Self; 4]) -> Self {
        unsafe {
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a.0, b.0), _mm512_unpackhi_ps(a.0, b.0));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c.0, d.0), _mm512_unpackhi_ps(c.0, d.0));
            Self(_mm512_shuffle_ps::<0x44>(ab, cd)) + Self(_mm512_shuffle_ps::<0xee>(ab, cd))
        }
    }

    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            (
                Self(_mm512_permutex2var_ps(self.0, low, other.0)),
                Self(_mm512_permutex2var_ps(self.0, high, other.0)),
            )
        }
    }

    #[inline(always)]
    fn exp2_by(self, on_unit: impl FnOnce(Self) -> Self) -> Self {
        // `reduce` takes -inf to 0 and `scalef` underflows to 0, so nothing needs clamping.
        const FLOOR: i32 = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
        unsafe {
            Self(_mm512_scalef_ps(on_unit(Self(_mm512_reduce_ps::<FLOOR>(self.0))).0, self.0))
        }
    }

    #[inline(always)]
    fn ints_to_floats(self) -> Self {
        Self(unsafe { _mm512_cvtepi32_ps(self.bits()) })
    }

    #[inline(always)]
    fn dot_i16(self, a: Self, b: Self) -> Self {
        Self::from_bits(unsafe {
            _mm512_add_epi32(self.bits(), _mm512_madd_epi16(a.bits(), b.bits()))
        })
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self {
        // The compiler folds the load into this form of the conversion alone.
        Self(unsafe {
            _mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(_mm256_loadu_si256(from.cast()))
        })
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> Self {
        Self::from_bits(unsafe {
            _mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())))
        })
    }

    #[inline(always)]
    fn unpack_bf16(self) -> [Self; 2] {
        unsafe {
            let high = _mm512_and_si512(self.bits(), _mm512_set1_epi32(-1 << 16));
            [Self::from_bits(_mm512_slli_epi32::<16>(self.bits())), Self::from_bits(high)]
        }
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Self {
        Self(unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) })
    }

    #[inline(always)]
    unsafe fn load_nibbles(from: *const u8, shift: u32, scale: Self) -> Self {
        // A permutation looks at the low four bits of each index alone.
        let values = (Self::lane_numbers() - Self::splat(8.0)) * scale;
        unsafe {
            let bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128(from.cast()));
            Self(_mm512_permutexvar_ps(
                _mm512_srlv_epi32(bytes, _mm512_set1_epi32(shift as i32)),
                values.0,
            ))
        }
    }

    #[inline(always)]
    unsafe fn load_quads([a, b, c, d]: [*const u8; 4]) -> Self {
        Self::from_bits(unsafe {
            let quads = _mm512_castsi256_si512(_mm256_loadu2_m128i(b.cast(), a.cast()));
            let quads = _mm512_inserti32x4::<2>(opaque(quads), _mm_loadu_si128(c.cast()));
            opaque(_mm512_inserti32x4::<3>(opaque(quads), _mm_loadu_si128(d.cast())))
        })
    }

    #[inline(always)]
    unsafe fn load_two_quads([a, b, c, d]: [*const u8; 4]) -> [Self; 2] {
        unsafe {
            let (ab, cd) = (load_halves(a, b), load_halves(c, d));
            [
                Self::from_bits(opaque(_mm512_shuffle_i32x4::<0x88>(ab, cd))),
                Self::from_bits(opaque(_mm512_shuffle_i32x4::<0xdd>(ab, cd))),
            ]
        }
    }

    #[inline(always)]
    unsafe fn load_byte_columns([a, b, c, d]: [*const u8; 4]) -> Self {
        unsafe {
            let ab = _mm512_castsi256_si512(_mm256_loadu2_m128i(b.cast(), a.cast()));
            let cd = _mm512_castsi256_si512(_mm256_loadu2_m128i(d.cast(), c.cast()));
            byte_columns(ab, cd, [0, 4, 16, 20])
        }
    }

    #[inline(always)]
    unsafe fn load_two_byte_columns([a, b, c, d]: [*const u8; 4]) -> [Self; 2] {
        unsafe {
            let (ab, cd) = (load_halves(a, b), load_halves(c, d));
            [byte_columns(ab, cd, [0, 8, 16, 24]), byte_columns(ab, cd, [4, 12, 20, 28])]
        }
    }

    #[inline(always)]
    fn transpose_quads([a, b, c, d]: [Self; 4]) -> [Self; 4] {
        unsafe {
            let [a, b, c, d] = [a.bits(), b.bits(), c.bits(), d.bits()];
            let (ab_low, ab_high) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            [
                Self::from_bits(opaque(_mm512_unpacklo_epi64(ab_low, cd_low))),
                Self::from_bits(opaque(_mm512_unpackhi_epi64(ab_low, cd_low))),
                Self::from_bits(opaque(_mm512_unpacklo_epi64(ab_high, cd_high))),
                Self::from_bits(opaque(_mm512_unpackhi_epi64(ab_high, cd_high))),
            ]
        }
    }

    #[inline(always)]
    unsafe fn load_e4m3(from: *const u8) -> Self {
        Self(unsafe { _mm512_cvtph_ps(e4m3_as_f16(_mm_loadu_si128(from.cast()))) })
            * Self::splat(256.0)
    }

    #[inline(always)]
    unsafe fn load_i8_pairs(from: *const u8) -> Self {
        Self::from_bits(unsafe { _mm512_cvtepi8_epi16(_mm256_loadu_si256(from.cast())) })
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u8) {
        unsafe {
            // Adding just under half a step, and the last bit kept, rounds to nearest even.
            let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(self.bits()), _mm512_set1_epi32(1));
            let nudge = _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff));
            let number = _mm512_cmpord_ps_mask(self.0, self.0);
            let rounded =
                _mm512_mask_add_epi32(_mm512_set1_epi32(0x7fc0_0000), number, self.bits(), nudge);
            _mm256_storeu_si256(to.cast(), _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(rounded)));
        }
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u8) {
        unsafe {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0))
        }
    }
}

extension!(
    /// AVX-512 VNNI's `vpdpbusd`.
    Vnni for Avx512, Path::Avx512Vnni | Path::Avx512Bf16 | Path::Amx,
    "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni", {
        const UNSIGNED_B: bool = true;
        const INTEGER: bool = true;

        #[inline(always)]
        fn accumulate(self, sum: Avx512, a: Avx512, b: Avx512) -> Avx512 {
            Avx512::from_bits(unsafe { _mm512_dpbusd_epi32(sum.bits(), b.bits(), a.bits()) })
        }
    }
);

extension!(
    /// AVX-512 BF16's `vdpbf16ps`.
    DotBf16 for Avx512, Path::Avx512Bf16 | Path::Amx,
    "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16", {
        const INTEGER: bool = false;

        #[inline(always)]
        fn accumulate(self, sum: Avx512, a: Avx512, b: Avx512) -> Avx512 {
            unsafe {
                let [a, b] = std::mem::transmute::<[Avx512; 2], [__m512bh; 2]>([a, b]);
                Avx512(_mm512_dpbf16_ps(sum.0, b, a))
            }
        }
    }
);
