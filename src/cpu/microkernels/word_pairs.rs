//! Widens bf16 in one operation a vector, where keeping the elements in order takes two.
//!
//! A vector of words holds a *pair* of columns. A shift gives their even elements, and a mask the odd
//! ones. Queries are put in that order once, and outputs are put back after each step.

use crate::simd::Vector;
use crate::simd::stored::Stored;

/// Only on AVX-512 is putting a pair back as cheap as widening it.
pub const fn applies<V: Vector, T: Stored>() -> bool {
    T::IS_HIGH_HALF && V::LANES == 16
}

/// Column `nth` of the `columns` at `from`. A last one on its own keeps its order.
///
/// # Safety
/// All the columns are readable.
#[inline(always)]
pub unsafe fn load<V: Vector, T: Stored>(from: *const u8, nth: usize, columns: usize) -> V {
    let column = |nth: usize| from.wrapping_add(nth * V::LANES * T::BYTES);
    // SAFETY: the caller's promise.
    unsafe {
        if !applies::<V, T>() || nth | 1 == columns {
            return T::load(column(nth));
        }
        f32::load::<V>(column(nth & !1)).unpack_bf16()[nth & 1]
    }
}

/// Puts a row in the order that [`load`] gives.
#[inline(always)]
pub fn separate<V: Vector>(row: &mut [V]) {
    for [even, odd] in row.as_chunks_mut().0 {
        // One more perfect shuffle than this would give the first order again.
        for _ in 0..V::LANES.ilog2() {
            (*even, *odd) = even.zip(*odd);
        }
    }
}

/// Puts sums of what [`load`] gave back in order.
#[inline(always)]
pub fn restore<V: Vector, T: Stored>(row: &mut [V]) {
    if applies::<V, T>() {
        for [low, high] in row.as_chunks_mut().0 {
            (*low, *high) = low.zip(*high);
        }
    }
}
