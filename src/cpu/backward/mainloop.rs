//! The backward main loop: for each block of keys and each strip of a chunk's rows, dS and dQ panel
//! by panel, and then dK and dV for the whole strip.

use std::ops::Range;

use super::products::Half;
use super::runs::{Runs, Strided};
use super::softmax::RowTerms;
use super::tile::Tile;
use super::vectors::Update;
use super::{Backward, STRIP_ROWS, Worker};
use crate::cpu::keys::Keys;
use crate::cpu::microkernels::matmul::Shape;
use crate::cpu::prefill::BLOCK;
use crate::cpu::sequence::Task;
use crate::cpu::topk::Selection;
use crate::visibility::intersect;

/// The most panels in a strip: a panel has at least two vectors of four rows.
const MAX_PANELS: usize = STRIP_ROWS / 8;

/// Rows that stay packed while the blocks of keys pass.
pub struct Chunk<'a> {
    pub task: &'a Task<'a>,
    /// The rows that this thread will probably take afterwards, and their first block.
    pub next: Option<&'a (Task<'a>, Keys<'a>)>,
    /// All the head's keys, or under top-k those that any of the rows keeps.
    pub keys: Keys<'a>,
    pub selection: Selection<'a>,
    /// One for each row.
    pub terms: &'a mut [RowTerms],
    pub grad_q: Runs<'a>,
    pub is_loaded: bool,
}

/// The numbers of the `keys` in each block where some row sees one of `positions`, from
/// the last block to the first.
#[inline(never)]
pub fn blocks(
    Task { sequence, rows, .. }: &Task,
    keys: &Keys,
    positions: Range<usize>,
) -> impl ExactSizeIterator<Item = Range<usize>> + Clone + use<> {
    let seen = sequence.visible.seen_by_any(sequence.tokens_of(rows));
    let seen = keys.numbers_in(intersect(&seen, &positions));
    let blocks = (seen.start / BLOCK..seen.end.div_ceil(BLOCK)).rev();
    blocks.map(move |block| block * BLOCK..seen.end.min((block + 1) * BLOCK))
}

impl Worker<'_, '_> {
    #[inline(never)]
    pub(super) fn mainloop(&mut self, chunk: &mut Chunk, grad_kv: &mut [f32]) {
        let (task, per_strip) = (chunk.task, STRIP_ROWS / self.backward.panel_rows);
        let panels = task.rows.len().div_ceil(self.backward.panel_rows);
        let blocks = blocks(task, &chunk.keys, self.cell.keys.clone());
        for (nth, block) in blocks.clone().enumerate() {
            let (keys, mut is_loaded) = (&chunk.keys.part(block), false);
            let following = blocks.clone().nth(nth + 1).map(|block| chunk.keys.part(block));
            self.plan_prefetches(chunk, [nth, blocks.len()], keys, following);
            self.logits.begin(task, keys, chunk.selection);
            for first in (0..panels).step_by(per_strip) {
                let tiles = &mut [const { None }; MAX_PANELS][..per_strip.min(panels - first)];
                for (panel, tile) in (first..).zip(tiles.iter_mut()) {
                    *tile = self.tile(chunk, keys, panel);
                }
                let extents =
                    tiles.iter().flatten().map(|tile| (tile.part.clone(), tile.rows.clone()));
                let Some((part, rows)) = extents.reduce(|a, b| (hull(a.0, b.0), hull(a.1, b.1)))
                else {
                    continue;
                };
                let mut accumulate = std::mem::replace(&mut is_loaded, true);
                if !accumulate {
                    self.load_rows(chunk);
                    self.load_keys(task, keys);
                    accumulate = part.start > 0 || part.end < keys.len();
                    if accumulate {
                        self.clear_sums(keys.len());
                    }
                }
                for (panel, tile) in tiles.iter().enumerate() {
                    self.clear_beside(panel, tile.as_ref(), &part);
                    if let Some(tile) = tile {
                        self.differentiate(chunk, tile);
                    }
                }
                for half in Half::BOTH {
                    let micropanels = self.backward.vectors_of(half);
                    let shape =
                        Shape { micropanels, rows: part.len(), depth: rows.len(), accumulate };
                    self.products.add_grad_kv(half, shape, [part.start, rows.start], self.buffers);
                }
            }
            if is_loaded {
                self.finish_keys(keys, grad_kv);
            }
        }
    }

    pub(super) fn load_keys(&mut self, task: &Task, keys: &Keys) {
        self.logits.pack(task, keys);
        self.products.load_keys(keys.len(), self.logits.packed_from(0));
    }

    fn clear_sums(&mut self, keys: usize) {
        let Backward { kernel, key_vectors, value_vectors, .. } = self.backward;
        for run in 0..key_vectors + value_vectors {
            self.buffers.sums.run(run, keys.next_multiple_of(kernel.tile.keys)).fill(0.0);
        }
    }

    /// Adds the block's sums to `totals`, which have a row for each of the cell's keys.
    fn finish_keys(&mut self, keys: &Keys, totals: &mut [f32]) {
        let (backward, sums) = (self.backward, &self.buffers.sums);
        let row = backward.key_vectors + backward.value_vectors;
        // A span's rows are neighbours, and go in one call.
        let run = if matches!(keys, Keys::Span(_)) { keys.len() } else { 1 };
        for nth in (0..keys.len()).step_by(run) {
            let first = (keys.position(nth) - self.cell.keys.start) * backward.sums_per_key();
            let to = Strided { floats: &mut totals[first..], strides: [row, 1] };
            backward.vectors.update(Update::Add, [run, row], sums.across([0, nth]), to);
        }
    }

    /// Gives a panel of the strip zeros for the keys of `part` that its tile lacks.
    fn clear_beside(&mut self, panel: usize, tile: Option<&Tile>, part: &Range<usize>) {
        let (rows, own) =
            (self.backward.panel_rows, tile.map_or(part.end..part.end, |tile| tile.part.clone()));
        for key in (part.start..own.start).chain(own.end..part.end) {
            for strip in self.buffers.strip.iter_mut().flatten() {
                strip.at_mut([key, 0])[panel * rows..][..rows].fill(0.0);
            }
        }
    }
}

fn hull(a: Range<usize>, b: Range<usize>) -> Range<usize> {
    a.start.min(b.start)..a.end.max(b.end)
}
