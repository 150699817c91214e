//! A chunk's Q and dO, laid out for the products, and dQ's way out.

use super::mainloop::Chunk;
use super::runs::{Runs, Strided};
use super::vectors::Update;
use super::{Backward, Buffers, Worker};
use crate::arena::Arena;
use crate::cpu::sequence::Task;
use crate::cpu::topk::Selection;
use crate::view::View;

/// Q or dO, in the two layouts that its two products take.
pub struct Operand<'a> {
    /// For S or dP: a run for each micropanel, with a vector for each channel.
    pub transposed: Runs<'a>,
    /// For dK or dV: a run for each vector of channels, with that of every row.
    pub columns: Runs<'a>,
    pub vectors: usize,
}

impl<'a> Operand<'a> {
    pub(super) fn new(backward: &Backward, vectors: usize, arena: &mut Arena<'a>) -> Self {
        let Backward { lanes, chunk_rows, .. } = *backward;
        Self {
            transposed: Runs::new(chunk_rows / lanes, vectors * lanes, lanes, arena),
            columns: Runs::new(vectors, chunk_rows, lanes, arena),
            vectors,
        }
    }

    /// Spare lanes, and rows that see no key, are zeros whatever `view` holds.
    #[inline(never)]
    fn load(
        &mut self,
        &Backward { vectors, lanes, .. }: &Backward,
        Chunk { task, terms, .. }: &Chunk,
        (view, factor, to_columns): (&View, f32, Update),
        staging: &mut Runs,
    ) {
        let mut rows = task.sequence.rows_at(task.heads.start, task.rows.clone()).zip(terms.iter());
        for micropanel in 0..terms.len().div_ceil(lanes) {
            for lane in 0..lanes {
                let to = staging.run(lane, self.vectors);
                match rows.next().filter(|(_, terms)| terms.sees_keys()) {
                    Some(((_, at), _)) => vectors.widen(view, at, factor, to),
                    None => to.fill(0.0),
                }
            }
            let to =
                Strided { floats: self.transposed.at_mut([micropanel, 0]), strides: [lanes, 1] };
            vectors.transpose(self.vectors, staging.across([0, 0]), to);
            let to = self.columns.across_mut([0, micropanel * lanes]).swapped();
            vectors.update(to_columns, [self.vectors, lanes], staging.across([0, 0]), to);
        }
    }
}

impl Worker<'_, '_> {
    /// Reads the chunk's rows, unless they are here already.
    #[inline(never)]
    pub(super) fn load_rows(&mut self, chunk: &mut Chunk) {
        if std::mem::replace(&mut chunk.is_loaded, true) {
            return;
        }
        let (backward, problem) = (self.backward, self.backward.problem);
        let Buffers { operands: [queries, grad_out], staging, .. } = self.buffers;
        // A hidden key's 0 in dS would not cancel a NaN in Q. Through the logits, that NaN still
        // reaches the keys that its row sees.
        let q = (&problem.forward.q.values, problem.forward.scale, Update::CopyFinite);
        queries.load(backward, chunk, q, staging);
        grad_out.load(backward, chunk, (&problem.grad_out, 1.0, Update::Copy), staging);
        self.products.begin_chunk(chunk.terms.len(), self.buffers);
        let Task { sequence, rows, heads, .. } = chunk.task;
        let first_token = sequence.tokens_of(rows).start;
        for (row, (token, _)) in sequence.rows_at(heads.start, rows.clone()).enumerate() {
            let state = self.logits.row(row);
            *state.token = (token - first_token) as f32;
            if let Selection::Thresholds { of_rows, .. } = chunk.selection {
                *state.threshold = of_rows[row];
            }
        }
    }

    pub(super) fn write_grad_q(&mut self, chunk: &Chunk) {
        let Backward { vectors, lanes, key_vectors, .. } = *self.backward;
        let (staging, mut rows) = (&mut self.buffers.staging, chunk.task.rows.clone());
        for micropanel in 0..chunk.terms.len().div_ceil(lanes) {
            let from = Strided { floats: chunk.grad_q.at([micropanel, 0]), strides: [lanes, 1] };
            vectors.transpose(key_vectors, from, staging.across_mut([0, 0]));
            for (lane, row) in (0..lanes).zip(&mut rows) {
                self.output.write_query(row, staging.run(lane, key_vectors));
            }
        }
    }
}
