//! Exponentials and tanh. All of them keep NaN.

use std::f32::consts::LOG2_E;

use super::Vector;

/// `2^x` for `x` below 128, within 2e-7; exactly 1 at 0, and 0 from -127 down.
///
/// The polynomial is the minimax fit of `2^f` on `[0, 1]`, in relative error, with the constant
/// term held at 1.
#[inline(always)]
pub fn exp2<V: Vector>(x: V) -> V {
    const FIT: [f32; 6] =
        [1.0, 0.693_151_3, 0.240_164_44, 0.055_799_93, 0.009_017_005, 0.001_867_142];
    x.exp2_by(
        #[inline(always)]
        |f| polynomial(f, FIT),
    )
}

/// [`exp2`] within 9e-5, for results that are about to lose 2e-3 by rounding to bf16.
#[inline(always)]
pub fn exp2_for_bf16<V: Vector>(x: V) -> V {
    const FIT: [f32; 4] = [1.0, 0.695_117_06, 0.227_643_8, 0.077_068_135];
    x.exp2_by(
        #[inline(always)]
        |f| polynomial(f, FIT),
    )
}

/// `e^x` for `x` below 88.
#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    exp2(x * V::splat(LOG2_E))
}

/// `tanh(x)` within 4e-7. The error is relative even near 0, where `(e - 1) / (e + 1)` would
/// cancel.
#[inline(always)]
pub fn tanh<V: Vector>(x: V) -> V {
    /// `(tanh(x) - x) / x^3` in `x^2`, for `|x|` up to 0.625.
    const FIT: [f32; 5] =
        [-0.333_332_8, 0.133_314_42, -0.053_739_704, 0.020_639_053, -0.005_704_946_4];
    let (one, saturated, square) = (V::splat(1.0), V::splat(10.0), x * x);
    let near_zero = (x * square).mul_add(polynomial(square, FIT), x);
    let e = exp2(saturated.if_below(x, saturated, x) * V::splat(2.0 * LOG2_E));
    square.if_below(V::splat(0.625 * 0.625), near_zero, (e - one) / (e + one))
}

/// The power of two in a `factor` below 1, and otherwise 1. One side of a dot product takes it
/// without rounding, and the sum then overflows only if its product with `factor` would.
#[inline(always)]
pub fn exact_part(factor: f32) -> f32 {
    let power = f32::from_bits(factor.to_bits() & f32::INFINITY.to_bits());
    if power == 0.0 { 1.0 } else { power.min(1.0) }
}

/// Horner's rule; the constant term comes first.
#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut value = V::splat(coefficients[N - 1]);
    for i in (0..N - 1).rev() {
        value = value.mul_add(x, V::splat(coefficients[i]));
    }
    value
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::isa::Isa;
    use crate::simd::{WithVector, dispatch, floats};

    fn check<V: Vector>(
        function: fn(V) -> V,
        exact: fn(f64) -> f64,
        from: f32,
        to: f32,
        bound: f64,
    ) {
        let at = |x: f32| floats(&[function(V::splat(x))])[V::LANES - 1];
        let magnitudes = (1e-20f32.to_bits()..200f32.to_bits()).step_by(20_011).map(f32::from_bits);
        for x in magnitudes.flat_map(|x| [x, -x]).filter(|x| (from..=to).contains(x)) {
            let error = (f64::from(at(x)) / exact(x.into()) - 1.0).abs();
            assert!(error <= bound, "error {error:e} at {x}");
        }
        assert!(at(f32::NAN).is_nan());
        for x in [0.0, f32::MIN, f32::NEG_INFINITY] {
            assert_eq!(f64::from(at(x)), exact(x.into()), "at {x}");
        }
    }

    #[test]
    fn errors_are_as_stated() {
        struct Check;
        impl WithVector for Check {
            type Output = ();
            fn call<V: Vector>(self) {
                check::<V>(exp2, f64::exp2, -125.0, 127.0, 2e-7);
                check::<V>(exp2_for_bf16, f64::exp2, -125.0, 127.0, 9e-5);
                check::<V>(tanh, f64::tanh, -200.0, 200.0, 4e-7);
            }
        }
        Isa::present().for_each(|isa| dispatch(isa, Check));
    }
}
