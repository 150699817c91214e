//! Moves rows of any length between their stored type and whole vectors.
//!
//! What branches on a `DType` stays out of line: it is several KB, and has dozens of callers.

use super::stored::{Stored, with_stored};
use super::{MAX_LANES, Vector, keep_the_loop, vectorized};
use crate::dtype::{DType, E4m3};

/// Widens a row to f32 at the start of `to`, and pads its last vector with zeros.
#[inline(never)]
pub fn widen<V: Vector>(dtype: DType, row: &[u8], to: &mut [V]) {
    vectorized!(V, { with_stored!(dtype, T => load::<V, T>(row, to)) })
}

/// Loads a row into the start of `to`, and pads its last vector with zeros.
#[inline(always)]
pub fn load<V: Vector, T: Stored>(row: &[u8], to: &mut [V]) {
    load_and_map::<V, T>(
        row,
        to,
        #[inline(always)]
        |vector| vector,
    )
}

/// [`widen`], times a finite `factor`.
#[inline(never)]
pub fn widen_scaled<V: Vector>(dtype: DType, row: &[u8], factor: f32, to: &mut [V]) {
    vectorized!(V, {
        let factor = V::splat(factor);
        with_stored!(dtype, T => load_and_map::<V, T>(row, to, #[inline(always)] |x| x * factor))
    })
}

/// [`load`], with `map` applied to each vector.
#[inline(always)]
pub fn load_and_map<V: Vector, T: Stored>(row: &[u8], to: &mut [V], map: impl Fn(V) -> V) {
    let step = V::LANES * T::BYTES;
    let (whole, rest) = row.split_at(row.len() / step * step);
    let (to, last) = to.split_at_mut(whole.len() / step);
    for (vector, bytes) in to.iter_mut().zip(whole.chunks_exact(step)) {
        // SAFETY: the chunk is one vector's worth.
        *vector = map(unsafe { T::load(bytes.as_ptr()) });
        keep_the_loop();
    }
    if !rest.is_empty() {
        let mut padded = [0; 4 * MAX_LANES];
        padded[..rest.len()].copy_from_slice(rest);
        // SAFETY: the buffer is as long as any vector.
        last[0] = map(unsafe { T::load(padded.as_ptr()) });
    }
}

/// Fills `row`, of a float type, with the start of `from` times `factor`, rounded to nearest even.
#[inline(never)]
pub fn store_scaled<V: Vector>(dtype: DType, from: &[V], factor: f32, row: &mut [u8]) {
    vectorized!(V, {
        let factor = V::splat(factor);
        // SAFETY: `store_with` passes a vector's worth of bytes.
        unsafe {
            match dtype {
                DType::F16 => store_with(
                    from,
                    row,
                    2,
                    #[inline(always)]
                    |vector, to| (vector * factor).store_f16(to),
                ),
                DType::Bf16 => store_with(
                    from,
                    row,
                    2,
                    #[inline(always)]
                    |vector, to| (vector * factor).store_bf16(to),
                ),
                _ => store_with(
                    from,
                    row,
                    4,
                    #[inline(always)]
                    |vector, to| to.cast::<V>().write_unaligned(vector * factor),
                ),
            }
        }
    })
}

#[inline(always)]
fn store_with<V: Vector>(
    from: &[V],
    row: &mut [u8],
    element_size: usize,
    store: impl Fn(V, *mut u8),
) {
    let step = element_size * V::LANES;
    let (whole, rest) = row.split_at_mut(row.len() / step * step);
    for (bytes, &vector) in whole.chunks_exact_mut(step).zip(from) {
        store(vector, bytes.as_mut_ptr());
    }
    if !rest.is_empty() {
        let mut padded = [0; 4 * MAX_LANES];
        store(from[whole.len() / step], padded.as_mut_ptr());
        rest.copy_from_slice(&padded[..rest.len()]);
    }
}

/// The scale that takes a row's largest magnitude to the largest of an 8-bit type. NaN if the row
/// holds one.
#[inline(always)]
pub fn symmetric_scale(dtype: DType, row: &[f32]) -> f32 {
    largest_magnitude(row) / if dtype == DType::I8 { 127.0 } else { E4m3::MAX }
}

/// NaN if the row holds one.
#[inline(always)]
pub fn largest_magnitude(row: &[f32]) -> f32 {
    // As integers, magnitudes keep their order and a NaN is above them all.
    f32::from_bits(row.iter().fold(0, |largest: u32, value| largest.max(value.abs().to_bits())))
}

/// Divides by `scale` and rounds to int8 or e4m3, saturating. A scale of 0 gives zeros, and so
/// does a NaN in int8.
#[inline(always)]
pub fn quantize(dtype: DType, row: &[f32], scale: f32, to: &mut [u8]) {
    let scale = if scale == 0.0 { f32::INFINITY } else { scale };
    if dtype == DType::I8 {
        for (to, value) in to.iter_mut().zip(row) {
            let rounded = (value / scale).clamp(-127.0, 127.0) + super::ROUNDER;
            *to = if rounded.is_nan() { 0 } else { rounded.to_bits() as u8 };
        }
    } else {
        for (to, value) in to.iter_mut().zip(row) {
            *to = E4m3::from_f32(value / scale).0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::isa::Isa;
    use crate::simd::{WithVector, dispatch, floats};

    struct Widen<'a>(DType, &'a [u8]);

    impl WithVector for Widen<'_> {
        type Output = Vec<f32>;
        fn call<V: Vector>(self) -> Vec<f32> {
            let Self(dtype, bytes) = self;
            let mut vectors = vec![V::zero(); bytes.len() / dtype.size() / V::LANES];
            widen(dtype, bytes, &mut vectors);
            floats(&vectors).to_vec()
        }
    }

    fn expect_exact(dtype: DType, bytes: &[u8], exact: impl Fn(usize) -> f32) {
        for isa in Isa::present() {
            let widened = dispatch(isa, Widen(dtype, bytes));
            for (code, value) in widened.into_iter().enumerate() {
                assert!(
                    value.to_bits() == exact(code).to_bits()
                        || value.is_nan() && exact(code).is_nan(),
                    "{isa:?}: {code:#x} gave {value}"
                );
            }
        }
    }

    #[test]
    fn every_e4m3_widens_exactly() {
        let codes: Vec<u8> = (0..=u8::MAX).collect();
        expect_exact(DType::E4m3, &codes, |code| E4m3(code as u8).to_f32());
    }

    #[test]
    fn every_f16_widens_exactly() {
        let codes: Vec<u16> = (0..=u16::MAX).collect();
        expect_exact(DType::F16, bytemuck::cast_slice(&codes), |code| {
            half::f16::from_bits(code as u16).to_f32()
        });
    }
}
