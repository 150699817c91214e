//! Decode's side of the score modifiers: a vector holds one row's scores for several keys.

use std::ops::Range;

use super::BLOCK;
use crate::arena::Arena;
use crate::cpu::encode::Affine;
use crate::cpu::keys::Keys;
use crate::cpu::mask;
use crate::cpu::modifiers::ScoreLayout;
use crate::cpu::sequence::Sequence;
use crate::dtype::DType;
use crate::simd::{Vector, floats_mut, vectorized};
use crate::view::View;

/// What each key of a block has of its own, for one head. Only those that the problem has are
/// filled.
pub struct PerKey<'a, V> {
    key_scales: &'a mut [V],
    key_zeros: &'a mut [V],
    biases: &'a mut [V],
    value_scales: &'a mut [V],
    scales_values: bool,
    /// One row of the mask.
    addends: &'a mut [V],
}

impl<'a, V: Vector> PerKey<'a, V> {
    pub fn new(arena: &mut Arena<'a>) -> Self {
        let [key_scales, key_zeros, biases, value_scales, addends] =
            std::array::from_fn(|_| arena.take(BLOCK / V::LANES));
        Self { key_scales, key_zeros, biases, value_scales, scales_values: false, addends }
    }

    /// The outputs are to be counted in `unit`. V's zero points go to `value_zeros`, since P·V
    /// takes all the heads at once.
    #[inline(always)]
    pub fn load(
        &mut self,
        sequence: &Sequence,
        head: usize,
        keys: &Keys,
        unit: f32,
        value_zeros: &mut [V],
    ) {
        let (k, v) = (&sequence.problem.k, &sequence.problem.v);
        gather(k.scales.as_ref(), sequence, head, keys, self.key_scales);
        gather(k.zero_points.as_ref(), sequence, head, keys, self.key_zeros);
        gather(v.scales.as_ref(), sequence, head, keys, self.value_scales);
        gather(v.zero_points.as_ref(), sequence, head, keys, value_zeros);
        keys.biases(sequence, head, floats_mut(self.biases));
        if unit != 1.0 {
            for scale in self.value_scales.iter_mut() {
                *scale = if v.scales.is_some() { *scale } else { V::splat(1.0) } / V::splat(unit);
            }
        }
        self.scales_values = unit != 1.0 || v.scales.is_some();
    }

    /// What each key's weight is multiplied by for P·V, if anything.
    #[inline(always)]
    pub fn value_scales(&self) -> Option<&[V]> {
        self.scales_values.then_some(self.value_scales)
    }
}

pub struct KeysInLanes<'a, 'b, V> {
    pub sequence: &'a Sequence<'a>,
    pub keys: &'a Keys<'a>,
    pub per_key: &'a mut PerKey<'b, V>,
    pub query: Affine,
    /// The sum of each key's elements, beside integer queries. Otherwise empty.
    pub key_sums: &'a [V],
    /// The row's index into the mask, if that has something to add.
    pub mask_row: Option<[usize; 3]>,
    /// The numbers of the keys within the row's bounds.
    pub seen: Range<usize>,
}

impl<V: Vector> ScoreLayout<V> for KeysInLanes<'_, '_, V> {
    #[inline(always)]
    fn scale(&self, scores: &mut [V]) {
        let (k, query) = (&self.sequence.problem.k, self.query);
        if k.scales.is_none() {
            if query.scale != 1.0 {
                scores.iter_mut().for_each(|score| *score = *score * V::splat(query.scale));
            }
            return;
        }
        for (score, &sum) in scores.iter_mut().zip(self.key_sums) {
            *score = sum.mul_add(V::splat(-query.zero), *score);
        }
        if k.zero_points.is_some() {
            for (score, &zero) in scores.iter_mut().zip(&*self.per_key.key_zeros) {
                *score = zero.mul_add(V::splat(-query.sum), *score);
            }
        }
        for (score, &scale) in scores.iter_mut().zip(&*self.per_key.key_scales) {
            *score = *score * scale * V::splat(query.scale);
        }
    }

    #[inline(always)]
    fn zip_key_biases(&self, scores: &mut [V], combine: impl Fn(V, V) -> V) {
        for (score, &bias) in scores.iter_mut().zip(&*self.per_key.biases) {
            *score = combine(*score, bias);
        }
    }

    #[inline(always)]
    fn zip_mask(&mut self, scores: &mut [V], combine: impl Fn(V, V) -> V) {
        let (Some(view), Some(at)) = (&self.sequence.problem.mask, self.mask_row) else { return };
        mask::addends(view, at, self.keys, self.per_key.addends);
        for (score, &addend) in scores.iter_mut().zip(&*self.per_key.addends) {
            *score = combine(*score, addend);
        }
    }

    #[inline(always)]
    fn hide(&self, scores: &mut [V]) {
        if self.seen.len() == scores.len() * V::LANES {
            return;
        }
        let (start, end) = (V::splat(self.seen.start as f32), V::splat(self.seen.end as f32));
        let (mut keys, hidden) = (V::lane_numbers(), V::splat(f32::NEG_INFINITY));
        for score in scores {
            *score = keys.if_below(start, hidden, keys.if_below(end, *score, hidden));
            keys = keys + V::splat(V::LANES as f32);
        }
    }
}

/// Fills the start of `to` with each key's scale or zero point, if there are any.
#[inline(always)]
fn gather<V: Vector>(
    view: Option<&View>,
    sequence: &Sequence,
    head: usize,
    keys: &Keys,
    to: &mut [V],
) {
    if let Some(view) = view {
        gather_runs(view, sequence, head, keys, to);
    }
}

#[inline(never)]
fn gather_runs<V: Vector>(
    view: &View,
    sequence: &Sequence,
    head: usize,
    keys: &Keys,
    to: &mut [V],
) {
    vectorized!(V, {
        let (mut first, stride) = (0, view.strides[2]);
        for run in keys.runs(sequence) {
            let (from, to) =
                (view.at([run.page, head, run.slot]), &mut floats_mut(to)[first..first + run.len]);
            assert!(view.holds([run.page, head, run.slot + run.len - 1]));
            // SAFETY: the run's last element was just checked.
            unsafe {
                if view.dtype == DType::F32 {
                    strided_copy(from.cast::<f32>(), stride, to);
                } else {
                    strided_copy(from.cast::<i8>(), stride, to);
                }
            }
            first += run.len;
        }
    })
}

/// # Safety
/// `to.len()` elements, `stride` apart, are readable.
#[inline(always)]
unsafe fn strided_copy<T: Copy + Into<f32>>(from: *const T, stride: usize, to: &mut [f32]) {
    for (i, to) in to.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *to = unsafe { from.add(i * stride).read() }.into();
    }
}
