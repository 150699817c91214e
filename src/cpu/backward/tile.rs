//! One panel of rows against one block of keys: its logits, P and dS, and its share of dQ.

use std::ops::Range;

use super::mainloop::Chunk;
use super::products::Half;
use super::runs::Strided;
use super::softmax::{RowTerms, cancel_sole_keys, refine_deltas};
use super::vectors::Update;
use super::{Backward, Buffers, STRIP_ROWS, Worker};
use crate::cpu::keys::Keys;
use crate::cpu::mask::{self, ABOVE_NEGLIGIBLE};
use crate::cpu::microkernels::matmul::Shape;
use crate::cpu::prefill;
use crate::cpu::sequence::Task;
use crate::dtype::DType;

/// As [`prefill::mainloop::Tile`].
pub struct Tile<'a> {
    /// Counted from the chunk's first.
    pub rows: Range<usize>,
    pub micropanels: Range<usize>,
    pub part: Range<usize>,
    /// The part's keys, without its padding.
    keys: Keys<'a>,
    bounded: bool,
    masked: bool,
}

impl Tile<'_> {
    /// Of a product with a result for each row and key.
    pub fn shape(&self, depth: usize) -> Shape {
        Shape {
            micropanels: self.micropanels.len(),
            rows: self.part.len(),
            depth,
            accumulate: false,
        }
    }
}

impl Worker<'_, '_> {
    /// What a panel sees of the block, unless the forward pass skips it or all its rows are idle.
    #[inline(never)]
    pub(super) fn tile<'k>(
        &self,
        chunk: &Chunk,
        keys: &Keys<'k>,
        panel: usize,
    ) -> Option<Tile<'k>> {
        let (Backward { kernel, lanes, panel_rows, .. }, task) = (self.backward, chunk.task);
        let rows = panel * panel_rows..task.rows.len().min((panel + 1) * panel_rows);
        if chunk.terms[rows.clone()].iter().all(RowTerms::is_idle) {
            return None;
        }
        let tokens =
            task.sequence.tokens_of(&(task.rows.start + rows.start..task.rows.start + rows.end));
        let (part, bounded) = self.logits.seen_by(tokens.clone())?;
        let coverage = |part| self.logits.coverage(task, tokens.clone(), &keys.part(part));
        let outweighed =
            || chunk.terms[rows.clone()].iter().all(|row| row.shift >= ABOVE_NEGLIGIBLE);
        let (part, masked) = mask::shown_part(part, kernel.tile.keys, &coverage, &outweighed)?;
        let keys = keys.part(part.clone());
        let micropanels = rows.start / lanes..rows.end.div_ceil(*lanes);
        Some(Tile { rows, micropanels, part, keys, bounded, masked })
    }

    /// Leaves the tile's logits among the scores.
    #[inline(never)]
    pub(super) fn find_logits(&mut self, task: &Task, tile: &Tile) {
        self.multiply(Half::Keys, tile);
        for nth in 0..tile.micropanels.len() {
            self.modify_scores(task, tile, nth);
        }
    }

    /// Readies the tile's P and dS for dV and dK, and adds to dQ and to the biases' gradients.
    #[inline(never)]
    pub(super) fn differentiate(&mut self, chunk: &mut Chunk, tile: &Tile) {
        self.multiply(Half::Keys, tile);
        self.multiply(Half::Values, tile);
        for nth in 0..tile.micropanels.len() {
            self.differentiate_micropanel(chunk, tile, nth);
        }
        self.products.add_grad_q(tile, &mut chunk.grad_q, self.buffers);
    }

    fn differentiate_micropanel(&mut self, chunk: &mut Chunk, tile: &Tile, nth: usize) {
        let Backward { problem, vectors, lanes, .. } = *self.backward;
        let (forward, task, keys) = (&problem.forward, chunk.task, tile.part.len());
        let micropanel = tile.micropanels.start + nth;
        let rows = micropanel * lanes..tile.rows.end.min((micropanel + 1) * lanes);
        let scale = |by: &[f32], to: Strided<&mut [f32]>| {
            vectors.update(Update::Multiply, [1, keys], Strided::line(by), to)
        };
        if let Some(cap) = forward.softcap {
            let Buffers { scores: [scores, _], slopes, .. } = self.buffers;
            vectors.softcap_slopes(cap, scores.run(nth, keys), slopes.run(0, keys));
        }
        self.modify_scores(task, tile, nth);

        let Buffers { scores: [scores, grad_scores], strip, slopes, factors, .. } = self.buffers;
        let (weights, gradients) = (scores.run(nth, keys), grad_scores.run(nth, keys));
        let factors = factors.run(0, keys);
        let place = [tile.part.start, rows.start % STRIP_ROWS / lanes];
        if let Some(dropout) = &forward.dropout {
            factors.fill(1.0);
            vectors.drop_out(dropout, task, micropanel, &tile.keys, factors);
            scale(factors, Strided::line(gradients));
        }
        if forward.out.dtype != DType::F32 {
            let terms = &mut chunk.terms[rows.clone()];
            if task.sequence.keys().len() <= prefill::BLOCK {
                let sums = vectors.weigh(terms, weights, gradients);
                refine_deltas(terms, sums, forward.sinks.is_some());
            } else if forward.dropout.is_some() {
                cancel_sole_keys(terms, lanes, weights, gradients);
            }
        }
        let copies =
            strip.as_mut().map(|strip| strip.each_mut().map(|runs| runs.across_mut(place)));
        vectors.differentiate(&chunk.terms[rows.clone()], weights, gradients, copies);
        if forward.dropout.is_some() {
            scale(factors, Strided::line(weights));
            if let Some([_, weights]) = strip {
                scale(factors, weights.across_mut(place));
            }
        }
        if problem.grad_mask.is_some() || problem.grad_key_scores.is_some() {
            let rows = task.rows.start + rows.start..task.rows.start + rows.end;
            self.output.add_biases(rows, &tile.keys, gradients, lanes);
        }
        // The biases are added after the cap, so its slope is no part of their gradients.
        if forward.softcap.is_some() {
            scale(slopes.at([0, 0]), Strided::line(gradients));
            if let Some([gradients, _]) = strip {
                scale(slopes.at([0, 0]), gradients.across_mut(place));
            }
        }
    }

    #[inline(never)]
    fn multiply(&mut self, half: Half, tile: &Tile) {
        let packed = self.logits.packed_from(tile.part.start)[half as usize];
        self.products.scores(half, tile, packed, self.buffers);
    }

    /// Turns the products of the tile's `nth` micropanel into logits.
    fn modify_scores(&mut self, task: &Task, tile: &Tile, nth: usize) {
        let as_in_prefill = prefill::mainloop::Tile {
            task,
            micropanels: tile.micropanels.clone(),
            part: tile.part.clone(),
            bounded: tile.bounded,
            masked: tile.masked.then_some(&tile.keys),
        };
        let scores = self.buffers.scores[0].run(nth, tile.part.len());
        self.logits.modify(&as_in_prefill, tile.micropanels.start + nth, scores);
    }
}
