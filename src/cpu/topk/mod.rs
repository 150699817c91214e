//! Top-k: the dynamic mask's choice of keys, with no rows x keys table anywhere.
//!
//! In decode each row selects alone (`per_row`). In prefill a task gathers the keys that any of its
//! rows keeps, after a pre-pass over the head, and a [`Selection`] tells its rows apart.

pub mod evictions;
mod per_row;
mod thresholds;

use std::ops::Range;

use super::sequence::{Sequence, Task};
use crate::arena::Arena;
use crate::problem::{AttentionProblem, DynamicMask};
use crate::simd::Vector;

/// Which rows of a prefill task keep which of its keys.
#[derive(Clone, Copy)]
pub enum Selection<'a> {
    All,
    /// See [`evictions::find`].
    Evictions(&'a [u32]),
    /// A row keeps the keys that it sees whose place is below its threshold. See [`thresholds`].
    Thresholds {
        places: &'a [f32],
        first_key: usize,
        of_rows: &'a [f32],
    },
}

/// Whether each row's candidates extend the previous row's, so that a key once evicted stays out.
fn evicts(problem: &AttentionProblem) -> bool {
    let same_for_all_rows =
        |strides: [usize; 4]| strides[2] == 0 && (strides[1] == 0 || problem.group() == 1);
    problem.window.left.is_none() && problem.mask.is_none_or(|mask| same_for_all_rows(mask.strides))
}

/// The most keys that a sequence can have while every row keeps all that it sees.
#[inline]
pub fn keys_without_top_k(problem: &AttentionProblem) -> usize {
    let AttentionProblem { window, dynamic_mask, .. } = problem;
    let width = window.left.zip(window.right).map(|(left, right)| left as u64 + right as u64 + 1);
    let keep = dynamic_mask.as_ref().map(|mask| mask.keep);
    keep.filter(|&keep| width.is_none_or(|width| width > keep as u64)).unwrap_or(usize::MAX)
}

/// The most keys that prefill selects among.
pub const MAX_PREFILL_KEYS: usize = thresholds::MAX_KEYS;

/// A worker's scratch for top-k.
pub struct Selector<'a> {
    ranks: &'a mut [u64],
    kept: &'a mut [u32],
    sweep: thresholds::Sweep<'a>,
}

impl<'a> Selector<'a> {
    /// For sequences of up to `keys` keys, and prefill tasks of up to `rows` rows; 0 for none.
    pub fn new(
        problem: &AttentionProblem,
        keys: usize,
        rows: usize,
        arena: &mut Arena<'a>,
    ) -> Self {
        let keep = problem.dynamic_mask.map_or(0, |mask| mask.keep.min(keys));
        let sorted = if rows > 0 && !evicts(problem) { keys } else { 0 };
        Self {
            ranks: arena.take(sorted.max(2 * keep + 64)),
            kept: arena.take(sorted.max(keep + rows)),
            sweep: thresholds::Sweep::new(sorted, rows, arena),
        }
    }

    /// The pre-pass over a head: fills `summary` with a word for each of the sequence's keys.
    pub fn summarize(&mut self, sequence: &Sequence, head: usize, summary: &mut [u32]) {
        match evicts(sequence.problem) {
            true => evictions::find(sequence, head, self.ranks, summary),
            false => thresholds::find_places(sequence, head, self.ranks, summary),
        }
    }

    /// The keys that any row of a prefill task keeps, perhaps with a few more, and which rows do.
    pub fn for_prefill<V: Vector>(
        self,
        task: &Task,
        summary: &'a [u32],
    ) -> (&'a [u32], Selection<'a>) {
        match evicts(task.sequence.problem) {
            true => {
                (evictions::kept_by_any(task, summary, self.kept), Selection::Evictions(summary))
            }
            false => self.sweep.run(task, summary, self.kept, thresholds::read_mask::<V>),
        }
    }

    /// Those of `keys` that the rows of a decode task keep.
    pub fn for_decode(self, task: &Task, keys: Range<usize>) -> &'a [u32] {
        per_row::kept(task, keys, self.ranks, self.kept)
    }
}

fn dynamic_mask<'a>(sequence: &Sequence<'a>) -> &'a DynamicMask<'a> {
    sequence.problem.dynamic_mask.as_ref().expect("only a dynamic mask has top-k")
}

/// A key's rank. Greater is better: the higher score, and then the earlier key. NaN is best, so
/// that it is seen.
#[inline(always)]
fn rank(mask: &DynamicMask, sequence: &Sequence, head: usize, key: usize) -> u64 {
    let score = mask.scores.float([sequence.index, head, key]);
    let magnitude = score.abs().to_bits();
    let ordered = if score.is_sign_negative() && !score.is_nan() {
        (1 << 31) - magnitude
    } else {
        (1 << 31) + magnitude
    };
    u64::from(ordered) << 32 | u64::from(!(key as u32))
}

fn key_of(rank: u64) -> u32 {
    !(rank as u32)
}
