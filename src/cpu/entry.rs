//! One batch entry of a problem, and a task's share of it.

use std::ops::Range;

use crate::problem::AttentionProblem;
use crate::visibility::VisibleKeys;

#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub problem: &'a AttentionProblem,
    pub index: usize,
    pub tokens: usize,
    pub group: usize,
    pub band: VisibleKeys,
    /// Where token 0 is in `q`: its first and third indices.
    origin: (usize, usize),
}

impl<'a> Entry<'a> {
    pub fn new(problem: &'a AttentionProblem, index: usize) -> Self {
        let (batch, tokens) = problem.batch.tokens_of(index);
        let (group, band) = (problem.group(), problem.visible_keys(index));
        Self { problem, index, tokens: tokens.len(), group, band, origin: (batch, tokens.start) }
    }

    /// The rows of each KV head.
    pub fn rows(&self) -> usize {
        self.tokens * self.group
    }

    /// The keys that any row sees, before masks.
    pub fn keys(&self) -> Range<usize> {
        self.band.seen_by_any(0..self.tokens)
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

    /// Each row's token and index into the same, without a division for each.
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

    /// A row's index into the same.
    #[inline(always)]
    pub fn row_at(&self, kv_head: usize, row: usize) -> [usize; 3] {
        self.at(kv_head * self.group + row % self.group, row / self.group)
    }
}

/// How an entry is computed.
#[derive(Clone, Copy)]
pub struct Method {
    pub wide: bool,
    /// A dynamic mask may drop keys. Otherwise its scores are just a bias.
    pub selects: bool,
}

/// Some rows of some KV heads, against some keys.
#[derive(Clone)]
pub struct Task<'a> {
    pub entry: Entry<'a>,
    /// One head for the wide kernel.
    pub heads: Range<usize>,
    pub rows: Range<usize>,
    pub keys: Range<usize>,
    /// Which of how many splits of these rows' keys this is.
    pub split: usize,
    pub splits: usize,
    /// It stands for them all: it has all the keys, runs the splits in turn, and merges them.
    pub takes_all_splits: bool,
    pub method: Method,
    /// Where the entry's partial results start, in rows.
    pub first_partial: usize,
}

/// The numbers of a split's keys. Splits are as even as whole vectors of keys allow.
pub fn split_of(keys: usize, split: usize, splits: usize) -> Range<usize> {
    let start = |split| if split == splits { keys } else { (keys * split / splits + 8) / 16 * 16 };
    start(split)..start(split + 1)
}
