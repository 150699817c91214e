//! AArch64 NEON.

#![allow(clippy::undocumented_unsafe_blocks, reason = "all are intrinsics: see the parent module")]

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::{Pod, Zeroable};

use super::dot::{Absent, extension};
use super::{Vector, operators};
use crate::isa::Path;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Neon(float32x4_t);

unsafe impl Zeroable for Neon {}
unsafe impl Pod for Neon {}

operators!(Neon: vaddq_f32, vsubq_f32, vmulq_f32, vdivq_f32);

impl Neon {
    /// Assembly, since the f16 intrinsics ask for the fp16 extension, which converting does not.
    #[inline(always)]
    fn from_f16(halves: uint16x4_t) -> Self {
        let floats;
        unsafe {
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack))
        };
        Self(floats)
    }

    /// Four bytes, in the first lane.
    #[inline(always)]
    unsafe fn load_bytes(from: *const u8) -> uint8x16_t {
        unsafe {
            vreinterpretq_u8_f32(vsetq_lane_f32::<0>(
                from.cast::<f32>().read_unaligned(),
                vdupq_n_f32(0.0),
            ))
        }
    }
}

impl Vector for Neon {
    const REGISTERS: usize = 32;

    type Int8Dot = Sdot;
    type Maddubs = Absent;
    type Bf16Dot = Absent;

    /// Out of line, so that each kernel has the registers to itself.
    #[inline(never)]
    fn run<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(unsafe { vdupq_n_f32(value) })
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { vfmaq_f32(addend.0, self.0, factor.0) })
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(unsafe { vmaxq_f32(self.0, other.0) })
    }

    #[inline(always)]
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self(unsafe { vbslq_f32(vcltq_f32(self.0, limit.0), then.0, otherwise.0) })
    }

    #[inline(always)]
    fn any_below(self, limit: Self) -> bool {
        unsafe { vmaxvq_u32(vcltq_f32(self.0, limit.0)) != 0 }
    }

    #[inline(always)]
    fn lanes_below(self, limit: Self) -> u32 {
        unsafe {
            vaddvq_u32(vandq_u32(vcltq_f32(self.0, limit.0), vld1q_u32([1, 2, 4, 8].as_ptr())))
        }
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        unsafe { vmaxvq_f32(self.0) }
    }

    #[inline(always)]
    fn sums(vectors: [Self; 4]) -> [f32; 4] {
        bytemuck::cast(Self::quad_sums(vectors))
    }

    #[inline(always)]
    fn quad_sums([a, b, c, d]: [Self; 4]) -> Self {
        Self(unsafe { vpaddq_f32(vpaddq_f32(a.0, b.0), vpaddq_f32(c.0, d.0)) })
    }

    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        unsafe { (Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0))) }
    }

    #[inline(always)]
    fn exp2_by(self, on_unit: impl FnOnce(Self) -> Self) -> Self {
        unsafe {
            // Arm's max keeps a NaN. An exponent of -127 encodes 0.
            let x = self.max(Self::splat(-127.0));
            let biased = vaddq_s32(vcvtmq_s32_f32(x.0), vdupq_n_s32(127));
            on_unit(x - Self(vrndmq_f32(x.0)))
                * Self(vreinterpretq_f32_s32(vshlq_n_s32::<23>(biased)))
        }
    }

    #[inline(always)]
    fn ints_to_floats(self) -> Self {
        Self(unsafe { vcvtq_f32_s32(vreinterpretq_s32_f32(self.0)) })
    }

    #[inline(always)]
    fn dot_i16(self, a: Self, b: Self) -> Self {
        unsafe {
            let (a, b) = (vreinterpretq_s16_f32(a.0), vreinterpretq_s16_f32(b.0));
            // Widened int8 has products that fit 16 bits, so one multiply serves all eight.
            Self(vreinterpretq_f32_s32(vpadalq_s16(vreinterpretq_s32_f32(self.0), vmulq_s16(a, b))))
        }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u8) -> Self {
        Self::from_f16(unsafe { vreinterpret_u16_u8(vld1_u8(from)) })
    }

    #[inline(always)]
    unsafe fn load_bf16(from: *const u8) -> Self {
        Self(unsafe {
            vreinterpretq_f32_u32(vshll_n_u16::<16>(vreinterpret_u16_u8(vld1_u8(from))))
        })
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Self {
        // Each byte goes to the top of its lane, and is converted as a fixed-point number.
        const TO_TOPS: [u32; 4] = [0x00ff_ffff, 0x01ff_ffff, 0x02ff_ffff, 0x03ff_ffff];
        unsafe {
            let spread = vqtbl1q_u8(Self::load_bytes(from), vld1q_u8(TO_TOPS.as_ptr().cast()));
            Self(vcvtq_n_f32_s32::<24>(vreinterpretq_s32_u8(spread)))
        }
    }

    #[inline(always)]
    unsafe fn load_two_byte_columns([a, b, c, d]: [*const u8; 4]) -> [Self; 2] {
        unsafe {
            let row = |from| vcombine_u8(vld1_u8(from), vdup_n_u8(0));
            let ab = vreinterpretq_u16_u8(vzip1q_u8(row(a), row(b)));
            let cd = vreinterpretq_u16_u8(vzip1q_u8(row(c), row(d)));
            let (low, high) = (vzip1q_u16(ab, cd), vzip2q_u16(ab, cd));
            [Self(vreinterpretq_f32_u16(low)), Self(vreinterpretq_f32_u16(high))]
        }
    }

    #[inline(always)]
    unsafe fn load_e4m3(from: *const u8) -> Self {
        unsafe {
            // As `e4m3_as_f16` does on x86.
            let widened = vshll_n_s8::<7>(vreinterpret_s8_u8(vget_low_u8(Self::load_bytes(from))));
            let shifted = vreinterpret_u16_s16(vget_low_s16(widened));
            let incremented = vadd_u16(shifted, vdup_n_u16(0x80));
            Self::from_f16(veor_u16(shifted, vand_u16(incremented, vdup_n_u16(0x4000))))
                * Self::splat(256.0)
        }
    }

    #[inline(always)]
    unsafe fn load_i8_pairs(from: *const u8) -> Self {
        Self(unsafe { vreinterpretq_f32_s16(vmovl_s8(vld1_s8(from.cast()))) })
    }

    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut u8) {
        unsafe {
            // Adding just under half a step, and the last bit kept, rounds to nearest even.
            let bits = vreinterpretq_u32_f32(self.0);
            let nudge =
                vaddq_u32(vandq_u32(vshrq_n_u32::<16>(bits), vdupq_n_u32(1)), vdupq_n_u32(0x7fff));
            let rounded = vornq_u32(vaddq_u32(bits, nudge), vceqq_f32(self.0, self.0));
            vst1_u8(to, vreinterpret_u8_u16(vshrn_n_u32::<16>(rounded)));
        }
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u8) {
        unsafe {
            let halves: uint8x8_t;
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) self.0, options(pure, nomem, nostack));
            vst1_u8(to, halves);
        }
    }
}

extension!(
    /// The dotprod extension's `sdot`.
    Sdot for Neon, Path::NeonDotprod | Path::NeonI8mm | Path::NeonBf16, "dotprod", {
        const INTEGER: bool = true;

        #[inline(always)]
        fn accumulate(self, sum: Neon, a: Neon, b: Neon) -> Neon {
            unsafe { sdot(sum, a, b) }
        }
    }
);

/// Assembly, since the intrinsic is not stable.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sum: Neon, a: Neon, b: Neon) -> Neon {
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum.0, in(vreg) a.0, in(vreg) b.0, options(pure, nomem, nostack));
    }
    sum
}
