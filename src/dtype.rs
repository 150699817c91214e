//! Element types.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements. The values are PyTorch's and ExecuTorch's `ScalarType` codes,
/// but for the block formats, which they lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DType {
    /// Quantised values and zero points.
    I8 = 1,
    /// Lengths and indices.
    I32 = 3,
    /// Lengths and indices.
    I64 = 4,
    /// IEEE half precision.
    F16 = 5,
    /// IEEE single precision.
    F32 = 6,
    /// One byte; in a mask, true is visible.
    Bool = 11,
    /// bfloat16.
    Bf16 = 15,
    /// See [`E4m3`].
    E4m3 = 24,
    /// ggml's block format: an f16 scale and 32 4-bit codes in 18 bytes. An element is a byte.
    Q4_0 = 104,
    /// ggml's block format: an f16 scale and 32 int8 in 34 bytes. An element is a byte.
    Q8_0 = 108,
}

/// The values in a block of a block format.
pub const BLOCK_VALUES: usize = 32;

impl DType {
    pub(crate) const FLOATS: [Self; 3] = [Self::F32, Self::F16, Self::Bf16];
    pub(crate) const INDICES: [Self; 2] = [Self::I32, Self::I64];

    pub(crate) fn from_code(code: i32) -> Option<Self> {
        use DType::*;
        [F32, Bf16, F16, I8, I32, I64, Bool, E4m3, Q8_0, Q4_0]
            .into_iter()
            .find(|&dtype| dtype as i32 == code)
    }

    /// Bytes per element.
    #[inline(always)]
    pub(crate) const fn size(self) -> usize {
        // Every address needs this, and a match on such sparse codes becomes an indirect jump.
        const SIZES: [u8; 128] = {
            let mut sizes = [1; 128];
            (sizes[DType::F16 as usize], sizes[DType::Bf16 as usize]) = (2, 2);
            (sizes[DType::I32 as usize], sizes[DType::F32 as usize]) = (4, 4);
            sizes[DType::I64 as usize] = 8;
            sizes
        };
        SIZES[self as usize] as usize
    }

    /// The bytes of a block, if this is a block format.
    #[inline(always)]
    pub(crate) const fn block_bytes(self) -> Option<usize> {
        match self {
            Self::Q4_0 => Some(18),
            Self::Q8_0 => Some(34),
            _ => None,
        }
    }

    #[inline(always)]
    pub(crate) const fn is_block_format(self) -> bool {
        self.block_bytes().is_some()
    }

    /// Whether this is an 8-bit type, which needs scales beside it.
    pub(crate) fn is_quantized(self) -> bool {
        matches!(self, Self::I8 | Self::E4m3)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::I8 => "int8",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::Bool => "bool",
            Self::Bf16 => "bf16",
            Self::E4m3 => "fp8 e4m3",
            Self::Q4_0 => "q4_0",
            Self::Q8_0 => "q8_0",
        })
    }
}

/// The bits of an 8-bit float, PyTorch's `float8_e4m3fn`: at most 448, no infinities, one NaN.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct E4m3(pub u8);

impl E4m3 {
    pub(crate) const MAX: f32 = 448.0;
    const NAN: u8 = 0x7f;

    /// The nearest value, ties to even. Magnitudes above 448 saturate.
    pub fn from_f32(value: f32) -> Self {
        let sign = (value.to_bits() >> 24) as u8 & 0x80;
        if value.is_nan() {
            return Self(sign | Self::NAN);
        }
        let magnitude = value.abs().min(Self::MAX);
        // Each binade, counted from the subnormals' 2^-6, has 8 steps.
        let binade = (magnitude.to_bits() >> 23).saturating_sub(127 - 6);
        let steps = magnitude * f32::from_bits((127 + 9 - binade) << 23);
        Self(sign | (binade as u8 * 8 + steps.round_ties_even() as u8))
    }

    /// The exact value.
    pub fn to_f32(self) -> f32 {
        if self.0 & Self::NAN == Self::NAN {
            return f32::NAN;
        }
        // The same fields in an f16, whose exponent bias is 8 higher.
        let bits = u16::from(self.0);
        f16::from_bits((bits & 0x80) << 8 | (bits & 0x7f) << 7).to_f32() * 256.0
    }
}

/// A Rust type that a tensor can hold.
pub trait Element: Copy + sealed::Sealed {
    /// Its tag.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

elements!(i8 => I8, i32 => I32, i64 => I64, f16 => F16, f32 => F32, bool => Bool, bf16 => Bf16, E4m3 => E4m3);

#[cfg(test)]
mod tests {
    use super::E4m3;

    #[test]
    fn e4m3_rounds_to_nearest_even_and_saturates() {
        assert_eq!(
            [1, 8, 0x38, 0x7e].map(|bits| E4m3(bits).to_f32()),
            [1. / 512., 1. / 64., 1., 448.]
        );
        for bits in 0..0x7e {
            let (low, high) = (E4m3(bits).to_f32(), E4m3(bits + 1).to_f32());
            let middle = (low + high) / 2.0;
            assert_eq!(E4m3::from_f32(-low), E4m3(bits | 0x80));
            assert_eq!(E4m3::from_f32(middle.next_down()), E4m3(bits));
            assert_eq!(E4m3::from_f32(middle), E4m3(bits + bits % 2));
            assert_eq!(E4m3::from_f32(middle.next_up()), E4m3(bits + 1));
        }
        assert_eq!(E4m3::from_f32(f32::INFINITY), E4m3(0x7e));
        assert!(E4m3::from_f32(f32::NAN).to_f32().is_nan());
    }
}
