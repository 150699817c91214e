//! A row's softmax state: how the states of separate keys merge, and how one is finished.

use bytemuck::{Pod, Zeroable};

use super::entry::{Entry, Task};
use crate::arena::{Arena, Shared};
use crate::problem::AttentionProblem;
use crate::simd::{Vector, floats, math, rows, vectorised};
use crate::view::View;

/// How far, as a power of two, a score may rise above its row's reference before the reference
/// follows. Most blocks then need no rescaling, and weights of up to 2^8 cost no accuracy.
pub const SLACK: f32 = 8.0;

/// A row's keys so far have weights `e^(score - reference)`, which add up to `sum`. Beside this
/// goes the sum of their values by those weights. A `sum` of 0 means that no key was visible.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Weights {
    pub reference: f32,
    pub sum: f32,
}

impl Weights {
    /// The reference is finite, so that a score of -inf gets weight 0 and not NaN.
    pub const NONE: Self = Self { reference: f32::MIN, sum: 0.0 };

    /// A sink, or a finished row with this log-sum-exp.
    pub fn of_logit(logit: f32) -> Self {
        if logit == f32::NEG_INFINITY { Self::NONE } else { Self { reference: logit, sum: 1.0 } }
    }

    /// Takes in another part of the row. `other_values` is empty for a sink.
    #[inline(always)]
    pub fn absorb<V: Vector>(&mut self, values: &mut [V], other: Self, other_values: &[V]) {
        if other.sum != 0.0 {
            self.raise(values, self.reference.max(other.reference));
            self.add(values, other, other_values);
        }
    }

    #[inline(always)]
    fn raise<V: Vector>(&mut self, values: &mut [V], reference: f32) {
        let shrink = math::exp(V::splat(self.reference - reference));
        for value in values {
            // Whatever a row without keys has gathered is 0 times something, perhaps NaN.
            *value = if self.sum == 0.0 { V::zero() } else { *value * shrink };
        }
        *self = Self { reference, sum: self.sum * floats(&[shrink])[0] };
    }

    /// [`Self::absorb`], for a part whose reference is no higher.
    #[inline(always)]
    fn add<V: Vector>(&mut self, values: &mut [V], other: Self, other_values: &[V]) {
        if other.sum != 0.0 {
            let factor = math::exp(V::splat(other.reference - self.reference));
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
                    if sum == 0.0 { f32::NEG_INFINITY } else { self.reference + sum.ln() };
                lse.row_mut(at).copy_from_slice(&logarithm.to_ne_bytes());
            }
        }
    }
}

/// Where the kernels deliver their rows.
pub struct Results<'a, V> {
    problem: &'a AttentionProblem,
    /// Rows whose keys were split, each `vectors` long and then its [`Weights`] in one more.
    partials: Shared<'a, V>,
    vectors: usize,
}

impl<'a, V: Vector> Results<'a, V> {
    pub fn new(problem: &'a AttentionProblem, partial_rows: usize, arena: &mut Arena<'a>) -> Self {
        let vectors = problem.value_size.div_ceil(V::LANES);
        Self { problem, partials: arena.share(partial_rows.saturating_mul(vectors + 1)), vectors }
    }

    /// Takes one of the task's rows. The schedule gives no two tasks the same row and split.
    #[inline(always)]
    pub fn deliver(
        &self,
        task: &Task,
        head: usize,
        row: usize,
        weights: Weights,
        values: &mut [V],
    ) {
        let (entry, values) = (&task.entry, &mut values[..self.vectors]);
        assert!(task.heads.contains(&head) && task.rows.contains(&row));
        // SAFETY: the row is the task's, as just checked.
        unsafe {
            if task.splits == 1 {
                self.finish(entry.row_at(head, row), weights, values);
            } else {
                let (kept_weights, kept_values) =
                    self.partial(entry, task.first_partial, head, row, task.split);
                *kept_weights = weights;
                kept_values.copy_from_slice(values);
            }
        }
    }

    /// Merges a query head's splits in their order, so that threads don't change the bits.
    ///
    /// # Safety
    /// All this head's splits are done, and no other thread merges this head.
    pub unsafe fn merge_head(
        &self,
        entry: &Entry,
        q_head: usize,
        first_partial: usize,
        splits: usize,
    ) {
        vectorised!(V, {
            let head = q_head / entry.group;
            for row in (q_head % entry.group..entry.rows()).step_by(entry.group) {
                // SAFETY: the caller's promise.
                unsafe {
                    let part = |split| self.partial(entry, first_partial, head, row, split);
                    let seen =
                        (0..splits).map(|split| *part(split).0).filter(|part| part.sum != 0.0);
                    let reference =
                        seen.fold(Weights::NONE.reference, |top, part| top.max(part.reference));
                    let (&mut mut weights, values) = part(0);
                    weights.raise(values, reference);
                    for split in 1..splits {
                        let (other, other_values) = part(split);
                        weights.add(values, *other, other_values);
                    }
                    self.finish(entry.row_at(head, row), weights, values);
                }
            }
        })
    }

    /// # Safety
    /// No other thread uses this row and split.
    #[inline(always)]
    unsafe fn partial(
        &self,
        entry: &Entry,
        first: usize,
        head: usize,
        row: usize,
        split: usize,
    ) -> (&'a mut Weights, &'a mut [V]) {
        let index = first + (split * self.problem.kv_heads + head) * entry.rows() + row;
        // SAFETY: the caller's promise.
        let (values, weights) =
            unsafe { self.partials.chunk(index, self.vectors + 1) }.split_at_mut(self.vectors);
        (&mut bytemuck::cast_slice_mut(weights)[0], values)
    }

    /// # Safety
    /// No other thread uses this row.
    #[inline(always)]
    unsafe fn finish(&self, at: [usize; 3], mut weights: Weights, values: &mut [V]) {
        let AttentionProblem { out, lse, sinks, .. } = self.problem;
        if let Some(sinks) = sinks {
            weights.absorb(values, Weights::of_logit(sinks.float([at[1]])), &[]);
        }
        // SAFETY: the caller's promise.
        unsafe { weights.finish(values, out, lse.as_ref(), at) }
    }
}
