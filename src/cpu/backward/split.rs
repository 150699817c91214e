//! Four of the five products on AMX. Each operand is split into planes of bf16 once, when it is
//! loaded or computed.
//!
//! S stays on the f32 microkernel, where it rounds as in the forward pass. Otherwise a row's dS would
//! not sum to 0, and on keys with a common offset dQ would be several times less accurate.

use std::ops::Range;

use super::products::{Half, InF32, Products};
use super::runs::{Runs, Strided};
use super::tile::Tile;
use super::vectors::Update;
use super::{Backward, Buffers, STRIP_ROWS};
use crate::arena::Arena;
use crate::cpu::microkernels::amx_split::{self, DEPTH, Planes};
use crate::cpu::microkernels::matmul::{Shape, Words};
use crate::cpu::prefill::BLOCK;
use crate::dtype::DType;
use crate::simd::amx::{Amx, SIDE};

/// The arrays have an element for each [`Half`].
pub(super) struct Split<'a, 's> {
    backward: &'a Backward<'a>,
    /// The chunk's dO for dP, and its Q and dO for dK and dV.
    grad_out: Planes<'s>,
    columns: [Planes<'s>; 2],
    /// The block's V, and its K with a row for each channel.
    values: Planes<'s>,
    channels: Planes<'s>,
    /// A tile's dS as micropanels, and its dS and P with a row for each key.
    grad_scores: Planes<'s>,
    strip: [Planes<'s>; 2],
    /// A group of K's channels on their way through a transpose.
    staging: Runs<'s>,
}

impl<'a, 's> Split<'a, 's> {
    pub fn new(backward: &'a Backward, amx: Amx, arena: &mut Arena<'s>) -> Self {
        assert!(backward.lanes == SIDE && backward.panel_rows == STRIP_ROWS);
        let Backward { problem, chunk_rows, key_vectors, value_vectors, channels, .. } = *backward;
        let (keys, value_size) = (BLOCK / SIDE, problem.forward.value_size);
        // Two planes are far more than a 16-bit gradient keeps.
        let planes = if problem.forward.out.dtype == DType::F32 { 3 } else { 2 };
        let mut new = |shape| Planes::new(amx, planes, shape, arena);
        Self {
            backward,
            grad_out: new([chunk_rows / SIDE, value_size]),
            columns: [new([key_vectors, chunk_rows]), new([value_vectors, chunk_rows])],
            values: new([keys, value_size]),
            channels: new([channels / SIDE, BLOCK]),
            grad_scores: new([STRIP_ROWS / SIDE, BLOCK]),
            strip: [new([keys, STRIP_ROWS]), new([keys, STRIP_ROWS])],
            staging: Runs::new(SIDE, keys, SIDE, arena),
        }
    }
}

impl Products for Split<'_, '_> {
    fn begin_chunk(&mut self, rows: usize, Buffers { operands, .. }: &Buffers) {
        let ([_, grad_out], size) = (operands, self.backward.head_size(Half::Values));
        for group in 0..rows.div_ceil(SIDE) {
            self.grad_out.split_micropanel(group, grad_out.transposed.at([group, 0]), size);
        }
        for (columns, operand) in self.columns.iter_mut().zip(operands) {
            for group in 0..operand.vectors {
                columns.split_micropanel(group, operand.columns.at([group, 0]), rows);
            }
        }
    }

    fn begin_block(&mut self, keys: usize, values: Words, buffers: &Buffers) {
        let Backward { vectors, channels, .. } = *self.backward;
        let (keys, size) = (keys.next_multiple_of(DEPTH), self.backward.head_size(Half::Values));
        for group in 0..keys / SIDE {
            let rows = &values.words[group * SIDE * values.row_stride..];
            self.values.split_rows(group, rows, [values.row_stride / SIDE, 1], size);
        }
        for group in 0..channels / SIDE {
            let Strided { floats, strides: [_, key] } =
                buffers.key_gradients.finite_keys.across([0, group]);
            let from = Strided { floats, strides: [SIDE * key, key] };
            vectors.transpose(keys / SIDE, from, self.staging.across_mut([0, 0]));
            let Strided { floats, strides } = self.staging.across([0, 0]).swapped();
            self.channels.split_rows(group, floats, strides, keys);
        }
    }

    fn scores(&mut self, half: Half, tile: &Tile, packed: Words, buffers: &mut Buffers) {
        match half {
            Half::Keys => InF32(self.backward).scores(half, tile, packed, buffers),
            Half::Values => amx_split::multiply(
                tile.shape(self.backward.head_size(half)),
                self.values.at([tile.part.start / SIDE, 0]),
                self.grad_out.at([tile.micropanels.start, 0]),
                buffers.scores[half as usize].micropanels_mut([0, 0]),
            ),
        }
    }

    /// A strip is one panel here, so this also splits the tile for dK and dV.
    fn add_grad_q(&mut self, tile: &Tile, grad_q: &mut Runs, buffers: &mut Buffers) {
        let (Backward { vectors, channels, .. }, keys) = (self.backward, tile.part.len());
        let [weights, grad_scores] = &mut buffers.scores;
        for (strip, scores) in self.strip.iter_mut().zip([&*grad_scores, weights]).rev() {
            for group in 0..keys / SIDE {
                let Strided { floats, strides } = scores.across([0, group * SIDE]);
                strip.split_rows(group, floats, strides, tile.rows.len());
            }
        }
        for group in 0..tile.micropanels.len() {
            self.grad_scores.split_micropanel(group, grad_scores.at([group, 0]), keys);
        }
        // A block's sums start from 0 and join the total once. A long total would round away the
        // later planes' products.
        let sums = grad_scores;
        for first in (0..*channels).step_by(BLOCK) {
            let rows = BLOCK.min(channels - first);
            amx_split::multiply(
                Shape { rows, ..tile.shape(keys) },
                self.channels.at([first / SIDE, tile.part.start]),
                self.grad_scores.at([0, 0]),
                sums.micropanels_mut([0, 0]),
            );
            let totals = grad_q.across_mut([tile.micropanels.start, first]).swapped();
            let counts = [tile.micropanels.len(), rows];
            vectors.update(Update::Add, counts, sums.across([0, 0]).swapped(), totals);
        }
    }

    fn add_grad_kv(
        &mut self,
        half: Half,
        part: Range<usize>,
        rows: Range<usize>,
        Buffers { operands, key_gradients, .. }: &mut Buffers,
    ) {
        let (nth, depth) = (half as usize, rows.len());
        amx_split::multiply(
            Shape { micropanels: operands[nth].vectors, rows: part.len(), depth, accumulate: true },
            self.strip[nth].at([0, 0]),
            self.columns[nth].at([0, rows.start]),
            key_gradients.sums.micropanels_mut([self.backward.first_sum(half), part.start]),
        );
    }
}
