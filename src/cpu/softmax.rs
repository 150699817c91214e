//! A row's online softmax state: how the states of separate keys merge, and how one is finished.

use bytemuck::{Pod, Zeroable};

use crate::dtype::DType;
use crate::simd::{Vector, floats, math, rows, vectorized};
use crate::view::View;

/// How far, as a power of two, a score may rise above its row's running maximum before that
/// follows. Most blocks then need no rescaling, and weights of up to 2^8 cost no accuracy.
pub const RESCALE_THRESHOLD: f32 = 8.0;

/// A row's keys so far have weights `e^(score - row_max)`, which add up to `sum`. Beside this goes
/// the sum of their values by those weights. A `sum` of 0 means that no key was visible.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SoftmaxState {
    /// May lag the true maximum by [`RESCALE_THRESHOLD`].
    pub row_max: f32,
    pub sum: f32,
    /// The power of two that the sum of values is counted in, so that it cannot overflow.
    pub unit: f32,
}

impl SoftmaxState {
    /// The state before any key. Its maximum is finite, so that a score of -inf gets weight 0 and
    /// not NaN.
    pub const NONE: Self = Self { row_max: f32::MIN, sum: 0.0, unit: 1.0 };

    /// A sink, or a finished row with this log-sum-exp.
    pub fn of_logit(logit: f32) -> Self {
        if logit == f32::NEG_INFINITY {
            Self::NONE
        } else {
            Self { row_max: logit, sum: 1.0, unit: 1.0 }
        }
    }

    /// The `unit` in which this many finite parts, each of a unit up to `largest`, have a finite
    /// sum.
    pub fn unit_for(parts: usize, largest: f32) -> f32 {
        largest * (2 * parts.next_power_of_two()) as f32
    }

    /// The `row_max` and the `unit` in which these `count` parts of a row add up.
    #[inline(always)]
    pub fn common(parts: impl Iterator<Item = Self>, count: usize) -> (f32, f32) {
        let (mut row_max, mut unit) = (Self::NONE.row_max, 1.0f32);
        for part in parts.filter(|part| part.sum != 0.0) {
            (row_max, unit) = (row_max.max(part.row_max), unit.max(part.unit));
        }
        (row_max, Self::unit_for(count, unit))
    }

    /// Takes in another part of the row. `other_values` is empty for a sink.
    #[inline(always)]
    pub fn absorb<V: Vector>(&mut self, values: &mut [V], other: Self, other_values: &[V]) {
        if other.sum != 0.0 {
            self.rescale(values, self.row_max.max(other.row_max), self.unit);
            self.add(values, other, other_values);
        }
    }

    /// Moves the state and its `values` to a maximum and a unit that are no lower.
    #[inline(always)]
    pub fn rescale<V: Vector>(&mut self, values: &mut [V], row_max: f32, unit: f32) {
        let shrink = math::exp(V::splat(self.row_max - row_max));
        let factor = shrink * V::splat(self.unit / unit);
        for value in values {
            // A row without keys may not have written its values.
            *value = if self.sum == 0.0 { V::zero() } else { *value * factor };
        }
        *self = Self { row_max, sum: self.sum * floats(&[shrink])[0], unit };
    }

    /// [`Self::absorb`], for a part whose maximum is no higher.
    #[inline(always)]
    pub fn add<V: Vector>(&mut self, values: &mut [V], other: Self, other_values: &[V]) {
        if other.sum != 0.0 {
            let shrink = math::exp(V::splat(other.row_max - self.row_max));
            self.sum += other.sum * floats(&[shrink])[0];
            let factor = shrink * V::splat(other.unit / self.unit);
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
        let factor = if sum == 0.0 {
            values.fill(V::zero());
            1.0
        } else if self.unit == 1.0 {
            sum.recip()
        } else {
            halve_mean(values, self.unit / 2.0 / sum, out.dtype);
            2.0
        };
        // SAFETY: the caller's promise.
        unsafe {
            rows::store_scaled(out.dtype, values, factor, out.row_mut(at));
            if let Some(lse) = lse {
                let logarithm =
                    if sum == 0.0 { f32::NEG_INFINITY } else { self.row_max + sum.ln() };
                lse.row_mut(at).copy_from_slice(&logarithm.to_ne_bytes());
            }
        }
    }
}

/// Multiplies sums by the `factor` that makes each half a mean. Rounding must not take a mean of the
/// largest finite values to infinity.
#[inline(never)]
fn halve_mean<V: Vector>(values: &mut [V], factor: f32, out: DType) {
    vectorized!(V, {
        let largest = if out == DType::Bf16 { half::bf16::MAX.to_f32() } else { f32::MAX };
        let (high, low) = (V::splat(largest / 2.0), V::splat(largest / -2.0));
        for value in values {
            let half = *value * V::splat(factor);
            *value = half.if_finite(high.if_below(half, high, half.max(low)), half);
        }
    })
}

/// Two-level accumulation: `totals = totals * shrink + recent`, with the rounding error left in
/// `recent`. One f32 accumulator would stop taking in small terms long before a million keys.
#[inline(always)]
pub fn carry<V: Vector>(totals: &mut [V], shrink: V, recent: &mut [V]) {
    for (total, recent) in totals.iter_mut().zip(recent) {
        let before = *total * shrink;
        *total = before + *recent;
        let error = *recent - (*total - before);
        *recent = error.if_finite(error, V::zero());
    }
}

/// Ends a two-level accumulation, in `recent`.
#[inline(always)]
pub fn end_carry<V: Vector>(totals: &[V], shrink: V, recent: &mut [V]) {
    for (total, recent) in totals.iter().zip(recent) {
        *recent = total.mul_add(shrink, *recent);
    }
}

/// After how many blocks of keys a kernel calls [`carry`], given the count that keeps f32's bound.
/// 16-bit outputs have a hundred times the room.
pub fn carry_interval(out: DType, for_f32: usize) -> usize {
    if out == DType::F32 { for_f32 } else { 64 * for_f32 }
}
