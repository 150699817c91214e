//! What the backward kernel borrows from prefill, so that both see the same keys and logits: top-k,
//! the packed block, masking, the score modifiers and the online softmax.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice_mut};

use crate::arena::Arena;
use crate::cpu::Target;
use crate::cpu::catalogue::Operands;
use crate::cpu::keys::Keys;
use crate::cpu::mask::{self, Coverage};
use crate::cpu::microkernels::matmul::Words;
use crate::cpu::prefill::block::Block;
use crate::cpu::prefill::mainloop::Tile;
use crate::cpu::prefill::rows::{State, lane_of};
use crate::cpu::prefill::{Prefill, SCORE_STRIDE, scores, softmax};
use crate::cpu::sequence::Task;
use crate::cpu::topk::{Selection, Selector};
use crate::error::Result;
use crate::problem::AttentionProblem;
use crate::simd::Vector;

/// A row's lane of its micropanel's [`State`].
pub struct RowState<'a> {
    pub row_max: &'a mut f32,
    pub sum: &'a mut f32,
}

/// A worker's block, and the states of its chunk's rows. The methods are prefill's.
pub trait Logits {
    fn select<'s>(
        &self,
        selector: Selector<'s>,
        task: &Task,
        summary: &'s [u32],
    ) -> (&'s [u32], Selection<'s>);
    /// Notes each row's token, and its threshold if it has one.
    fn load_rows(&mut self, task: &Task, selection: Selection);
    fn row(&mut self, row: usize) -> RowState<'_>;
    fn begin(&mut self, task: &Task, keys: &Keys, selection: Selection);
    fn seen_by(&self, tokens: Range<usize>) -> Option<(Range<usize>, bool)>;
    fn coverage(&self, task: &Task, tokens: Range<usize>, keys: &Keys) -> Coverage;
    fn pack(&mut self, task: &Task, keys: &Keys);
    /// The packed K and V from a key on, with a row for each key.
    fn packed_from(&self, first: usize) -> [Words<'_>; 2];
    fn modify(&mut self, tile: &Tile, micropanel: usize, scores: &mut [f32]);
    fn softmax_step(&mut self, micropanel: usize, logits: &mut [f32]);
}

/// [`lend`], for one vector type.
pub type Lend = fn(
    &AttentionProblem,
    &Target,
    [usize; 2],
    &mut Arena,
    &mut dyn FnMut(&mut dyn Logits),
) -> Result<()>;

/// Calls `body` with the [`Logits`] for chunks of `rows` and tiles of a multiple of `keys`, in
/// memory from `arena`.
pub fn lend<V: Vector>(
    problem: &AttentionProblem,
    target: &Target,
    [rows, keys]: [usize; 2],
    arena: &mut Arena,
    body: &mut dyn FnMut(&mut dyn Logits),
) -> Result<()> {
    let mut prefill =
        Prefill::<V>::with_operands(problem, problem.features(), target, [Operands::Floats; 2])?
            .unsplit();
    prefill.key_multiple = keys;
    let states = arena.take(rows / V::LANES);
    let (block, staging) = (Block::new(&prefill, arena), arena.take(SCORE_STRIDE));
    body(&mut InF32 { prefill, block, states, staging });
    Ok(())
}

struct InF32<'a, 's, V: Vector> {
    prefill: Prefill<'a, V>,
    block: Block<'s, V>,
    states: &'s mut [State<V>],
    /// Room for the mask's rows on their way through a transpose.
    staging: &'s mut [V],
}

impl<V: Vector> Logits for InF32<'_, '_, V> {
    fn select<'s>(
        &self,
        selector: Selector<'s>,
        task: &Task,
        summary: &'s [u32],
    ) -> (&'s [u32], Selection<'s>) {
        selector.for_prefill::<V>(task, summary)
    }

    fn load_rows(&mut self, Task { sequence, rows, .. }: &Task, selection: Selection) {
        // Spare lanes are never set, and subnormal garbage there would be slow.
        self.states[..rows.len().div_ceil(V::LANES)].fill(State::zeroed());
        let first_token = sequence.tokens_of(rows).start;
        for (row, (token, _)) in sequence.rows_at(0, rows.clone()).enumerate() {
            let (state, lane) = (&mut self.states[row / V::LANES], row % V::LANES);
            *lane_of(&mut state.token, lane) = (token - first_token) as f32;
            if let Selection::Thresholds { of_rows, .. } = selection {
                *lane_of(&mut state.threshold, lane) = of_rows[row];
            }
        }
    }

    fn row(&mut self, row: usize) -> RowState<'_> {
        let (State { row_max, sum, .. }, lane) = (&mut self.states[row / V::LANES], row % V::LANES);
        RowState { row_max: lane_of(row_max, lane), sum: lane_of(sum, lane) }
    }

    fn begin(&mut self, task: &Task, keys: &Keys, selection: Selection) {
        self.block.begin(&self.prefill, task, keys, selection);
    }

    fn seen_by(&self, tokens: Range<usize>) -> Option<(Range<usize>, bool)> {
        self.block.seen_by(&self.prefill, tokens)
    }

    fn coverage(&self, task: &Task, tokens: Range<usize>, keys: &Keys) -> Coverage {
        mask::coverage_in::<V>(&task.sequence, task.heads.start, tokens, keys)
    }

    fn pack(&mut self, task: &Task, keys: &Keys) {
        self.block.pack_floats(task, keys);
    }

    fn packed_from(&self, first: usize) -> [Words<'_>; 2] {
        [self.block.keys_from(first), self.block.value_rows_from(first)]
    }

    fn modify(&mut self, tile: &Tile, micropanel: usize, scores: &mut [f32]) {
        let Self { prefill, block, states, staging } = self;
        let (state, scores) = (&states[micropanel], cast_slice_mut(scores));
        scores::modify(prefill, tile, micropanel, state, block, scores, staging);
    }

    fn softmax_step(&mut self, micropanel: usize, logits: &mut [f32]) {
        let state = &mut self.states[micropanel];
        softmax::step(&self.prefill, state, cast_slice_mut(logits), &mut [], 1.0);
    }
}
