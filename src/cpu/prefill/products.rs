//! A tile's two products. Most microkernels multiply the packed operands as they are. For f32 on
//! AMX, each operand is split into planes once, when it is packed or computed.

#![cfg_attr(not(target_arch = "x86_64"), allow(unused, reason = "only AMX has planes"))]

use std::marker::PhantomData;

use super::block::{Block, Values};
use super::mainloop::Tile;
use super::rows::Rows;
use super::{BLOCK, Prefill, SCORE_STRIDE};
use crate::arena::Arena;
#[cfg(target_arch = "x86_64")]
use crate::cpu::microkernels::amx_split::{self, Lanes, Planes, Side, Source};
use crate::cpu::microkernels::matmul::{Micropanels, Session, Shape};
#[cfg(target_arch = "x86_64")]
use crate::simd::planes::Split;
use crate::simd::prefetch::PrefetchRange;
use crate::simd::{Vector, floats, floats_mut};

pub struct Products<'a, V> {
    /// The planes of K and Q, and of V and P, for a product that splits them.
    #[cfg(target_arch = "x86_64")]
    planes: [Option<[Planes<'a>; 2]>; 2],
    /// Whether the planes have the present block's keys, and which of its values they have.
    has_keys: bool,
    values: Option<Values>,
    vectors: PhantomData<&'a V>,
}

impl<'a, V: Vector> Products<'a, V> {
    pub fn new(prefill: &Prefill<V>, rows: usize, arena: &mut Arena<'a>) -> Self {
        #[cfg(target_arch = "x86_64")]
        let planes = {
            let (problem, groups) = (prefill.problem, |count: usize| count.div_ceil(V::LANES));
            let mut new = |split, [rows, columns]: [usize; 2], depth| {
                [(Lanes::Steps, rows), (Lanes::Group, columns)]
                    .map(|(lanes, count)| Planes::new(split, lanes, [groups(count), depth], arena))
            };
            let of_values = if prefill.rounds_values { Split::Rounded } else { Split::Exact };
            let weights = [prefill.value_rows, Prefill::<V>::PANEL_ROWS];
            [
                prefill.qk.splits().then(|| new(Split::Exact, [BLOCK, rows], problem.head_size)),
                prefill.pv.splits().then(|| new(of_values, weights, BLOCK)),
            ]
        };
        Self {
            #[cfg(target_arch = "x86_64")]
            planes,
            has_keys: false,
            values: None,
            vectors: PhantomData,
        }
    }

    /// Follows the loading of the task's rows.
    pub fn begin_task(&mut self, prefill: &Prefill<V>, session: &Session, rows: &Rows<V>) {
        #[cfg(target_arch = "x86_64")]
        if prefill.qk.splits()
            && let Some([_, queries]) = &mut self.planes[0]
        {
            let Micropanels { vectors, stride } = rows.queries_from(0);
            let from = Source::new(floats(vectors), [1, stride], Lanes::Group);
            queries.fill(session.tiles(), [0, 0], [rows.states.len(), prefill.depth], from);
        }
    }

    /// Follows the packing of a block.
    pub fn begin_block(&mut self) {
        (self.has_keys, self.values) = (false, None);
    }

    /// Q·K.
    pub fn scores(
        &mut self,
        (prefill, session): (&Prefill<V>, &Session),
        (tile, block): (&Tile, &Block<V>),
        rows: &Rows<V>,
        scores: &mut [V],
        prefetches: &[PrefetchRange],
    ) {
        let Tile { micropanels, part, .. } = tile;
        let (depth, stride) = (prefill.depth, SCORE_STRIDE);
        let shape =
            Shape { micropanels: micropanels.len(), rows: part.len(), depth, accumulate: false };
        #[cfg(target_arch = "x86_64")]
        if prefill.qk.splits()
            && let Some([keys, queries]) = &mut self.planes[0]
        {
            if !std::mem::replace(&mut self.has_keys, true) {
                let size = [block.len / V::LANES, depth];
                keys.fill(session.tiles(), [0, 0], size, block.keys_from(0).into());
            }
            let sides = [keys.at([part.start / V::LANES, 0]), queries.at([micropanels.start, 0])];
            let scores = Micropanels { vectors: floats_mut(scores), stride };
            return amx_split::multiply(session.tiles(), shape, sides, scores, prefetches);
        }
        let (keys, queries) = (block.keys_from(part.start), rows.queries_from(micropanels.start));
        let scores = Micropanels { vectors: scores, stride };
        session.matmul(prefill.qk.instruction).multiply(shape, keys, queries, scores, prefetches);
    }

    /// P·V, which is added to `outputs` if `accumulate`.
    pub fn outputs(
        &mut self,
        (prefill, session): (&Prefill<V>, &Session),
        (tile, block): (&Tile, &Block<V>),
        (weights, version): (&[V], Values),
        (outputs, accumulate): (Micropanels<&mut [V]>, bool),
        prefetches: &[PrefetchRange],
    ) {
        let (micropanels, first, stride) = (tile.micropanels.len(), tile.part.start, SCORE_STRIDE);
        let (rows, depth) = (prefill.value_rows, prefill.pv.format.words(tile.part.len()));
        let shape = Shape { micropanels, rows, depth, accumulate };
        #[cfg(target_arch = "x86_64")]
        if prefill.pv.splits()
            && let Some([values, planes]) = &mut self.planes[1]
        {
            if self.values.replace(version) != Some(version) {
                let from = block.values_from(prefill, version, 0).into();
                values.fill(session.tiles(), [0, 0], [rows / V::LANES, block.len], from);
            }
            let weights = if prefill.splits_weights() && version != Values::Codes {
                Side::in_place(Micropanels { vectors: floats(weights), stride })
            } else {
                let from = Source::new(floats(weights), [1, stride], Lanes::Group);
                planes.fill(session.tiles(), [0, 0], [micropanels, depth], from);
                planes.at([0, 0])
            };
            let sides = [values.at([0, first]), weights];
            let to = Micropanels { vectors: floats_mut(outputs.vectors), stride: outputs.stride };
            return amx_split::multiply(session.tiles(), shape, sides, to, prefetches);
        }
        let (values, weights) =
            (block.values_from(prefill, version, first), Micropanels { vectors: weights, stride });
        session
            .matmul(prefill.pv.instruction)
            .multiply(shape, values, weights, outputs, prefetches);
    }
}
