//! The five products, and their plain form on the f32 microkernel.

use std::ops::Range;

use super::runs::{Runs, Strided};
use super::tile::Tile;
use super::vectors::Update;
use super::{Backward, Buffers, STRIP_ROWS};
use crate::arena::Arena;
use crate::cpu::microkernels::matmul::{Shape, Words};
use crate::cpu::prefill::BLOCK;

/// The half of the pass that a product belongs to. Each has a product with a result for each row
/// and key, and one that sums over rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Half {
    /// `S = Q·Kᵀ` and `dK += dSᵀ·Q`.
    Keys,
    /// `dP = dO·Vᵀ` and `dV += Pᵀ·dO`.
    Values,
}

impl Half {
    pub const BOTH: [Self; 2] = [Self::Keys, Self::Values];
}

/// The products, and their operands in the layouts that the microkernel takes.
///
/// A hidden key's 0 in dS would not cancel a NaN. So dQ and dK multiply copies of K and Q with zeros
/// for whatever is not finite, which still reaches what it should through the logits.
pub(super) trait Products {
    /// Takes whole micropanels of the chunk's Q or dO, with a run for each row.
    fn load_rows(&mut self, half: Half, rows: Range<usize>, staged: &Runs);

    /// Follows the packing of K and V for a block with so many keys.
    fn load_keys(&mut self, keys: usize, packed: [Words; 2]);

    /// S or dP. `packed` is K or V, from the tile's first key on.
    fn scores(&mut self, half: Half, tile: &Tile, packed: Words, buffers: &mut Buffers);

    /// `dQ += dS·K`.
    fn add_grad_q(&mut self, tile: &Tile, grad_q: &mut Runs, buffers: &mut Buffers);

    /// dK or dV, from a key of the block and a row of the chunk on. The rows are within the strip.
    fn add_grad_kv(&mut self, half: Half, shape: Shape, first: [usize; 2], buffers: &mut Buffers);
}

impl Backward<'_> {
    pub(super) fn head_size(&self, half: Half) -> usize {
        [self.problem.forward.head_size, self.problem.forward.value_size][half as usize]
    }

    pub(super) fn vectors_of(&self, half: Half) -> usize {
        [self.key_vectors, self.value_vectors][half as usize]
    }

    /// Where a half's runs start among a block's sums.
    pub(super) fn first_sum(&self, half: Half) -> usize {
        half as usize * self.key_vectors
    }
}

/// The arrays have an element for each [`Half`].
pub(super) struct InF32<'a, 's> {
    backward: &'a Backward<'a>,
    /// Q and dO for S and dP: a run for each micropanel, with a vector for each channel.
    micropanels: [Runs<'s>; 2],
    /// The same for dK and dV: a run for each vector of channels, with that of every row.
    columns: [Runs<'s>; 2],
    finite_keys: Runs<'s>,
}

impl<'a, 's> InF32<'a, 's> {
    pub fn new(backward: &'a Backward, arena: &mut Arena<'s>) -> Self {
        let Backward { lanes, chunk_rows, channels, .. } = *backward;
        let vectors = Half::BOTH.map(|half| backward.vectors_of(half));
        Self {
            backward,
            micropanels: vectors
                .map(|len| Runs::new(chunk_rows / lanes, len * lanes, lanes, arena)),
            columns: vectors.map(|count| Runs::new(count, chunk_rows, lanes, arena)),
            finite_keys: Runs::new(BLOCK, channels / lanes, lanes, arena),
        }
    }
}

impl Products for InF32<'_, '_> {
    fn load_rows(&mut self, half: Half, rows: Range<usize>, staged: &Runs) {
        let (Backward { vectors, lanes, .. }, nth) = (*self.backward, half as usize);
        let count = self.backward.vectors_of(half);
        for row in rows.clone().step_by(lanes) {
            let floats = self.micropanels[nth].at_mut([row / lanes, 0]);
            let to = Strided { floats, strides: [lanes, 1] };
            vectors.transpose(count, staged.across([row - rows.start, 0]), to);
        }
        let how = if half == Half::Keys { Update::CopyFinite } else { Update::Copy };
        let to = self.columns[nth].across_mut([0, rows.start]).swapped();
        vectors.update(how, [count, rows.len()], staged.across([0, 0]), to);
    }

    fn load_keys(&mut self, keys: usize, [packed, _]: [Words; 2]) {
        let Backward { vectors, kernel, key_vectors, lanes, .. } = *self.backward;
        for key in keys..keys.next_multiple_of(kernel.tile.keys) {
            self.finite_keys.run(key, key_vectors).fill(0.0);
        }
        let from = Strided { floats: packed.words, strides: [1, packed.row_stride / lanes] };
        let to = self.finite_keys.across_mut([0, 0]);
        vectors.update(Update::CopyFinite, [key_vectors, keys], from, to);
    }

    fn scores(&mut self, half: Half, tile: &Tile, packed: Words, buffers: &mut Buffers) {
        self.backward.vectors.multiply(
            tile.shape(self.backward.head_size(half)),
            packed,
            self.micropanels[half as usize].micropanels([tile.micropanels.start, 0]),
            buffers.scores[half as usize].micropanels_mut([0, 0]),
            buffers.prefetches.take(),
        );
    }

    fn add_grad_q(&mut self, tile: &Tile, grad_q: &mut Runs, buffers: &mut Buffers) {
        let Backward { problem, kernel, vectors, .. } = self.backward;
        let rows = problem.forward.head_size.next_multiple_of(kernel.tile.keys);
        vectors.multiply(
            Shape { rows, accumulate: true, ..tile.shape(tile.part.len()) },
            self.finite_keys.columns([tile.part.start, 0]),
            buffers.scores[Half::Values as usize].micropanels([0, 0]),
            grad_q.micropanels_mut([tile.micropanels.start, 0]),
            buffers.prefetches.take(),
        );
    }

    fn add_grad_kv(&mut self, half: Half, shape: Shape, [key, row]: [usize; 2], to: &mut Buffers) {
        let Backward { vectors, lanes, panel_rows, .. } = *self.backward;
        let strip = &to.strip.as_ref().expect("this microkernel has one")[half as usize];
        let (width, mut prefetches) = (panel_rows / lanes, to.prefetches.take());
        for column in (0..shape.micropanels).step_by(width) {
            vectors.multiply(
                Shape { micropanels: width.min(shape.micropanels - column), ..shape },
                strip.rows([key, row % STRIP_ROWS / lanes]),
                self.columns[half as usize].micropanels([column, row]),
                to.sums.micropanels_mut([self.backward.first_sum(half) + column, key]),
                std::mem::take(&mut prefetches),
            );
        }
    }
}
