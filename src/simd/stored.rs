//! How elements in memory become the lanes of a vector.

use half::{bf16, f16};

use super::Vector;
use crate::dtype::E4m3;

pub trait Stored {
    /// The bytes that fill one lane.
    const BYTES: usize;
    /// The registers that AVX2 keeps for the widening's constants.
    const CONSTANTS: usize;
    /// An element is the high half of its f32.
    const IS_HIGH_HALF: bool = false;

    /// # Safety
    /// `V::LANES * BYTES` bytes are readable.
    unsafe fn load<V: Vector>(from: *const u8) -> V;
}

/// Two int8 a lane, widened to i16.
pub struct I8Pairs;

macro_rules! stored {
    ($($type:ty: $bytes:literal, $constants:literal, $load:path $(, $flag:ident)?;)+) => {$(
        impl Stored for $type {
            const BYTES: usize = $bytes;
            const CONSTANTS: usize = $constants;
            $(const $flag: bool = true;)?

            #[inline(always)]
            unsafe fn load<V: Vector>(from: *const u8) -> V {
                // SAFETY: the caller's promise.
                unsafe { $load(from) }
            }
        }
    )+};
}

#[inline(always)]
unsafe fn load_words<V: Vector>(from: *const u8) -> V {
    // SAFETY: the promise of `Stored::load`.
    unsafe { from.cast::<V>().read_unaligned() }
}

stored! {
    f32: 4, 0, load_words;
    f16: 2, 0, V::load_f16;
    bf16: 2, 1, V::load_bf16, IS_HIGH_HALF;
    i8: 1, 0, V::load_i8;
    E4m3: 1, 3, V::load_e4m3;
    I8Pairs: 2, 0, V::load_i8_pairs;
}

/// Evaluates `$body` with `$stored` as the type that a float or 8-bit `$dtype` names.
macro_rules! with_stored {
    ($dtype:expr, $stored:ident => $body:expr) => {
        $crate::simd::stored::with_stored!($dtype, $stored, $body;
            F32 f32, F16 half::f16, Bf16 half::bf16, I8 i8, E4m3 $crate::dtype::E4m3)
    };
    ($dtype:expr, $stored:ident, $body:expr; $($variant:ident $type:ty),+) => {
        match $dtype {
            $($crate::dtype::DType::$variant => {
                type $stored = $type;
                $body
            })+
            other => unreachable!("validation admitted {other} values"),
        }
    };
}

pub(crate) use with_stored;
