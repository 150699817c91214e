//! Takes finished rows from the kernels: writes them to `out`, or keeps them until their split-KV
//! parts can be merged.

use std::ops::Range;

use super::sequence::{Sequence, Task};
use super::softmax::{SoftmaxState, carry, end_carry};
use crate::arena::{Arena, Shared};
use crate::problem::AttentionProblem;
use crate::simd::prefetch::{self, Level};
use crate::simd::{Vector, vectorized};

/// The most splits that are added up in one accumulator.
const SPLITS_PER_CARRY: usize = 16;
/// The most bytes of one split that are prefetched. The hardware follows a longer run by itself.
const MOST_PREFETCHED: usize = 16 << 10;

/// The sole right to write one task's rows.
pub struct TaskOutput<'a, V> {
    epilogue: &'a Epilogue<'a, V>,
    task: &'a Task<'a>,
}

impl<V: Vector> TaskOutput<'_, V> {
    /// Prefetches the task's partial rows, which the last merge has left in other cores' caches.
    pub fn prefetch(&self) {
        let Task { sequence, heads, split, splits, first_partial, takes_all_splits, .. } =
            self.task;
        // With key lists, other tasks may have the rest of these heads' rows.
        if *splits > 1 && !takes_all_splits && self.task.rows.len() == sequence.rows() {
            let q_heads = sequence.q_heads(heads.start).start..sequence.q_heads(heads.end - 1).end;
            self.epilogue.prefetch(*first_partial, sequence.tokens, q_heads, *split, true);
        }
    }

    /// Takes one row's result over one split of its keys.
    #[inline(always)]
    pub fn write(
        &mut self,
        head: usize,
        row: usize,
        split: usize,
        state: SoftmaxState,
        values: &mut [V],
    ) {
        let Self { epilogue, task } = *self;
        let (sequence, values) = (&task.sequence, &mut values[..epilogue.vectors]);
        assert!(task.heads.contains(&head) && task.rows.contains(&row));
        assert!(split == task.split || task.takes_all_splits && split < task.splits);
        let (q_head, token) =
            (sequence.q_heads(head).start + row % sequence.group, row / sequence.group);
        // SAFETY: the row and the split are the task's, as just checked.
        unsafe {
            if task.splits == 1 && !sequence.is_prefix() {
                epilogue.finish(sequence, q_head, token, state, values);
            } else {
                let (kept_state, kept_values) =
                    epilogue.partial(task.first_partial, sequence.tokens, q_head, token, split);
                *kept_state = state;
                kept_values.copy_from_slice(values);
            }
        }
    }
}

/// Where the pass over a shared prefix has left its results.
#[derive(Clone, Copy, Default)]
pub struct PrefixPartials<'a> {
    /// The first partial row, and the splits and the tokens of the pass.
    pub first: usize,
    pub splits: usize,
    pub tokens: usize,
    /// Which of those tokens is each sequence's first. Empty if there was no pass.
    pub first_tokens: &'a [u32],
}

impl PrefixPartials<'_> {
    /// In `first_tokens`, a sequence that took no part.
    pub const NONE: u32 = u32::MAX;
}

pub struct Epilogue<'a, V> {
    problem: &'a AttentionProblem<'a>,
    /// Rows whose keys were split, each `vectors` long and then its [`SoftmaxState`] in one more.
    partials: Shared<'a, V>,
    vectors: usize,
    pub prefix: PrefixPartials<'a>,
}

impl<'a, V: Vector> Epilogue<'a, V> {
    pub fn new(problem: &'a AttentionProblem, partial_rows: usize, arena: &mut Arena<'a>) -> Self {
        let vectors = problem.value_size.div_ceil(V::LANES);
        Self {
            problem,
            partials: arena.share(partial_rows.saturating_mul(vectors + 1)),
            vectors,
            prefix: PrefixPartials::default(),
        }
    }

    /// # Safety
    /// No other task has any of this one's rows with the same split, and it is run once.
    pub unsafe fn output_of<'t>(&'t self, task: &'t Task) -> TaskOutput<'t, V> {
        TaskOutput { epilogue: self, task }
    }

    /// Prefetches the start of some heads' partial rows of one split, to read or to `write`.
    pub fn prefetch(
        &self,
        first: usize,
        tokens: usize,
        q_heads: Range<usize>,
        split: usize,
        write: bool,
    ) {
        let (row, row_bytes) = (
            self.row_index(first, tokens, q_heads.start, 0, split),
            (self.vectors + 1) * size_of::<V>(),
        );
        // SAFETY: an empty part shares nothing.
        let start =
            unsafe { self.partials.part(0..0) }.as_ptr().cast::<u8>().wrapping_add(row * row_bytes);
        let bytes = (q_heads.len() * tokens * row_bytes).min(MOST_PREFETCHED);
        if write { prefetch::for_writing(start, bytes) } else { Level::L1.lines(start, bytes) }
    }

    #[inline(always)]
    fn row_index(
        &self,
        first: usize,
        tokens: usize,
        q_head: usize,
        token: usize,
        split: usize,
    ) -> usize {
        first + (split * self.problem.q_heads + q_head) * tokens + token
    }

    /// Merges a query head's splits in their order, so that threads don't change the bits.
    ///
    /// # Safety
    /// All this head's splits are done, and no other thread merges this head.
    pub unsafe fn merge_head(
        &self,
        sequence: &Sequence,
        q_head: usize,
        first_partial: usize,
        splits: usize,
    ) {
        vectorized!(V, {
            for token in 0..sequence.tokens {
                // SAFETY: the caller's promise.
                unsafe {
                    let part =
                        |split| self.partial(first_partial, sequence.tokens, q_head, token, split);
                    let (row_max, unit) =
                        SoftmaxState::common((0..splits).map(|split| *part(split).0), splits);
                    let (&mut mut state, values) = part(0);
                    state.rescale(values, row_max, unit);
                    // Split 1's memory is free once it has been added, and takes the second level.
                    let mut total_sum = 0.0f64;
                    for split in 1..splits {
                        let (other, other_values) = part(split);
                        state.add(values, *other, other_values);
                        if split.is_multiple_of(SPLITS_PER_CARRY) {
                            let totals = part(1).1;
                            if split == SPLITS_PER_CARRY {
                                totals.fill(V::zero());
                            }
                            carry(totals, V::splat(1.0), values);
                            total_sum += f64::from(std::mem::take(&mut state.sum));
                        }
                    }
                    if splits > SPLITS_PER_CARRY {
                        end_carry(part(1).1, V::splat(1.0), values);
                        state.sum = (total_sum + f64::from(state.sum)) as f32;
                    }
                    self.finish(sequence, q_head, token, state, values);
                }
            }
        })
    }

    /// # Safety
    /// No other thread uses this row and split.
    #[inline(always)]
    unsafe fn partial(
        &self,
        first: usize,
        tokens: usize,
        q_head: usize,
        token: usize,
        split: usize,
    ) -> (&'a mut SoftmaxState, &'a mut [V]) {
        let index = self.row_index(first, tokens, q_head, token, split);
        // SAFETY: the caller's promise.
        let (values, state) =
            unsafe { self.partials.chunk(index, self.vectors + 1) }.split_at_mut(self.vectors);
        let state = &mut bytemuck::cast_slice_mut::<V, u8>(state)[..size_of::<SoftmaxState>()];
        (bytemuck::from_bytes_mut(state), values)
    }

    /// Adds the results of the prefix's `token` to a row. The state goes as in [`with_sink`].
    ///
    /// # Safety
    /// No other thread uses this row.
    #[inline(never)]
    unsafe fn with_prefix(
        &self,
        q_head: usize,
        token: usize,
        row_max: f32,
        sum: f32,
        unit: f32,
        values: &mut [V],
    ) -> SoftmaxState {
        let PrefixPartials { first, splits, tokens, .. } = self.prefix;
        // SAFETY: the caller's promise.
        let part = |split| unsafe { self.partial(first, tokens, q_head, token, split) };
        let mut state = SoftmaxState { row_max, sum, unit };
        let (row_max, unit) = SoftmaxState::common(
            (0..splits).map(|split| *part(split).0).chain([state]),
            splits + 1,
        );
        vectorized!(V, {
            state.rescale(values, row_max, unit);
            for split in 0..splits {
                let (other, other_values) = part(split);
                state.add(values, *other, other_values);
            }
            state
        })
    }

    /// # Safety
    /// No other thread uses this row.
    #[inline(always)]
    unsafe fn finish(
        &self,
        sequence: &Sequence,
        q_head: usize,
        token: usize,
        mut state: SoftmaxState,
        values: &mut [V],
    ) {
        let (AttentionProblem { out, lse, sinks, .. }, at) =
            (self.problem, sequence.at(q_head, token));
        if let Some(&first) = self.prefix.first_tokens.get(sequence.index)
            && first != PrefixPartials::NONE
        {
            let SoftmaxState { row_max, sum, unit } = state;
            // SAFETY: the caller's promise.
            state = unsafe {
                self.with_prefix(q_head, first as usize + token, row_max, sum, unit, values)
            };
        }
        if let Some(sinks) = sinks {
            state = with_sink(state.row_max, state.sum, state.unit, values, sinks.float([at[1]]));
        }
        // SAFETY: the caller's promise.
        unsafe { state.finish(values, out, lse.as_ref(), at) }
    }
}

/// It takes the state's fields one by one, so that callers keep them in registers.
#[inline(never)]
fn with_sink<V: Vector>(
    row_max: f32,
    sum: f32,
    unit: f32,
    values: &mut [V],
    logit: f32,
) -> SoftmaxState {
    vectorized!(V, {
        let mut state = SoftmaxState { row_max, sum, unit };
        state.absorb(values, SoftmaxState::of_logit(logit), &[]);
        state
    })
}
