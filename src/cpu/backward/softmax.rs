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

/// A key's weight in the row is `e^(logit - shift) * 2^log2_factor`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RowTerms {
    /// The log-sum-exp, unless that is coarse.
    pub shift: f32,
    pub log2_factor: f32,
    pub out_by_grad: f32,
    /// That dO·O, less the gradient of the log-sum-exp.
    pub delta: f32,
}

impl RowTerms {
    /// Of a row that sees no key and has no sink: every weight is 0.
    pub const BLIND: Self =
        Self { shift: f32::INFINITY, log2_factor: 0.0, out_by_grad: 0.0, delta: 0.0 };

    pub fn sees_keys(&self) -> bool {
        self.shift != Self::BLIND.shift
    }

    fn is_coarse(&self) -> bool {
        (COARSE_LSE..f32::INFINITY).contains(&self.shift.abs())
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
    /// Fills in the chunk's terms, and adds its rows' shares to the gradients of the group's sinks.
    #[inline(never)]
    pub(super) fn find_terms(&mut self, chunk: &mut Chunk, grad_sinks: &mut [f64]) {
        let (problem, Task { sequence, heads, rows, .. }) = (self.backward.problem, chunk.task);
        let rows = || sequence.rows_at(heads.start, rows.clone()).map(|(_, at)| at);
        let (vectors, [out, grad_out]) = (self.backward.vectors, &mut self.buffers.staging);
        let mut places = rows();
        for (nth, terms) in chunk.terms.chunks_mut(STAGED_ROWS).enumerate() {
            let staged = nth * STAGED_ROWS..nth * STAGED_ROWS + terms.len();
            vectors.widen(&problem.forward.out, chunk.task, staged.clone(), 1.0, out);
            vectors.widen(&problem.grad_out, chunk.task, staged, 1.0, grad_out);
            let dots = vectors.dots([terms.len(), self.backward.value_vectors], out, grad_out);
            for ((terms, dot), at) in terms.iter_mut().zip(dots).zip(&mut places) {
                let grad_lse = problem.grad_lse.as_ref().map_or(0.0, |view| view.float(at));
                *terms = match problem.lse.float(at) {
                    f32::NEG_INFINITY => RowTerms::BLIND,
                    shift => RowTerms {
                        shift,
                        log2_factor: 0.0,
                        out_by_grad: dot,
                        delta: dot - grad_lse,
                    },
                };
            }
        }
        if chunk.terms.iter().any(RowTerms::is_coarse) {
            self.renormalize(chunk);
        }
        if problem.grad_sinks.is_some() {
            for (terms, [_, q_head, _]) in chunk.terms.iter().zip(rows()) {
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
                    self.softmax_step(task, &tile);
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
