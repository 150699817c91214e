//! A block's side of the products: K for dQ, and one chunk's sums of dK and dV.

use std::ops::Range;

use super::runs::{Runs, Strided};
use super::vectors::Update;
use super::{Backward, Buffers, STRIP_ROWS, Worker};
use crate::arena::Arena;
use crate::cpu::keys::Keys;
use crate::cpu::microkernels::matmul::Shape;
use crate::cpu::prefill::BLOCK;
use crate::cpu::sequence::Task;

pub struct KeyGradients<'a> {
    /// K with zeros for whatever is not finite, which a hidden key's 0 in dS would not cancel.
    /// Through its logit it still reaches the rows that see it.
    pub finite_keys: Runs<'a>,
    /// A run for each vector of dK's channels and then of dV's, with that of every key.
    sums: Runs<'a>,
}

impl<'a> KeyGradients<'a> {
    pub(super) fn new(backward: &Backward, arena: &mut Arena<'a>) -> Self {
        let Backward { key_vectors, value_vectors, channels, lanes, .. } = *backward;
        Self {
            finite_keys: Runs::new(BLOCK, channels / lanes, lanes, arena),
            sums: Runs::new(key_vectors + value_vectors, BLOCK, lanes, arena),
        }
    }
}

impl Worker<'_, '_> {
    /// Reads a block, and starts its sums.
    pub(super) fn load_keys(&mut self, task: &Task, keys: &Keys) {
        let Backward { vectors, key_vectors, lanes, .. } = *self.backward;
        let KeyGradients { finite_keys, sums } = &mut self.buffers.key_gradients;
        sums.at_mut([0, 0]).fill(0.0);
        finite_keys.at_mut([keys.len(), 0]).fill(0.0);
        self.logits.pack(task, keys);
        let [packed, _] = self.logits.packed_from(0);
        let from = Strided { floats: packed.words, strides: [packed.row_stride / lanes, 1] };
        let to = finite_keys.across_mut([0, 0]).swapped();
        vectors.update(Update::CopyFinite, [keys.len(), key_vectors], from, to);
    }

    /// `dK += dSᵀ·Q` and `dV += Pᵀ·dO`, for a part of the block and some rows of the strip.
    pub(super) fn add_key_gradients(&mut self, part: Range<usize>, rows: Range<usize>) {
        let Backward { vectors, key_vectors, lanes, panel_rows, .. } = *self.backward;
        let Buffers { queries, grad_out, strip: [weights, grad_scores], key_gradients, .. } =
            self.buffers;
        let (width, place) = (panel_rows / lanes, [part.start, rows.start % STRIP_ROWS / lanes]);
        for (scores, operand, first) in
            [(grad_scores, queries, 0), (weights, grad_out, key_vectors)]
        {
            for column in (0..operand.vectors).step_by(width) {
                let micropanels = width.min(operand.vectors - column);
                vectors.multiply(
                    Shape { micropanels, rows: part.len(), depth: rows.len(), accumulate: true },
                    scores.rows(place),
                    operand.columns.micropanels([column, rows.start]),
                    key_gradients.sums.micropanels_mut([first + column, part.start]),
                );
            }
        }
    }

    /// Adds the block's sums to `totals`, which have a row for each of the cell's keys.
    pub(super) fn finish_keys(&mut self, keys: &Keys, totals: &mut [f32]) {
        let (backward, sums) = (self.backward, &self.buffers.key_gradients.sums);
        let row = backward.key_vectors + backward.value_vectors;
        // A span's rows are neighbours, and go in one call.
        let run = if matches!(keys, Keys::Span(_)) { keys.len() } else { 1 };
        for nth in (0..keys.len()).step_by(run) {
            let first = (keys.position(nth) - self.cell.keys.start) * backward.sums_per_key();
            let to = Strided { floats: &mut totals[first..], strides: [row, 1] };
            backward.vectors.update(Update::Add, [run, row], sums.across([0, nth]), to);
        }
    }
}
