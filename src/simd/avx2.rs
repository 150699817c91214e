//! AVX2 with FMA and F16C.

#![allow(clippy::undocumented_unsafe_blocks, reason = "all are intrinsics: see the parent module")]

use std::arch::x86_64::*;

use bytemuck::{Pod, Zeroable};

use super::dot::{Absent, extension};
use super::{Vector, operators};
use crate::isa::Path;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Avx2(__m256);

operators!(Avx2: _mm256_add_ps, _mm256_sub_ps, _mm256_mul_ps, _mm256_div_ps);

impl Avx2 {
    #[inline(always)]
    fn bits(self) -> __m256i {
        unsafe { _mm256_castps_si256(self.0) }
    }

    #[inline(always)]
    fn from_bits(bits: __m256i) -> Self {
        Self(unsafe { _mm256_castsi256_ps(bits) })
    }
}

/// Keeps the compiler from merging the shuffles on either side, which it then does in many more.
#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut vector: __m256i) -> __m256i {
    unsafe {
        std::arch::asm!("/* {} */", inout(ymm_reg) vector, options(pure, nomem, nostack, preserves_flags))
    };
    vector
}

impl Vector for Avx2 {
    const REGISTERS: usize = 16;

    type Int8Dot = Vnni;
    type Maddubs = Maddubs;
    type Bf16Dot = Absent;

    #[inline(always)]
    fn run<R>(kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn avx2<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        unsafe { avx2(kernel) }
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(unsafe { _mm256_set1_ps(value) })
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { _mm256_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(unsafe { _mm256_max_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self(unsafe {
            _mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, limit.0))
        })
    }

    #[inline(always)]
    fn any_below(self, limit: Self) -> bool {
        unsafe { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(self.0, limit.0)) != 0 }
    }

    #[inline(always)]
    fn lanes_below(self, limit: Self) -> u32 {
        unsafe { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(self.0, limit.0)) as u32 }
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        unsafe {
            let four =
                _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn sums(vectors: [Self; 4]) -> [f32; 4] {
        unsafe { sums_of_quads(Self::quad_sums(vectors).0) }
    }

    #[inline(always)]
    fn quad_sums([a, b, c, d]: [Self; 4]) -> Self {
        unsafe {
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a.0, b.0), _mm256_unpackhi_ps(a.0, b.0));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c.0, d.0), _mm256_unpackhi_ps(c.0, d.0));
            Self(_mm256_shuffle_ps::<0x44>(ab, cd)) + Self(_mm256_shuffle_ps::<0xee>(ab, cd))
        }
    }

    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        unsafe {
            let (low, high) =
                (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            (
                Self(_mm256_permute2f128_ps::<0x20>(low, high)),
                Self(_mm256_permute2f128_ps::<0x31>(low, high)),
            )
        }
    }

    #[inline(always)]
    fn exp2_by(self, on_unit: impl FnOnce(Self) -> Self) -> Self {
        unsafe {
            // x86's max returns its second operand for a NaN. An exponent of -127 encodes 0.
            let x = Self::splat(-127.0).max(self);
            let floor = Self(_mm256_floor_ps(x.0));
            let biased = _mm256_add_epi32(_mm256_cvtps_epi32(floor.0), _mm256_set1_epi32(127));
            on_unit(x - floor) * Self::from_bits(_mm256_slli_epi32::<23>(biased))
        }
    }

    #[inline(always)]
    fn ints_to_floats(self) -> Self {
        Self(unsafe { _mm256_cvtepi32_ps(self.bits()) })
    }

    #[inline(always)]
    fn dot_i16(self, a: Self, b: Self) -> Self {
        Self::from_bits(unsafe {
            _mm256_add_epi32(self.bits(), _mm256_madd_epi16(a.bits(), b.bits()))
        })
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self {
        Self(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) })
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> Self {
        // The broadcast is part of the load, which leaves one operation where widening takes two.
        let lanes: [u32; 8] = std::array::from_fn(|i| 0x0100_ffff + 0x0202_0000 * i as u32);
        Self::from_bits(unsafe {
            let twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast()));
            _mm256_shuffle_epi8(twice, bytemuck::cast(lanes))
        })
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Self {
        Self(unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))) })
    }

    #[inline(always)]
    unsafe fn load_nibbles(from: *const u8, shift: u32, scale: Self) -> Self {
        // As in `load_bf16`. The compiler would mask the bytes before a widening move, which then
        // crosses lanes.
        let lanes: [u32; 8] = std::array::from_fn(|i| 0xffff_ff00 + i as u32);
        let bytes = Self::from_bits(unsafe {
            let twice = _mm256_set1_epi64x(from.cast::<i64>().read_unaligned());
            _mm256_shuffle_epi8(twice, bytemuck::cast(lanes))
        });
        let codes = bytes.map_bits(|byte| byte >> shift & 15).ints_to_floats();
        codes.mul_add(scale, scale * Self::splat(-8.0))
    }

    #[inline(always)]
    unsafe fn load_two_byte_columns([a, b, c, d]: [*const u8; 4]) -> [Self; 2] {
        unsafe {
            // The low half takes each row's even words, and the high half its odd ones.
            let words = _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7);
            let ab = _mm256_permutevar8x32_epi32(_mm256_loadu2_m128i(b.cast(), a.cast()), words);
            let cd = _mm256_permutevar8x32_epi32(_mm256_loadu2_m128i(d.cast(), c.cast()), words);
            let (ab, cd, order) =
                (opaque(ab), opaque(cd), bytemuck::cast([super::TRANSPOSE_BYTES; 2]));
            [
                Self::from_bits(opaque(_mm256_shuffle_epi8(
                    opaque(_mm256_unpacklo_epi64(ab, cd)),
                    order,
                ))),
                Self::from_bits(opaque(_mm256_shuffle_epi8(
                    opaque(_mm256_unpackhi_epi64(ab, cd)),
                    order,
                ))),
            ]
        }
    }

    #[inline(always)]
    unsafe fn load_quads(from: [*const u8; 4]) -> Self {
        Self::from_bits(unsafe { opaque(_mm256_loadu2_m128i(from[1].cast(), from[0].cast())) })
    }

    #[inline(always)]
    fn transpose_quads([a, b, c, d]: [Self; 4]) -> [Self; 4] {
        unsafe {
            let [a, b, c, d] = [a.bits(), b.bits(), c.bits(), d.bits()];
            let (ab_low, ab_high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
            [
                Self::from_bits(opaque(_mm256_unpacklo_epi64(ab_low, cd_low))),
                Self::from_bits(opaque(_mm256_unpackhi_epi64(ab_low, cd_low))),
                Self::from_bits(opaque(_mm256_unpacklo_epi64(ab_high, cd_high))),
                Self::from_bits(opaque(_mm256_unpackhi_epi64(ab_high, cd_high))),
            ]
        }
    }

    #[inline(always)]
    fn before_later_loads(self) -> Self {
        #[inline]
        #[target_feature(enable = "avx2")]
        fn ordered(mut vector: __m256) -> __m256 {
            unsafe {
                std::arch::asm!("/* {} */", inout(ymm_reg) vector, options(nostack, preserves_flags))
            };
            vector
        }
        Self(unsafe { ordered(self.0) })
    }

    #[inline(always)]
    unsafe fn load_e4m3(from: *const u8) -> Self {
        Self(unsafe { _mm256_cvtph_ps(_mm256_castsi256_si128(e4m3_as_f16(_mm_loadu_si64(from)))) })
            * Self::splat(256.0)
    }

    #[inline(always)]
    unsafe fn load_i8_pairs(from: *const u8) -> Self {
        Self::from_bits(unsafe { _mm256_cvtepi8_epi16(_mm_loadu_si128(from.cast())) })
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u8) {
        unsafe {
            // Adding just under half a step, and the last bit kept, rounds to nearest even.
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(self.bits()), _mm256_set1_epi32(1));
            let rounded =
                _mm256_add_epi32(self.bits(), _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
            let nan = Self(_mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, self.0));
            let halves = _mm256_srli_epi32::<16>(_mm256_or_si256(rounded, nan.bits()));
            _mm_storeu_si128(
                to.cast(),
                _mm_packus_epi32(
                    _mm256_castsi256_si128(halves),
                    _mm256_extracti128_si256::<1>(halves),
                ),
            );
        }
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u8) {
        unsafe { _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0)) }
    }
}

#[inline(always)]
pub(super) unsafe fn sums_of_quads(quads: __m256) -> [f32; 4] {
    bytemuck::cast(unsafe {
        _mm_add_ps(_mm256_castps256_ps128(quads), _mm256_extractf128_ps::<1>(quads))
    })
}

/// Moves each e4m3's fields into an f16, which is then 256 times too small.
#[inline(always)]
pub(super) unsafe fn e4m3_as_f16(bytes: __m128i) -> __m256i {
    unsafe {
        // The shift leaves a copy of the sign in bit 14, the f16's spare exponent bit. Adding one
        // to the magnitude flips that copy just for the NaN, which is where the bit belongs.
        let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(bytes));
        let incremented = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x80));
        _mm256_xor_si256(shifted, _mm256_and_si256(incremented, _mm256_set1_epi16(0x4000)))
    }
}

extension!(
    /// AVX-VNNI's `vpdpbusd`.
    Vnni for Avx2, Path::Avx2Vnni, "avx2,fma,f16c,avxvnni", {
        const UNSIGNED_B: bool = true;
        const INTEGER: bool = true;

        #[inline(always)]
        fn accumulate(self, sum: Avx2, a: Avx2, b: Avx2) -> Avx2 {
            Avx2::from_bits(unsafe { _mm256_dpbusd_avx_epi32(sum.bits(), b.bits(), a.bits()) })
        }
    }
);

extension!(
    /// `vpmaddubsw`, with sums in 16 bits. Whole bytes would saturate it, and every way around that
    /// is as slow as floats.
    Maddubs for Avx2, Path::Avx2 | Path::Avx2Vnni, "avx2,fma,f16c", {
        const NEEDS_A_REGISTER: bool = true;
        const UNSIGNED_B: bool = true;
        const NIBBLES_ONLY: bool = true;
        const INTEGER: bool = true;

        #[inline(always)]
        fn accumulate(self, sum: Avx2, a: Avx2, b: Avx2) -> Avx2 {
            Avx2::from_bits(unsafe {
                _mm256_add_epi16(sum.bits(), _mm256_maddubs_epi16(b.bits(), a.bits()))
            })
        }

        #[inline(always)]
        fn widen_sum(self, sum: Avx2) -> Avx2 {
            Avx2::from_bits(unsafe { _mm256_madd_epi16(sum.bits(), _mm256_set1_epi16(1)) })
        }
    }
);
