//! A chunk's way in, as Q and dO, and its way out, as dQ.

use super::mainloop::Chunk;
use super::products::Half;
use super::runs::Strided;
use super::{Backward, STAGED_ROWS, Worker};

impl Worker<'_, '_> {
    /// Reads the chunk's rows, unless they are here already. Spare lanes, and rows that see no key,
    /// are zeros whatever the tensors hold.
    #[inline(never)]
    pub(super) fn load_rows(&mut self, chunk: &mut Chunk) {
        if std::mem::replace(&mut chunk.is_loaded, true) {
            return;
        }
        let (backward @ Backward { problem, vectors, lanes, .. }, task) =
            (self.backward, chunk.task);
        let (q, staged) = (&problem.forward.q.values, &mut self.buffers.staging[0]);
        let inputs = [(q, problem.forward.scale), (&problem.grad_out, 1.0)];
        for (half, (view, factor)) in Half::BOTH.into_iter().zip(inputs) {
            for (nth, terms) in chunk.terms.chunks(STAGED_ROWS).enumerate() {
                let (first, padded) = (nth * STAGED_ROWS, terms.len().next_multiple_of(*lanes));
                vectors.widen(view, task, first..first + terms.len(), factor, staged);
                for row in 0..padded {
                    if !terms.get(row).is_some_and(|terms| terms.sees_keys()) {
                        staged.run(row, backward.vectors_of(half)).fill(0.0);
                    }
                }
                self.products.load_rows(half, first..first + padded, staged);
            }
        }
        self.logits.load_rows(task, chunk.selection);
    }

    pub(super) fn write_grad_q(&mut self, chunk: &Chunk) {
        let Backward { vectors, lanes, key_vectors, .. } = *self.backward;
        let (staging, rows) = (&mut self.buffers.staging[0], &chunk.task.rows);
        for (micropanel, first) in rows.clone().step_by(lanes).enumerate() {
            let from = Strided { floats: chunk.grad_q.at([micropanel, 0]), strides: [lanes, 1] };
            vectors.transpose(key_vectors, from, staging.across_mut([0, 0]));
            self.output.write_queries(first..rows.end.min(first + lanes), staging);
        }
    }
}
