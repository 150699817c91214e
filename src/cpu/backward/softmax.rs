//! What the softmax's gradient needs to know of a whole row.

use std::f32::consts::LOG2_E;

use bytemuck::{Pod, Zeroable};

use super::mainloop::Chunk;
use super::{Backward, Worker};
use crate::cpu::sequence::Task;
use crate::cpu::softmax::SoftmaxState;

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
    /// dO·O, less the gradient of the log-sum-exp.
    pub delta: f32,
}

impl RowTerms {
    /// Of a row that sees no key and has no sink: every weight is 0.
    pub const BLIND: Self = Self { shift: f32::INFINITY, log2_factor: 0.0, delta: 0.0 };

    pub fn sees_keys(&self) -> bool {
        self.shift != Self::BLIND.shift
    }

    fn is_coarse(&self) -> bool {
        (COARSE_LSE..f32::INFINITY).contains(&self.shift.abs())
    }
}

impl Worker<'_, '_> {
    /// Fills in the chunk's terms, and adds its rows' shares to the gradients of the group's sinks.
    pub(super) fn find_terms(&mut self, chunk: &mut Chunk, grad_sinks: &mut [f64]) {
        let (problem, Task { sequence, heads, rows, .. }) = (self.backward.problem, chunk.task);
        let rows = || sequence.rows_at(heads.start, rows.clone()).map(|(_, at)| at);
        for (terms, at) in chunk.terms.iter_mut().zip(rows()) {
            *terms = match problem.lse.float(at) {
                f32::NEG_INFINITY => RowTerms::BLIND,
                shift => {
                    let grad_lse = problem.grad_lse.as_ref().map_or(0.0, |view| view.float(at));
                    RowTerms { shift, log2_factor: 0.0, delta: self.out_by_grad(at) - grad_lse }
                }
            };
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

    /// dO·O for one row.
    fn out_by_grad(&mut self, at: [usize; 3]) -> f32 {
        let Backward { problem, vectors, value_vectors, lanes, .. } = *self.backward;
        let (out, grad_out) =
            self.buffers.staging.at_mut([0, 0]).split_at_mut(value_vectors * lanes);
        vectors.widen(&problem.forward.out, at, 1.0, out);
        vectors.widen(&problem.grad_out, at, 1.0, grad_out);
        // Four chains, so that it vectorises.
        let mut sums = [0.0; 4];
        for (out, grad_out) in out.as_chunks::<4>().0.iter().zip(grad_out.as_chunks::<4>().0) {
            sums = std::array::from_fn(|i| sums[i] + out[i] * grad_out[i]);
        }
        sums.iter().sum()
    }

    /// Replaces each coarse log-sum-exp by a row max and a sum, from an online softmax over the
    /// logits as this kernel rounds them.
    #[cold]
    fn renormalize(&mut self, chunk: &mut Chunk) {
        let task @ Task { sequence, heads, rows, .. } = chunk.task;
        self.load_rows(chunk);
        for (row, (_, [_, q_head, _])) in sequence.rows_at(heads.start, rows.clone()).enumerate() {
            let (sink, state) = (SoftmaxState::of_logit(self.sink(q_head)), self.logits.row(row));
            (*state.row_max, *state.sum) = (sink.row_max, sink.sum);
        }
        for block in chunk.blocks() {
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
