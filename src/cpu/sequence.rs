//! One sequence of a batch, and a task's share of it.

use std::ops::Range;

use crate::problem::AttentionProblem;
use crate::visibility::{VisibleKeys, Window};

#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub problem: &'a AttentionProblem<'a>,
    pub index: usize,
    pub tokens: usize,
    /// The query heads that a token has rows for, in each KV head.
    pub group: usize,
    pub visible: VisibleKeys,
    /// Where token 0 is in `q`: its first and third indices.
    origin: (usize, usize),
    /// Those indices for each token, in place of `origin`. Empty but in [`Self::prefix_for`].
    gathered: &'a [[u32; 2]],
    /// KV head `h` has the rows of the query heads from `h * head_step + first_head` on.
    head_step: usize,
    first_head: usize,
}

impl<'a> Sequence<'a> {
    pub fn new(problem: &'a AttentionProblem, index: usize) -> Self {
        let (batch, tokens) = problem.batch.tokens_of(index);
        let (group, visible) = (problem.group(), problem.visible_keys(index));
        Self {
            problem,
            index,
            tokens: tokens.len(),
            group,
            visible,
            origin: (batch, tokens.start),
            gathered: &[],
            head_step: group,
            first_head: 0,
        }
    }

    /// The rows of one query head of each group alone.
    pub fn of_member(self, member: usize) -> Self {
        Self { group: 1, first_head: member, ..self }
    }

    /// This sequence's copy of the shared prefix, seen whole by these tokens of any sequences.
    pub fn prefix_for(self, tokens: &'a [[u32; 2]]) -> Self {
        let visible = VisibleKeys::new(Window::default(), 0, self.problem.shared_prefix);
        Self { tokens: tokens.len(), visible, gathered: tokens, ..self }
    }

    #[inline(always)]
    pub fn is_prefix(&self) -> bool {
        !self.gathered.is_empty()
    }

    /// The query heads of a KV head's rows.
    #[inline(always)]
    pub fn q_heads(&self, kv_head: usize) -> Range<usize> {
        let first = kv_head * self.head_step + self.first_head;
        first..first + self.group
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
        match self.gathered.get(token) {
            Some(&[batch, token]) => [batch as usize, q_head, token as usize],
            None => [self.origin.0, q_head, self.origin.1 + token],
        }
    }

    /// Each row's token, and its [`Self::at`], without a division for each.
    #[inline(always)]
    pub fn rows_at(
        &self,
        kv_head: usize,
        rows: Range<usize>,
    ) -> impl Iterator<Item = (usize, [usize; 3])> {
        let (mut token, mut member) = (rows.start / self.group, rows.start % self.group);
        let first_head = self.q_heads(kv_head).start;
        rows.map(move |_| {
            let row = (token, self.at(first_head + member, token));
            (token, member) =
                if member + 1 == self.group { (token + 1, 0) } else { (token, member + 1) };
            row
        })
    }

    /// [`Self::at`] for a row of a KV head.
    #[inline(always)]
    pub fn row_at(&self, kv_head: usize, row: usize) -> [usize; 3] {
        self.at(self.q_heads(kv_head).start + row % self.group, row / self.group)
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
    /// Positions or, with key lists, each list's entries.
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
