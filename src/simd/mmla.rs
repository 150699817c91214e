//! Arm's matrix instructions, on NEON's registers. The intrinsics are not stable, hence the assembly.

use std::arch::aarch64::*;
use std::arch::asm;

use crate::isa::{Isa, Path};

/// Four words. As an operand it is two rows of two words, and as a result a 2 x 2 matrix of sums.
pub type Register = uint32x4_t;

/// A value of this type proves that the processor has the instruction.
pub trait Mmla: Copy {
    /// Runs `kernel` with the instruction enabled. It must be `#[inline(always)]`.
    fn run(self, kernel: impl FnOnce());

    /// Adds to `sums` the dot products `[a0·b0, a0·b1, a1·b0, a1·b1]` of the operands' rows.
    fn accumulate(self, sums: Register, a: Register, b: Register) -> Register;

    /// Adds two registers of sums.
    fn add(self, left: Register, right: Register) -> Register;
}

macro_rules! instruction {
    ($(#[$doc:meta])* $name:ident, $paths:pat, $feature:literal, $assembly:literal, $add:expr) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name(());

        impl $name {
            pub fn detect(isa: Isa) -> Option<Self> {
                matches!(isa.path(), $paths).then_some(Self(()))
            }
        }

        impl Mmla for $name {
            #[inline(always)]
            fn run(self, kernel: impl FnOnce()) {
                #[target_feature(enable = $feature)]
                #[inline(never)]
                fn enabled(kernel: impl FnOnce()) {
                    kernel()
                }
                // SAFETY: `self` is the proof.
                unsafe { enabled(kernel) }
            }

            #[inline(always)]
            fn accumulate(self, sums: Register, a: Register, b: Register) -> Register {
                #[target_feature(enable = $feature)]
                #[inline]
                fn enabled(mut sums: Register, a: Register, b: Register) -> Register {
                    // SAFETY: touches these registers alone.
                    unsafe {
                        asm!($assembly, inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
                    };
                    sums
                }
                // SAFETY: `self` is the proof.
                unsafe { enabled(sums, a, b) }
            }

            #[inline(always)]
            fn add(self, left: Register, right: Register) -> Register {
                // SAFETY: every AArch64 processor has NEON.
                unsafe { $add(left, right) }
            }
        }
    };
}

instruction!(
    /// The i8mm extension's `smmla`: rows of eight int8, and sums of i32.
    Smmla, Path::NeonI8mm | Path::NeonBf16, "i8mm", "smmla {:v}.4s, {:v}.16b, {:v}.16b", vaddq_u32
);

instruction!(
    /// The bf16 extension's `bfmmla`: rows of four bf16, and sums of f32. It rounds to odd and
    /// flushes subnormals, whatever FPCR says.
    Bfmmla, Path::NeonBf16, "bf16", "bfmmla {:v}.4s, {:v}.8h, {:v}.8h", add_floats
);

#[inline]
#[target_feature(enable = "neon")]
fn add_floats(left: Register, right: Register) -> Register {
    vreinterpretq_u32_f32(vaddq_f32(vreinterpretq_f32_u32(left), vreinterpretq_f32_u32(right)))
}

#[inline(always)]
pub fn zero() -> Register {
    // SAFETY: every AArch64 processor has NEON.
    unsafe { vdupq_n_u32(0) }
}

/// `[a0 b0 a1 b1]` and `[a2 b2 a3 b3]`.
#[inline(always)]
pub fn zip_words(a: Register, b: Register) -> [Register; 2] {
    // SAFETY: every AArch64 processor has NEON.
    unsafe { [vzip1q_u32(a, b), vzip2q_u32(a, b)] }
}

/// `[a0 a1 b0 b1]` and `[a2 a3 b2 b3]`.
#[inline(always)]
pub fn zip_halves(a: Register, b: Register) -> [Register; 2] {
    // SAFETY: every AArch64 processor has NEON.
    unsafe {
        let (a, b) = (vreinterpretq_u64_u32(a), vreinterpretq_u64_u32(b));
        [vreinterpretq_u32_u64(vzip1q_u64(a, b)), vreinterpretq_u32_u64(vzip2q_u64(a, b))]
    }
}
