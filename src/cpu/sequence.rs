//! One sequence of a batch, and a task's share of it.

use std::ops::Range;

use crate::problem::AttentionProblem;
use crate::visibility::VisibleKeys;

#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub problem: &'a AttentionProblem<'a>,
    pub index: usize,
    pub tokens: usize,
    pub group: usize,
    pub visible: VisibleKeys,
    /// Where token 0 is in `q`: its first and third indices.
    origin: (usize, usize),
}

impl<'a> Sequence<'a> {
    pub fn new(problem: &'a AttentionProblem, index: usize) -> Self {
        let (batch, tokens) = problem.batch.tokens_of(index);
        let (group, visible) = (problem.group(), problem.visible_keys(index));
        Self { problem, index, tokens: tokens.len(), group, visible, origin: (batch, tokens.start) }
    }

    /// The rows of each KV head.
    pub fn rows(&self) -> usize {
        self.tokens * self.group
    }

    /// The keys that any row sees, before masks.
    pub fn keys(&self) -> Range<usize> {
        self.visible.seen_by_any(0..self.tokens)
    }

    #[inline(always)]
    pub fn tokens_of(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start / self.group..rows.end.div_ceil(self.group)
    }

    /// A token's index into `q`, `out`, `lse` and the mask.
    #[inline(always)]
    pub fn at(&self, q_head: usize, token: usize) -> [usize; 3] {
        [self.origin.0, q_head, self.origin.1 + token]
    }

    /// Each row's token, and its [`Self::at`], without a division for each.
    #[inline(always)]
    pub fn rows_at(
        &self,
        kv_head: usize,
        rows: Range<usize>,
    ) -> impl Iterator<Item = (usize, [usize; 3])> {
        let (mut token, mut member) = (rows.start / self.group, rows.start % self.group);
        rows.map(move |_| {
            let row = (token, self.at(kv_head * self.group + member, token));
            (token, member) =
                if member + 1 == self.group { (token + 1, 0) } else { (token, member + 1) };
            row
        })
    }

    /// [`Self::at`] for a row of a KV head.
    #[inline(always)]
    pub fn row_at(&self, kv_head: usize, row: usize) -> [usize; 3] {
        self.at(kv_head * self.group + row % self.group, row / self.group)
    }
}

/// How a sequence is computed.
#[derive(Clone, Copy)]
pub struct Method {
    pub prefill: bool,
    /// A dynamic mask may drop keys. Otherwise its scores are just a bias.
    pub top_k: bool,
}

/// Some rows of some KV heads, against some keys.
#[derive(Clone)]
pub struct Task<'a> {
    pub sequence: Sequence<'a>,
    /// One head for the prefill kernel.
    pub heads: Range<usize>,
    pub rows: Range<usize>,
    pub keys: Range<usize>,
    /// Which of how many splits of these rows' keys this is.
    pub split: usize,
    pub splits: usize,
    /// The task has all the keys, runs the splits in turn, and merges them itself.
    pub takes_all_splits: bool,
    pub method: Method,
    /// Where the sequence's partial results start, in rows.
    pub first_partial: usize,
}

/// Which of `keys` keys, counted from 0, a split has. Splits are as even as whole vectors of keys
/// allow.
pub fn split_of(keys: usize, split: usize, splits: usize) -> Range<usize> {
    let start = |split| if split == splits { keys } else { (keys * split / splits + 8) / 16 * 16 };
    start(split)..start(split + 1)
}
