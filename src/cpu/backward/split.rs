//! The five products on AMX. Each operand is split into planes of bf16 once, when it is loaded or
//! computed.
//!
//! A row's dS sums to 0, so S, dP and dQ are exact in f32: an error in any of them would reach dQ
//! times the keys' common offset. S also rounds as in the forward pass. Nothing cancels like that in
//! dK and dV, which take half as many terms.

use std::ops::Range;

use super::products::{Half, Products};
use super::runs::Runs;
use super::tile::Tile;
use super::{Backward, Buffers, STRIP_ROWS};
use crate::arena::Arena;
use crate::cpu::microkernels::amx_split::{self, DEPTH, Lanes, Planes, Source};
use crate::cpu::microkernels::matmul::{Shape, Words};
use crate::cpu::prefill::BLOCK;
use crate::dtype::DType;
use crate::simd::amx::{Amx, SIDE, Tiles};
use crate::simd::planes;

/// The arrays have an element for each [`Half`].
pub(super) struct Split<'a, 's> {
    backward: &'a Backward<'a>,
    tiles: Tiles,
    /// The chunk's Q and dO: for S and dP, and for dK and dV.
    micropanels: [Planes<'s>; 2],
    columns: [Planes<'s>; 2],
    /// The block's K and V, and its K with a row for each channel.
    keys: [Planes<'s>; 2],
    channels: Planes<'s>,
    /// A tile's dS as micropanels, and its dS or P with a row for each key.
    grad_scores: Planes<'s>,
    strip: Planes<'s>,
}

impl<'a, 's> Split<'a, 's> {
    pub fn new(backward: &'a Backward, amx: Amx, arena: &mut Arena<'s>) -> Self {
        assert!(backward.lanes == SIDE && backward.panel_rows == STRIP_ROWS);
        let (rows, rounded) = (backward.chunk_rows, planes::Split::Rounded);
        // Two planes are far more than a 16-bit gradient keeps.
        let is_f32 = backward.problem.forward.out.dtype == DType::F32;
        let exact = if is_f32 { planes::Split::Exact } else { rounded };
        let mut new = |split, lanes, count: usize, depth| {
            Planes::new(split, lanes, [count.div_ceil(SIDE), depth], arena)
        };
        let [keys, values] = Half::BOTH.map(|half| backward.head_size(half));
        Self {
            backward,
            tiles: amx.configure(),
            micropanels: [keys, values].map(|size| new(exact, Lanes::Group, rows, size)),
            columns: [keys, values].map(|size| new(rounded, Lanes::Group, size, rows)),
            keys: [keys, values].map(|size| new(exact, Lanes::Steps, BLOCK, size)),
            channels: new(exact, Lanes::Steps, backward.channels, BLOCK),
            grad_scores: new(exact, Lanes::Group, STRIP_ROWS, BLOCK),
            strip: new(rounded, Lanes::Steps, BLOCK, STRIP_ROWS),
        }
    }
}

impl Runs<'_> {
    /// As a matrix with a line for each run.
    fn by_run(&self, lanes: Lanes) -> Source<'_> {
        let runs = self.across([0, 0]).swapped();
        Source::new(runs.floats, runs.strides, lanes)
    }

    /// As a matrix with a line for each vector of a run.
    fn by_vector(&self, lanes: Lanes) -> Source<'_> {
        let runs = self.across([0, 0]);
        Source::new(runs.floats, runs.strides, lanes)
    }
}

impl Products for Split<'_, '_> {
    fn load_rows(&mut self, half: Half, rows: Range<usize>, staged: &Runs) {
        let (nth, size, tiles) = (half as usize, self.backward.head_size(half), &self.tiles);
        let (place, groups) = ([rows.start / SIDE, 0], rows.len() / SIDE);
        self.micropanels[nth].fill(tiles, place, [groups, size], staged.by_run(Lanes::Steps));
        let from = Source { finite: half == Half::Keys, ..staged.by_run(Lanes::Group) };
        self.columns[nth].fill(tiles, [0, rows.start], [size.div_ceil(SIDE), rows.len()], from);
    }

    fn load_keys(&mut self, keys: usize, packed: [Words; 2]) {
        let (groups, tiles) = (keys.next_multiple_of(DEPTH) / SIDE, &self.tiles);
        for (half, planes) in Half::BOTH.into_iter().zip(&mut self.keys) {
            let size = [groups, self.backward.head_size(half)];
            planes.fill(tiles, [0, 0], size, packed[half as usize].into());
        }
        // A group of padding gives padding alone, so it may hold anything.
        let from = Source { lanes: Lanes::Group, finite: true, ..packed[0].into() };
        self.channels.fill(tiles, [0, 0], [self.backward.key_vectors, keys], from);
    }

    fn scores(&mut self, half: Half, tile: &Tile, _: Words, buffers: &mut Buffers) {
        let nth = half as usize;
        let keys = self.keys[nth].at([tile.part.start / SIDE, 0]);
        amx_split::multiply(
            &self.tiles,
            tile.shape(self.backward.head_size(half)),
            [keys, self.micropanels[nth].at([tile.micropanels.start, 0])],
            buffers.scores[nth].micropanels_mut([0, 0]),
            buffers.prefetches.take(),
        );
    }

    fn add_grad_q(&mut self, tile: &Tile, grad_q: &mut Runs, buffers: &mut Buffers) {
        let (size, from) = ([tile.micropanels.len(), tile.part.len()], &buffers.scores[1]);
        self.grad_scores.fill(&self.tiles, [0, 0], size, from.by_vector(Lanes::Group));
        amx_split::multiply(
            &self.tiles,
            Shape { rows: self.backward.channels, accumulate: true, ..tile.shape(size[1]) },
            [self.channels.at([0, tile.part.start]), self.grad_scores.at([0, 0])],
            grad_q.micropanels_mut([tile.micropanels.start, 0]),
            buffers.prefetches.take(),
        );
    }

    /// A strip is one panel here, so its dS and P are still among the scores.
    fn add_grad_kv(&mut self, half: Half, shape: Shape, [key, row]: [usize; 2], to: &mut Buffers) {
        let (nth, size) = (half as usize, [shape.rows / SIDE, shape.depth]);
        self.strip.fill(&self.tiles, [0, 0], size, to.scores[1 - nth].by_vector(Lanes::Steps));
        amx_split::multiply(
            &self.tiles,
            shape,
            [self.strip.at([0, 0]), self.columns[nth].at([0, row])],
            to.sums.micropanels_mut([self.backward.first_sum(half), key]),
            to.prefetches.take(),
        );
    }
}
