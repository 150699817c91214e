//! The five products, and their plain form on the f32 microkernel.

use std::ops::Range;

use super::runs::Runs;
use super::tile::Tile;
use super::{Backward, Buffers, STRIP_ROWS};
use crate::cpu::microkernels::matmul::{Shape, Words};

/// The half of the pass that a product belongs to. Each has a product with a result for each row
/// and key, and one that sums over rows.
#[derive(Clone, Copy)]
pub(super) enum Half {
    /// `S = Q·Kᵀ` and `dK += dSᵀ·Q`.
    Keys,
    /// `dP = dO·Vᵀ` and `dV += Pᵀ·dO`.
    Values,
}

pub(super) trait Products {
    /// Follows the loading of a chunk with so many rows.
    fn begin_chunk(&mut self, _rows: usize, _buffers: &Buffers) {}

    /// Follows the packing of a block with so many keys.
    fn begin_block(&mut self, _keys: usize, _values: Words, _buffers: &Buffers) {}

    /// S or dP. `packed` is K or V, from the tile's first key on.
    fn scores(&mut self, half: Half, tile: &Tile, packed: Words, buffers: &mut Buffers);

    /// `dQ += dS·K`. It may overwrite the tile's P and dS.
    fn add_grad_q(&mut self, tile: &Tile, grad_q: &mut Runs, buffers: &mut Buffers);

    /// dK or dV, for a part of the block and some rows of the strip.
    fn add_grad_kv(
        &mut self,
        half: Half,
        part: Range<usize>,
        rows: Range<usize>,
        buffers: &mut Buffers,
    );
}

impl Backward<'_> {
    pub(super) fn head_size(&self, half: Half) -> usize {
        [self.problem.forward.head_size, self.problem.forward.value_size][half as usize]
    }

    /// Where a half's runs start among a block's sums.
    pub(super) fn first_sum(&self, half: Half) -> usize {
        half as usize * self.key_vectors
    }
}

pub(super) struct InF32<'a>(pub &'a Backward<'a>);

impl Products for InF32<'_> {
    fn scores(&mut self, half: Half, tile: &Tile, packed: Words, buffers: &mut Buffers) {
        self.0.vectors.multiply(
            tile.shape(self.0.head_size(half)),
            packed,
            buffers.operands[half as usize].transposed.micropanels([tile.micropanels.start, 0]),
            buffers.scores[half as usize].micropanels_mut([0, 0]),
        );
    }

    fn add_grad_q(&mut self, tile: &Tile, grad_q: &mut Runs, buffers: &mut Buffers) {
        self.0.vectors.multiply(
            Shape { rows: self.0.channels, accumulate: true, ..tile.shape(tile.part.len()) },
            buffers.key_gradients.finite_keys.columns([tile.part.start, 0]),
            buffers.scores[Half::Values as usize].micropanels([0, 0]),
            grad_q.micropanels_mut([tile.micropanels.start, 0]),
        );
    }

    fn add_grad_kv(
        &mut self,
        half: Half,
        part: Range<usize>,
        rows: Range<usize>,
        Buffers { operands, strip, key_gradients, .. }: &mut Buffers,
    ) {
        let Backward { vectors, lanes, panel_rows, .. } = *self.0;
        let strip = &strip.as_ref().expect("this microkernel has one")[half as usize];
        let (operand, width) = (&operands[half as usize], panel_rows / lanes);
        for column in (0..operand.vectors).step_by(width) {
            let micropanels = width.min(operand.vectors - column);
            vectors.multiply(
                Shape { micropanels, rows: part.len(), depth: rows.len(), accumulate: true },
                strip.rows([part.start, rows.start % STRIP_ROWS / lanes]),
                operand.columns.micropanels([column, rows.start]),
                key_gradients.sums.micropanels_mut([self.0.first_sum(half) + column, part.start]),
            );
        }
    }
}
