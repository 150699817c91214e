//! Intel's matrix unit. The intrinsics are not stable, hence the assembly.

use std::arch::asm;
use std::marker::PhantomData;

use crate::isa::{Isa, Path};

/// A tile has this many rows, each of as many 32-bit words.
pub const SIDE: usize = 16;
pub const ROW_BYTES: usize = 4 * SIDE;

/// Proof that the processor has AMX, and that the system lets this process use it.
#[derive(Clone, Copy)]
pub struct Amx(());

/// The calling thread's eight tile registers, configured at full size. A thread holds one at a
/// time.
pub struct Tiles(PhantomData<*const ()>);

impl Amx {
    pub fn detect(isa: Isa) -> Option<Self> {
        (isa.path() == Path::Amx).then_some(Self(()))
    }

    pub fn configure(self) -> Tiles {
        #[repr(C, align(64))]
        struct Config {
            palette: [u8; 16],
            row_bytes: [u16; 16],
            rows: [u8; 16],
        }
        static FULL_TILES: Config = Config {
            palette: [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
            row_bytes: [64, 64, 64, 64, 64, 64, 64, 64, 0, 0, 0, 0, 0, 0, 0, 0],
            rows: [16, 16, 16, 16, 16, 16, 16, 16, 0, 0, 0, 0, 0, 0, 0, 0],
        };
        // SAFETY: reads the configuration, and `self` proves the instruction.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &FULL_TILES, options(nostack, readonly)) };
        Tiles(PhantomData)
    }
}

/// A tile instruction and eight `nop`s. While the core's other hardware thread uses AMX, tile
/// instructions that follow each other directly take half as long again. Alone, the gap is free.
macro_rules! spaced {
    ($instruction:literal, $($operands:tt)*) => {
        asm!($instruction, ".fill 8, 1, 0x90", $($operands)*)
    };
}

impl Tiles {
    #[inline(always)]
    pub fn zero<const TILE: u8>(&self) {
        // SAFETY: touches a configured tile register alone.
        unsafe { spaced!("tilezero tmm{}", const TILE, options(nostack, nomem)) };
    }

    /// # Safety
    /// A tile's rows, `stride` bytes apart, are readable.
    #[inline(always)]
    pub unsafe fn load<const TILE: u8>(&self, from: *const u8, stride: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            spaced!("tileloadd tmm{}, [{} + {}]", const TILE, in(reg) from, in(reg) stride, options(nostack, readonly))
        };
    }

    /// [`Self::load`] for rows that follow one another, and that need not stay in L1.
    ///
    /// # Safety
    /// The rows are readable.
    #[inline(always)]
    pub unsafe fn stream<const TILE: u8>(&self, from: *const u8) {
        // SAFETY: the caller's promise.
        unsafe {
            spaced!("tileloaddt1 tmm{}, [{} + {}]", const TILE, in(reg) from, in(reg) ROW_BYTES, options(nostack, readonly))
        };
    }

    /// # Safety
    /// A tile's rows, one after another, are writable.
    #[inline(always)]
    pub unsafe fn store<const TILE: u8>(&self, to: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            spaced!("tilestored [{} + {}], tmm{}", in(reg) to, in(reg) ROW_BYTES, const TILE, options(nostack))
        };
    }

    /// `SUMS += A · B`: of signed by unsigned bytes if `INT8`, and otherwise of bf16.
    #[inline(always)]
    pub fn dot<const INT8: bool, const SUMS: u8, const A: u8, const B: u8>(&self) {
        // SAFETY: touches configured tile registers alone.
        unsafe {
            if INT8 {
                spaced!("tdpbsud tmm{}, tmm{}, tmm{}", const SUMS, const A, const B, options(nostack, nomem));
            } else {
                spaced!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const A, const B, options(nostack, nomem));
            }
        }
    }
}

impl Drop for Tiles {
    /// Live tiles make every context switch save 8 KiB, and keep the core from sleeping deeply.
    fn drop(&mut self) {
        // SAFETY: only an `Amx` makes `self`.
        unsafe { asm!("tilerelease", options(nostack, nomem)) };
    }
}
