//! Decode's online softmax, on a row at a time.

use std::f32::consts::LOG2_E;
use std::slice::from_mut;

use crate::arena::Arena;
use crate::cpu::softmax::{RESCALE_THRESHOLD, SoftmaxState, carry, end_carry};
use crate::simd::{Vector, floats, floats_mut, math};

/// The [`SoftmaxState`] and the output of each of a task's rows.
pub struct Accumulators<'a, V> {
    row_maxima: &'a mut [f32],
    /// These are added across lanes only at the end.
    sums: &'a mut [V],
    pub outputs: &'a mut [V],
    /// The vectors of one output.
    vectors: usize,
    pub first_block: bool,
}

impl<'a, V: Vector> Accumulators<'a, V> {
    pub fn new(rows: usize, vectors: usize, arena: &mut Arena<'a>) -> Self {
        Self {
            row_maxima: arena.take(rows),
            sums: arena.take(rows.next_multiple_of(4)),
            outputs: arena.take(rows * vectors),
            vectors,
            first_block: true,
        }
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.row_maxima.fill(SoftmaxState::NONE.row_max);
        self.sums.fill(V::zero());
        self.outputs.fill(V::zero());
    }

    /// Adds each row's sum across its lanes, into the first, four rows at a time.
    #[inline(always)]
    pub fn add_lanes(&mut self) {
        for four in self.sums.as_chunks_mut::<4>().0 {
            let totals = V::sums(*four);
            for (sum, total) in four.iter_mut().zip(totals) {
                floats_mut(from_mut(sum))[0] = total;
            }
        }
    }

    /// A row's result, after [`Self::add_lanes`].
    #[inline(always)]
    pub fn row(&mut self, row: usize, unit: f32) -> (SoftmaxState, &mut [V]) {
        let state = SoftmaxState {
            row_max: self.row_maxima[row],
            sum: floats(self.sums)[row * V::LANES],
            unit,
        };
        (state, &mut self.outputs[row * self.vectors..][..self.vectors])
    }

    /// One step of the online softmax. The weights, times `value_scales`, replace the scores.
    #[inline(always)]
    pub fn step(&mut self, row: usize, scores: &mut [V], value_scales: Option<&[V]>) {
        let (row_max, sum) = (&mut self.row_maxima[row], &mut self.sums[row]);
        let mut highest = V::splat(*row_max);
        for &score in scores.iter() {
            highest = highest.max(score);
        }
        if V::splat(RESCALE_THRESHOLD / LOG2_E).any_below(highest - V::splat(*row_max)) {
            let raised = highest.max_lane();
            // Nothing to shrink in a row's first block, which is all that a short call has.
            if !self.first_block {
                let shrink = math::exp(V::splat(*row_max - raised));
                *sum = *sum * shrink;
                for output in &mut self.outputs[row * self.vectors..][..self.vectors] {
                    *output = *output * shrink;
                }
            }
            *row_max = raised;
        }
        let (row_max, mut block_sum) = (V::splat(*row_max), V::zero());
        if let Some(scales) = value_scales {
            for (score, &scale) in scores.iter_mut().zip(scales) {
                let weight = math::exp(*score - row_max);
                block_sum = block_sum + weight;
                // A hidden key's scale may be NaN.
                *score = score.if_below(V::splat(f32::MIN), V::zero(), weight * scale);
            }
        } else {
            for score in scores {
                *score = math::exp(*score - row_max);
                block_sum = block_sum + *score;
            }
        }
        *sum = *sum + block_sum;
    }

    /// [`carry`] into `totals`, or with `last` [`end_carry`] from them.
    #[inline(always)]
    pub fn carry(&mut self, totals: &mut Self, last: bool) {
        let outputs =
            self.outputs.chunks_mut(self.vectors).zip(totals.outputs.chunks_mut(self.vectors));
        for (row, (output, total)) in outputs.enumerate() {
            let shrink = math::exp(V::splat(totals.row_maxima[row] - self.row_maxima[row]));
            totals.row_maxima[row] = self.row_maxima[row];
            for (total, recent) in
                [(total, output), (from_mut(&mut totals.sums[row]), from_mut(&mut self.sums[row]))]
            {
                if last { end_carry(total, shrink, recent) } else { carry(total, shrink, recent) }
            }
        }
    }
}
