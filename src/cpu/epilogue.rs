//! Takes finished rows from the kernels: writes them to `out`, or keeps them until their split-KV
//! parts can be merged.

use super::sequence::{Sequence, Task};
use super::softmax::{SoftmaxState, carry, end_carry};
use crate::arena::{Arena, Shared};
use crate::problem::AttentionProblem;
use crate::simd::{Vector, vectorized};

/// The most splits that are added up in one accumulator.
const SPLITS_PER_CARRY: usize = 16;

/// The sole right to write one task's rows.
pub struct TaskOutput<'a, V> {
    epilogue: &'a Epilogue<'a, V>,
    task: &'a Task<'a>,
}

impl<V: Vector> TaskOutput<'_, V> {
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
        // SAFETY: the row and the split are the task's, as just checked.
        unsafe {
            if task.splits == 1 {
                epilogue.finish(sequence.row_at(head, row), state, values);
            } else {
                let (kept_state, kept_values) =
                    epilogue.partial(sequence, task.first_partial, head, row, split);
                *kept_state = state;
                kept_values.copy_from_slice(values);
            }
        }
    }
}

pub struct Epilogue<'a, V> {
    problem: &'a AttentionProblem<'a>,
    /// Rows whose keys were split, each `vectors` long and then its [`SoftmaxState`] in one more.
    partials: Shared<'a, V>,
    vectors: usize,
}

impl<'a, V: Vector> Epilogue<'a, V> {
    pub fn new(problem: &'a AttentionProblem, partial_rows: usize, arena: &mut Arena<'a>) -> Self {
        let vectors = problem.value_size.div_ceil(V::LANES);
        Self { problem, partials: arena.share(partial_rows.saturating_mul(vectors + 1)), vectors }
    }

    /// # Safety
    /// No other task has any of this one's rows with the same split, and it is run once.
    pub unsafe fn output_of<'t>(&'t self, task: &'t Task) -> TaskOutput<'t, V> {
        TaskOutput { epilogue: self, task }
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
            let head = q_head / sequence.group;
            for row in (q_head % sequence.group..sequence.rows()).step_by(sequence.group) {
                // SAFETY: the caller's promise.
                unsafe {
                    let part = |split| self.partial(sequence, first_partial, head, row, split);
                    let (mut row_max, mut unit) = (SoftmaxState::NONE.row_max, 1.0f32);
                    for state in
                        (0..splits).map(|split| *part(split).0).filter(|part| part.sum != 0.0)
                    {
                        (row_max, unit) = (row_max.max(state.row_max), unit.max(state.unit));
                    }
                    let unit = SoftmaxState::unit_for(splits, unit);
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
                    self.finish(sequence.row_at(head, row), state, values);
                }
            }
        })
    }

    /// # Safety
    /// No other thread uses this row and split.
    #[inline(always)]
    unsafe fn partial(
        &self,
        sequence: &Sequence,
        first: usize,
        head: usize,
        row: usize,
        split: usize,
    ) -> (&'a mut SoftmaxState, &'a mut [V]) {
        let index = first + (split * self.problem.kv_heads + head) * sequence.rows() + row;
        // SAFETY: the caller's promise.
        let (values, state) =
            unsafe { self.partials.chunk(index, self.vectors + 1) }.split_at_mut(self.vectors);
        let state = &mut bytemuck::cast_slice_mut::<V, u8>(state)[..size_of::<SoftmaxState>()];
        (bytemuck::from_bytes_mut(state), values)
    }

    /// # Safety
    /// No other thread uses this row.
    #[inline(always)]
    unsafe fn finish(&self, at: [usize; 3], mut state: SoftmaxState, values: &mut [V]) {
        let AttentionProblem { out, lse, sinks, .. } = self.problem;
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
