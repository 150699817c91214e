//! Dot-product instructions: each multiplies the elements in a lane's 32-bit word, and adds them
//! up.

use super::Vector;
use crate::isa::Isa;

/// A value of this type proves that the processor has the instruction.
pub trait Dot<V: Vector>: Copy {
    /// It is two instructions, with the product in a register between them.
    const NEEDS_A_REGISTER: bool = false;
    /// A word is one element, so a matrix can be read down its columns.
    const TAKES_COLUMNS: bool = false;
    /// It reads the bytes of `b` as unsigned, as x86 does.
    const UNSIGNED_B: bool = false;
    /// The bytes of `b` must be 0 to 15. A sum is two i16 that take up to eight words, and is an
    /// i32 only after [`Self::widen_sum`].
    const NIBBLES_ONLY: bool = false;
    /// The sums are i32, not f32.
    const INTEGER: bool;

    /// [`Vector::run`], with this instruction enabled too.
    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        V::run(kernel)
    }

    /// Adds to each lane of `sum` the dot product of that lane's words in `a` and `b`.
    fn accumulate(self, sum: V, a: V, b: V) -> V;

    /// See [`Self::NIBBLES_ONLY`].
    #[inline(always)]
    fn widen_sum(self, sum: V) -> V {
        sum
    }
}

/// An instruction that only some of the processors with vectors `V` have.
pub trait Extension<V: Vector>: Dot<V> + Send + Sync {
    fn detect(isa: Isa) -> Option<Self>;
}

/// One f32 a word.
#[derive(Clone, Copy)]
pub struct Fma;

impl<V: Vector> Dot<V> for Fma {
    const TAKES_COLUMNS: bool = true;
    const INTEGER: bool = false;

    #[inline(always)]
    fn accumulate(self, sum: V, a: V, b: V) -> V {
        a.mul_add(b, sum)
    }
}

/// Two int8 a word, each widened to 16 bits.
#[derive(Clone, Copy)]
pub struct DotI16;

impl<V: Vector> Dot<V> for DotI16 {
    const NEEDS_A_REGISTER: bool = true;
    const INTEGER: bool = true;

    #[inline(always)]
    fn accumulate(self, sum: V, a: V, b: V) -> V {
        sum.dot_i16(a, b)
    }
}

/// An extension that no processor with some vector has. No code is generated for it.
#[derive(Clone, Copy)]
pub enum Absent {}

impl<V: Vector> Dot<V> for Absent {
    const INTEGER: bool = false;

    fn run<R>(self, _: impl FnOnce() -> R) -> R {
        match self {}
    }

    fn accumulate(self, _: V, _: V, _: V) -> V {
        match self {}
    }
}

impl<V: Vector> Extension<V> for Absent {
    fn detect(_: Isa) -> Option<Self> {
        None
    }
}

/// Declares the token of an extension: the paths that have it, the target features that enable it,
/// and the items of its [`Dot`].
macro_rules! extension {
    ($(#[$doc:meta])* $name:ident for $vector:ty, $paths:pat, $features:literal, { $($item:item)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name(());

        impl $crate::simd::dot::Extension<$vector> for $name {
            fn detect(isa: $crate::isa::Isa) -> Option<Self> {
                matches!(isa.path(), $paths).then_some(Self(()))
            }
        }

        impl $crate::simd::dot::Dot<$vector> for $name {
            #[inline(always)]
            fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
                #[target_feature(enable = $features)]
                fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
                    kernel()
                }
                // SAFETY: `self` is the proof.
                unsafe { enabled(kernel) }
            }

            $($item)+
        }
    };
}

pub(super) use extension;
