//! A block's side of the products: K for dQ, and one chunk's sums of dK and dV.

use super::runs::{Runs, Strided};
use super::vectors::Update;
use super::{Backward, Worker};
use crate::arena::Arena;
use crate::cpu::keys::Keys;
use crate::cpu::prefill::BLOCK;
use crate::cpu::sequence::Task;

pub struct KeyGradients<'a> {
    /// K with zeros for whatever is not finite, which a hidden key's 0 in dS would not cancel.
    /// Through its logit it still reaches the rows that see it.
    pub finite_keys: Runs<'a>,
    /// A run for each vector of dK's channels and then of dV's, with that of every key.
    pub sums: Runs<'a>,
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
        let Backward { vectors, kernel, key_vectors, value_vectors, lanes, .. } = *self.backward;
        let KeyGradients { finite_keys, sums } = &mut self.buffers.key_gradients;
        let padded = keys.len().next_multiple_of(kernel.tile.keys);
        for run in 0..key_vectors + value_vectors {
            sums.run(run, padded).fill(0.0);
        }
        for key in keys.len()..padded {
            finite_keys.run(key, key_vectors).fill(0.0);
        }
        self.logits.pack(task, keys);
        let [packed, _] = self.logits.packed_from(0);
        let from = Strided { floats: packed.words, strides: [packed.row_stride / lanes, 1] };
        let to = finite_keys.across_mut([0, 0]).swapped();
        vectors.update(Update::CopyFinite, [keys.len(), key_vectors], from, to);
        self.products.begin_block(keys.len(), self.logits.packed_from(0)[1], self.buffers);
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
