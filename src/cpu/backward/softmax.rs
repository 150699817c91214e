//! What the softmax's gradient needs to know of a whole row.

use std::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};

use super::mainloop::{Chunk, blocks};
use super::{STAGED_ROWS, Worker};
use crate::cpu::sequence::Task;
use crate::cpu::softmax::SoftmaxState;
use crate::simd::MAX_LANES;

/// Below this size, the rounding of a log-sum-exp changes a weight by less than 4e-6. Beside a
/// mask's lowest value it loses the sum altogether.
const COARSE_LSE: f32 = 128.0;

/// The `log2_factor` of a row in the pass that it sits out, which makes its P and dS zeros.
const IDLE: f32 = f32::NEG_INFINITY;

/// A key's weight in the row is `e^(logit - shift) * 2^log2_factor`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RowTerms {
    /// The log-sum-exp, unless that is coarse.
    pub shift: f32,
    pub log2_factor: f32,
    /// That factor in the chunk's other pass. A row takes part in one of the two.
    other_log2_factor: f32,
    pub out_by_grad: f32,
    /// That dO·O, less the gradient of the log-sum-exp.
    pub delta: f32,
}

impl RowTerms {
    /// Of a row that sees no key and has no sink: every weight is 0.
    pub const BLIND: Self = Self {
        shift: f32::INFINITY,
        log2_factor: 0.0,
        other_log2_factor: IDLE,
        out_by_grad: 0.0,
        delta: 0.0,
    };

    pub fn sees_keys(&self) -> bool {
        self.shift != Self::BLIND.shift
    }

    pub fn is_idle(&self) -> bool {
        self.log2_factor == IDLE
    }

    pub fn is_in_other_pass(&self) -> bool {
        self.other_log2_factor != IDLE
    }

    pub fn switch_pass(&mut self) {
        std::mem::swap(&mut self.log2_factor, &mut self.other_log2_factor);
    }

    /// Leaves the row to the other pass, unless it has no weights.
    pub fn set_aside(&mut self) {
        if self.sees_keys() && !self.is_idle() {
            self.switch_pass();
        }
    }

    fn is_coarse(&self) -> bool {
        !self.is_idle() && (COARSE_LSE..f32::INFINITY).contains(&self.shift.abs())
    }
}

/// Takes dO·O from the sums of P and of P ∘ dP over all of each row's keys, where a 16-bit output has
/// lost the digits that a row of few keys needs. Beside a sink, the weights do not add up to 1.
#[inline(never)]
pub fn refine_deltas(
    terms: &mut [RowTerms],
    [weights, products]: [[f32; MAX_LANES]; 2],
    has_sinks: bool,
) {
    for ((terms, weight), product) in terms.iter_mut().zip(weights).zip(products) {
        if terms.is_idle() {
            continue;
        }
        let exact = if has_sinks || weight == 0.0 { product } else { product / weight };
        terms.delta = exact + (terms.delta - terms.out_by_grad);
        terms.out_by_grad = exact;
    }
}

/// Makes dO·O the dP of each key that has all but 2^-11 of its row's weight, as it is to within the
/// rounding of a 16-bit output. Dropout's factor makes even a single value round there, and the
/// difference would be all of the row's dS.
#[inline(never)]
pub fn cancel_sole_keys(terms: &[RowTerms], lanes: usize, logits: &[f32], gradients: &mut [f32]) {
    let [mut shifts, mut limits, mut products] = [[f32::INFINITY; MAX_LANES]; 3];
    for (lane, terms) in terms.iter().enumerate() {
        (shifts[lane], products[lane]) = (terms.shift, terms.out_by_grad);
        limits[lane] = -1.0 / 2048.0 - terms.log2_factor / LOG2_E;
    }
    for (logits, gradients) in logits.chunks_exact(lanes).zip(gradients.chunks_exact_mut(lanes)) {
        for (lane, (logit, gradient)) in logits.iter().zip(gradients).enumerate().take(MAX_LANES) {
            *gradient =
                if logit - shifts[lane] >= limits[lane] { products[lane] } else { *gradient };
        }
    }
}

impl Worker<'_, '_> {
    /// Fills in the chunk's terms, and chooses each row's pass.
    #[inline(never)]
    pub(super) fn find_terms(&mut self, chunk: &mut Chunk) {
        let (problem, Task { sequence, heads, rows, .. }) = (self.backward.problem, chunk.task);
        let (vectors, splits) = (self.backward.vectors, self.backward.splits());
        let mut places = sequence.rows_at(heads.start, rows.clone()).map(|(_, at)| at);
        for (nth, terms) in chunk.terms.chunks_mut(STAGED_ROWS).enumerate() {
            let staged = nth * STAGED_ROWS..nth * STAGED_ROWS + terms.len();
            let [out, grad_out] = &mut self.buffers.staging;
            vectors.widen(&problem.forward.out, chunk.task, staged.clone(), 1.0, out);
            vectors.widen(&problem.grad_out, chunk.task, staged.clone(), 1.0, grad_out);
            let dots = vectors.dots([terms.len(), self.backward.value_vectors], out, grad_out);
            for ((terms, dot), at) in terms.iter_mut().zip(dots).zip(&mut places) {
                let grad_lse = problem.grad_lse.as_ref().map_or(0.0, |view| view.float(at));
                *terms = match problem.lse.float(at) {
                    f32::NEG_INFINITY => RowTerms::BLIND,
                    shift => RowTerms {
                        shift,
                        out_by_grad: dot,
                        delta: dot - grad_lse,
                        ..RowTerms::BLIND
                    },
                };
            }
            if splits {
                self.set_aside_tiny_rows(chunk.task, staged, terms);
            }
        }
        if splits {
            self.set_aside_rows_of_tiny_keys(chunk);
        }
    }

    /// Mends the coarse terms of this pass's rows, and adds those rows' shares to the gradients of
    /// the group's sinks.
    #[inline(never)]
    pub(super) fn finish_terms(&mut self, chunk: &mut Chunk, grad_sinks: &mut [f64]) {
        let (problem, Task { sequence, heads, rows, .. }) = (self.backward.problem, chunk.task);
        if chunk.terms.iter().any(RowTerms::is_coarse) {
            self.renormalize(chunk);
        }
        if problem.grad_sinks.is_some() {
            let rows = sequence.rows_at(heads.start, rows.clone());
            for (terms, (_, [_, q_head, _])) in chunk.terms.iter().zip(rows) {
                let weight = (self.sink(q_head) - terms.shift + terms.log2_factor / LOG2_E).exp();
                grad_sinks[q_head % sequence.group] -= f64::from(weight * terms.delta);
            }
        }
    }

    #[inline(never)]
    fn sink(&self, q_head: usize) -> f32 {
        let sinks = self.backward.problem.forward.sinks.as_ref();
        sinks.map_or(f32::NEG_INFINITY, |sinks| sinks.float([q_head]))
    }

    /// Replaces each coarse log-sum-exp by a row max and a sum, from an online softmax over the
    /// logits as this kernel rounds them.
    #[cold]
    #[inline(never)]
    fn renormalize(&mut self, chunk: &mut Chunk) {
        let task @ Task { sequence, heads, rows, .. } = chunk.task;
        self.load_rows(chunk);
        for (row, (_, [_, q_head, _])) in sequence.rows_at(heads.start, rows.clone()).enumerate() {
            let (sink, state) = (SoftmaxState::of_logit(self.sink(q_head)), self.logits.row(row));
            (*state.row_max, *state.sum) = (sink.row_max, sink.sum);
        }
        for block in blocks(task, &chunk.keys, sequence.keys()) {
            let keys = &chunk.keys.part(block);
            self.logits.begin(task, keys, chunk.selection);
            self.load_keys(task, keys);
            for (panel, terms) in chunk.terms.chunks(self.backward.panel_rows).enumerate() {
                if terms.iter().any(RowTerms::is_coarse)
                    && let Some(tile) = self.tile(chunk, keys, panel)
                {
                    self.find_logits(task, &tile);
                    for (nth, micropanel) in tile.micropanels.enumerate() {
                        let logits = self.buffers.scores[0].run(nth, tile.part.len());
                        self.logits.softmax_step(micropanel, logits);
                    }
                }
            }
        }
        for (row, terms) in
            chunk.terms.iter_mut().enumerate().filter(|(_, terms)| terms.is_coarse())
        {
            let state = self.logits.row(row);
            (terms.shift, terms.log2_factor) = (*state.row_max, -state.sum.ln() * LOG2_E);
        }
    }
}
