//! A row's online softmax state: how the states of separate keys merge, and how one is finished.

use bytemuck::{Pod, Zeroable};

use crate::simd::{Vector, floats, math, rows};
use crate::view::View;

/// How far, as a power of two, a score may rise above its row's running maximum before that
/// follows. Most blocks then need no rescaling, and weights of up to 2^8 cost no accuracy.
pub const RESCALE_THRESHOLD: f32 = 8.0;

/// A row's keys so far have weights `e^(score - row_max)`, which add up to `sum`. Beside this
/// goes the sum of their values by those weights. A `sum` of 0 means that no key was visible.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SoftmaxState {
    /// May lag the true maximum by [`RESCALE_THRESHOLD`].
    pub row_max: f32,
    pub sum: f32,
}

impl SoftmaxState {
    /// The state before any key. Its maximum is finite, so that a score of -inf gets weight 0 and not NaN.
    pub const NONE: Self = Self { row_max: f32::MIN, sum: 0.0 };

    /// A sink, or a finished row with this log-sum-exp.
    pub fn of_logit(logit: f32) -> Self {
        if logit == f32::NEG_INFINITY { Self::NONE } else { Self { row_max: logit, sum: 1.0 } }
    }

    /// Takes in another part of the row. `other_values` is empty for a sink.
    #[inline(always)]
    pub fn absorb<V: Vector>(&mut self, values: &mut [V], other: Self, other_values: &[V]) {
        if other.sum != 0.0 {
            self.raise(values, self.row_max.max(other.row_max));
            self.add(values, other, other_values);
        }
    }

    /// Rescales the state and its `values` to a higher maximum.
    #[inline(always)]
    pub fn raise<V: Vector>(&mut self, values: &mut [V], row_max: f32) {
        let shrink = math::exp(V::splat(self.row_max - row_max));
        for value in values {
            // Whatever a row without keys has gathered is 0 times something, perhaps NaN.
            *value = if self.sum == 0.0 { V::zero() } else { *value * shrink };
        }
        *self = Self { row_max, sum: self.sum * floats(&[shrink])[0] };
    }

    /// [`Self::absorb`], for a part whose maximum is no higher.
    #[inline(always)]
    pub fn add<V: Vector>(&mut self, values: &mut [V], other: Self, other_values: &[V]) {
        if other.sum != 0.0 {
            let factor = math::exp(V::splat(other.row_max - self.row_max));
            self.sum += other.sum * floats(&[factor])[0];
            for (value, other) in values.iter_mut().zip(other_values) {
                *value = other.mul_add(factor, *value);
            }
        }
    }

    /// Writes the normalised `values`, and the log-sum-exp.
    ///
    /// # Safety
    /// No other thread uses this row of `out` and `lse`.
    #[inline(always)]
    pub unsafe fn finish<V: Vector>(
        self,
        values: &mut [V],
        out: &View,
        lse: Option<&View>,
        at: [usize; 3],
    ) {
        let sum = self.sum;
        if sum == 0.0 {
            values.fill(V::zero());
        }
        // SAFETY: the caller's promise.
        unsafe {
            rows::store_scaled(
                out.dtype,
                values,
                if sum == 0.0 { 1.0 } else { sum.recip() },
                out.row_mut(at),
            );
            if let Some(lse) = lse {
                let logarithm =
                    if sum == 0.0 { f32::NEG_INFINITY } else { self.row_max + sum.ln() };
                lse.row_mut(at).copy_from_slice(&logarithm.to_ne_bytes());
            }
        }
    }
}
