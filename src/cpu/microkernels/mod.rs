//! The inner products of both kernels, on 32-bit words that hold one f32, two bf16 or i16, or four
//! int8.
//!
//! Prefill multiplies packed blocks (`matmul`). Decode reads the cache in place (`gemv`, and its
//! variants `short_rows`, `few_registers`, `many_rows`, `long_rows`, `bf16_rows` and `block_rows`).
//! Each is written once, for any [`Instruction`].

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
pub mod amx_split;
pub mod bf16_rows;
pub mod block_rows;
pub mod block_rows_int16;
pub mod block_rows_int8;
mod block_rows_product;
mod block_rows_tile;
pub mod cache_rows;
pub mod few_registers;
pub mod gemv;
pub mod long_rows;
pub mod many_rows;
pub mod matmul;
#[cfg(target_arch = "aarch64")]
mod mmla;
mod register_tile;
pub mod short_rows;
pub mod word_pairs;

use crate::isa::Isa;
use crate::simd::Vector;
#[cfg(target_arch = "x86_64")]
use crate::simd::amx::Amx;
use crate::simd::dot::{Dot, Extension};
#[cfg(target_arch = "aarch64")]
use crate::simd::mmla::{Bfmmla, Smmla};

/// The microkernels, as the catalogue names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Microkernel {
    Fma,
    Int16,
    Int8,
    Maddubs,
    Bf16,
    AmxF32,
    AmxBf16,
    AmxInt8,
    Bfmmla,
    Smmla,
    ShortRows,
    ManyRows,
    FewRegisters,
}

/// What multiplies a microkernel's words, with the proof that the processor has it.
#[derive(Clone, Copy)]
pub enum Instruction<V: Vector> {
    Fma,
    Int16,
    Int8(V::Int8Dot),
    Bf16(V::Bf16Dot),
    #[cfg(target_arch = "x86_64")]
    AmxF32(Amx),
    #[cfg(target_arch = "x86_64")]
    AmxBf16(Amx),
    #[cfg(target_arch = "x86_64")]
    AmxInt8(Amx),
    #[cfg(target_arch = "aarch64")]
    Bfmmla(Bfmmla),
    #[cfg(target_arch = "aarch64")]
    Smmla(Smmla),
}

impl<V: Vector> Instruction<V> {
    pub fn new(microkernel: Microkernel, isa: Isa) -> Self {
        let detected = match microkernel {
            Microkernel::Fma
            | Microkernel::ShortRows
            | Microkernel::ManyRows
            | Microkernel::FewRegisters => Some(Self::Fma),
            Microkernel::Maddubs => None,
            Microkernel::Int16 => Some(Self::Int16),
            Microkernel::Int8 => V::Int8Dot::detect(isa).map(Self::Int8),
            Microkernel::Bf16 => V::Bf16Dot::detect(isa).map(Self::Bf16),
            #[cfg(target_arch = "x86_64")]
            Microkernel::AmxF32 => Amx::detect(isa).map(Self::AmxF32),
            #[cfg(target_arch = "x86_64")]
            Microkernel::AmxBf16 => Amx::detect(isa).map(Self::AmxBf16),
            #[cfg(target_arch = "x86_64")]
            Microkernel::AmxInt8 => Amx::detect(isa).map(Self::AmxInt8),
            #[cfg(not(target_arch = "x86_64"))]
            Microkernel::AmxF32 | Microkernel::AmxBf16 | Microkernel::AmxInt8 => None,
            #[cfg(target_arch = "aarch64")]
            Microkernel::Bfmmla => Bfmmla::detect(isa).map(Self::Bfmmla),
            #[cfg(target_arch = "aarch64")]
            Microkernel::Smmla => Smmla::detect(isa).map(Self::Smmla),
            #[cfg(not(target_arch = "aarch64"))]
            Microkernel::Bfmmla | Microkernel::Smmla => None,
        };
        detected.expect("the catalogue lists a kernel only for paths that have its instruction")
    }

    pub fn format(self) -> Format {
        match self {
            Self::Fma => Format::F32,
            Self::Int16 => Format::I16,
            Self::Int8(_) => {
                Format::I8 { query_offset: if V::Int8Dot::UNSIGNED_B { 128 } else { 0 } }
            }
            Self::Bf16(_) => Format::Bf16,
            #[cfg(target_arch = "x86_64")]
            Self::AmxF32(_) => Format::F32,
            #[cfg(target_arch = "x86_64")]
            Self::AmxBf16(_) => Format::Bf16,
            #[cfg(target_arch = "x86_64")]
            Self::AmxInt8(_) => Format::I8 { query_offset: 128 },
            #[cfg(target_arch = "aarch64")]
            Self::Bfmmla(_) => Format::Bf16,
            #[cfg(target_arch = "aarch64")]
            Self::Smmla(_) => Format::I8 { query_offset: 0 },
        }
    }
}

/// What a word holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    F32,
    Bf16,
    /// int8 widened to 16 bits, for processors with no 8-bit dot product. Sums are i32.
    I16,
    /// Sums are i32. x86 wants one side unsigned, so there queries are offset by 128.
    I8 {
        query_offset: u8,
    },
}

impl Format {
    /// No instruction on AVX2's or the portable vectors multiplies bf16, so they get no code for it.
    #[inline(always)]
    pub fn is_bf16<V: Vector>(self) -> bool {
        self == Self::Bf16 && const { V::SPECIALIZES && V::LANES != 8 }
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::I16 | Self::I8 { .. })
    }

    /// What is added to each byte of a query: 0, or 128, which flips its top bit.
    pub fn query_offset(self) -> u8 {
        if let Self::I8 { query_offset } = self { query_offset } else { 0 }
    }

    /// The words that hold this many elements.
    pub fn words(self, elements: usize) -> usize {
        match self {
            Self::F32 => elements,
            Self::Bf16 | Self::I16 => elements.div_ceil(2),
            Self::I8 { .. } => elements.div_ceil(4),
        }
    }
}
