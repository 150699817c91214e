//! Sets aside for FMA the rows whose products would lose digits on AMX, which flushes planes below
//! 1e-38. A row is judged by its own operands and the keys that have weight in it, so no other key
//! changes its bits.

use std::ops::Range;

use super::mainloop::{Chunk, blocks};
use super::softmax::RowTerms;
use super::{Backward, Worker};
use crate::cpu::prefill::BLOCK;
use crate::cpu::sequence::Task;
use crate::dtype::DType;

/// As in prefill. A smaller element has lost planes, and a larger one brings to size what the other
/// side has lost.
const ELEMENTS: Range<f32> = 1e-28..1e28;
/// dQ and dK are products of a weight, a row's `dP - delta`, and a key or the query. Without the
/// weight, one of this size leaves the last planes a factor of 1e9 for it.
const LEAST_PRODUCT: f32 = 1e-24;
/// A key whose elements are all smaller is tiny. Any other leaves the rest of that product to dP.
const LEAST_KEY: f32 = 1e-6;
/// So far below the log-sum-exp, a logit's weight is 0.
const WEIGHTLESS: f32 = -89.0;

impl Worker<'_, '_> {
    /// Judges these rows of the task, whose O and dO are staged, by those and by their Q.
    #[inline(never)]
    pub(super) fn set_aside_tiny_rows(
        &mut self,
        task: &Task,
        rows: Range<usize>,
        terms: &mut [RowTerms],
    ) {
        let Backward { problem, vectors, key_vectors, value_vectors, .. } = *self.backward;
        let [first, second] = &mut self.buffers.staging;
        let outs = vectors.magnitudes([rows.len(), value_vectors], first);
        let grad_outs = vectors.magnitudes([rows.len(), value_vectors], second);
        vectors.widen(&problem.forward.q.values, task, rows.clone(), problem.forward.scale, first);
        let queries = vectors.magnitudes([rows.len(), key_vectors], first);
        // Zeros have no digits to lose.
        let is_below = |size: f32, limit: f32| size > 0.0 && size < limit;
        for (row, terms) in terms.iter_mut().enumerate() {
            let operands = [outs[row], grad_outs[row], queries[row]];
            let [out, grad_out, query] = operands.map(|[_, largest]| largest);
            let gradient = (out * grad_out).max(terms.delta.abs());
            if operands.iter().any(|&[least, most]| least < ELEMENTS.start || most > ELEMENTS.end)
                || is_below(gradient, LEAST_PRODUCT / LEAST_KEY)
                || is_below(gradient * query, LEAST_PRODUCT)
            {
                terms.set_aside();
            }
        }
    }

    /// Usual keys answer at their first element.
    #[inline(never)]
    pub(super) fn set_aside_rows_of_tiny_keys(&mut self, chunk: &mut Chunk) {
        let task @ Task { sequence, heads, .. } = chunk.task;
        let k = &sequence.problem.k.values;
        for block in blocks(task, &chunk.keys, sequence.keys()) {
            let mut tiny = [false; BLOCK];
            let keys = chunk.keys.part(block.clone());
            keys.for_each(sequence, k, heads.start, |nth, _, row| {
                tiny[nth] = match k.dtype {
                    DType::F32 => is_tiny::<4>(row),
                    DType::Bf16 => is_tiny::<2>(row),
                    _ => false,
                };
            });
            if tiny != [false; BLOCK] {
                self.set_aside_rows_that_weigh(chunk, block, &tiny);
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn set_aside_rows_that_weigh(&mut self, chunk: &mut Chunk, block: Range<usize>, tiny: &[bool]) {
        let (Backward { lanes, panel_rows, .. }, task) = (*self.backward, chunk.task);
        let keys = &chunk.keys.part(block);
        self.load_rows(chunk);
        self.logits.begin(task, keys, chunk.selection);
        self.load_keys(task, keys);
        for panel in 0..task.rows.len().div_ceil(panel_rows) {
            let Some(tile) = self.tile(chunk, keys, panel) else { continue };
            self.find_logits(task, &tile);
            for (row, terms) in chunk.terms[tile.rows].iter_mut().enumerate() {
                let logits = self.buffers.scores[0].at([row / lanes, 0]);
                let weighs =
                    |nth: usize| logits[nth * lanes + row % lanes] - terms.shift > WEIGHTLESS;
                if tile.part.clone().any(|key| tiny[key] && weighs(key - tile.part.start)) {
                    terms.set_aside();
                }
            }
        }
    }
}

/// For a key whose elements are the high `N` bytes of an f32. One of zeros is not tiny.
fn is_tiny<const N: usize>(key: &[u8]) -> bool {
    // As integers, magnitudes keep their order.
    let size = |element: &[u8; N]| {
        let mut bytes = [0; 4];
        bytes[4 - N..].copy_from_slice(element);
        i32::from_le_bytes(bytes) & i32::MAX
    };
    let (elements, limit) = (key.as_chunks().0, LEAST_KEY.to_bits() as i32);
    size(&elements[0]) < limit && (1..limit).contains(&elements.iter().map(size).fold(0, i32::max))
}
