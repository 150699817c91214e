//! The backward main loop: for each block of keys and each strip of a chunk's rows, dS and dQ panel
//! by panel, and then dK and dV for the whole strip.

use std::ops::Range;

use super::products::Half;
use super::runs::Runs;
use super::softmax::RowTerms;
use super::tile::Tile;
use super::{STRIP_ROWS, Worker};
use crate::cpu::keys::Keys;
use crate::cpu::prefill::BLOCK;
use crate::cpu::sequence::Task;
use crate::cpu::topk::Selection;

/// The most panels in a strip: a panel has at least two vectors of four rows.
const MAX_PANELS: usize = STRIP_ROWS / 8;

/// Rows that stay packed while the blocks of keys pass.
pub struct Chunk<'a> {
    pub task: &'a Task<'a>,
    /// All the head's keys, or under top-k those that any of the rows keeps.
    pub keys: Keys<'a>,
    pub selection: Selection<'a>,
    /// One for each row.
    pub terms: &'a mut [RowTerms],
    pub grad_q: Runs<'a>,
    pub is_loaded: bool,
}

impl Chunk<'_> {
    /// The numbers of the keys in each block that some row sees, from the last block to the first.
    pub fn blocks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let Task { sequence, rows, .. } = self.task;
        let seen = self.keys.numbers_in(sequence.visible.seen_by_any(sequence.tokens_of(rows)));
        let blocks = (seen.start / BLOCK..seen.end.div_ceil(BLOCK)).rev();
        blocks.map(move |block| block * BLOCK..seen.end.min((block + 1) * BLOCK))
    }
}

impl Worker<'_, '_> {
    pub(super) fn mainloop(&mut self, chunk: &mut Chunk, grad_kv: &mut [f32]) {
        let (task, per_strip) = (chunk.task, STRIP_ROWS / self.backward.panel_rows);
        let panels = task.rows.len().div_ceil(self.backward.panel_rows);
        let own = chunk.keys.numbers_in(self.cell.keys.clone());
        for block in chunk.blocks().filter(|block| own.contains(&block.start)) {
            let (keys, mut is_loaded) = (&chunk.keys.part(block), false);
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
                if !std::mem::replace(&mut is_loaded, true) {
                    self.load_rows(chunk);
                    self.load_keys(task, keys);
                }
                for (panel, tile) in tiles.iter().enumerate() {
                    self.clear_beside(panel, tile.as_ref(), &part);
                    if let Some(tile) = tile {
                        self.differentiate(chunk, tile);
                    }
                }
                for half in [Half::Keys, Half::Values] {
                    self.products.add_grad_kv(half, part.clone(), rows.clone(), self.buffers);
                }
            }
            if is_loaded {
                self.finish_keys(keys, grad_kv);
            }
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
