//! The pass over a prefix that the sequences share: one prefill, with all their rows as its
//! queries. The epilogue later merges each row's result with that of the sequence's own keys.
//!
//! Whether the pass pays depends on the batch, and it changes the bits. So `batch_invariant` rules it
//! out.

use std::ffi::CStr;

use super::epilogue::{Epilogue, PrefixPartials};
use super::keys::Keys;
use super::prefill::{HeadSummary, Prefill};
use super::sequence::{Method, Sequence, Task, split_of};
use super::topk::Selection;
use super::{Target, workers_for};
use crate::arena::{Arena, Shared};
use crate::error::Result;
use crate::feature::{Feature, Features};
use crate::problem::AttentionProblem;
use crate::simd::Vector;
use crate::threads::Threads;

/// A shorter prefix stays in the cache from one sequence to the next, and is not worth a pass.
const MIN_KEYS: usize = 256;
/// A sequence with more rows spreads the cost of reading the prefix over enough of its own.
const MAX_ROWS: usize = 128;
/// Packing the prefix costs what decode takes for three or four sequences. So the pass needs this
/// many, or fewer that have a vector's worth of rows.
const MIN_SEQUENCES: usize = 5;
const MIN_SEQUENCES_AND_ROWS: [usize; 2] = [3, 16];
/// The promise is ignored beside these, most of which make rows treat the prefix differently.
const OBSTACLES: Features = Features::NONE.with(&[
    Feature::Mask,
    Feature::KeyScores,
    Feature::KeyLists,
    Feature::Dropout,
    Feature::BatchInvariant,
]);

pub struct SharedPrefix<'a, V: Vector> {
    problem: &'a AttentionProblem<'a>,
    prefill: Prefill<'a, V>,
    splits: usize,
    /// The most tokens that can take part, whatever the lengths.
    most_tokens: usize,
    /// Whether enough sequences take part at their present lengths. The scratch does not depend on it.
    pays: bool,
}

/// The scratch that says which tokens take part.
pub struct Tables<'a> {
    /// Each one's first and third indices in `q`.
    tokens: &'a mut [[u32; 2]],
    /// See [`PrefixPartials::first_tokens`].
    first_tokens: &'a mut [u32],
}

/// Whether a sequence has few rows, all of which see the whole prefix.
fn takes_part(sequence: &Sequence) -> bool {
    let sees_all = || {
        let seen = sequence.visible.seen_by_all(0..sequence.tokens);
        seen.start == 0 && seen.end >= sequence.problem.shared_prefix
    };
    (1..=MAX_ROWS).contains(&sequence.rows()) && sees_all()
}

#[inline(never)]
fn pays(problem: &AttentionProblem) -> bool {
    let sequences = (0..problem.batch.size).map(|index| Sequence::new(problem, index));
    let (count, rows) = sequences
        .filter(takes_part)
        .fold((0, 0), |(count, rows), sequence| (count + 1, rows + sequence.rows()));
    let [fewer, with_rows] = MIN_SEQUENCES_AND_ROWS;
    count >= MIN_SEQUENCES || count >= fewer && rows >= with_rows
}

impl<'a, V: Vector> SharedPrefix<'a, V> {
    /// `None` if the problem gets no such pass.
    #[inline]
    pub fn of(
        problem: &'a AttentionProblem,
        features: Features,
        target: &Target,
    ) -> Result<Option<Self>> {
        if problem.shared_prefix < MIN_KEYS || features.outside(OBSTACLES) != features {
            return Ok(None);
        }
        let most_tokens = most_tokens(problem);
        let prefill = Prefill::exact(problem, features, target)?;
        let splits = (32 / problem.kv_heads).min(problem.shared_prefix / 1024).clamp(1, 16);
        Ok((1..u32::MAX as usize).contains(&most_tokens).then_some(Self {
            problem,
            prefill,
            splits,
            most_tokens,
            pays: pays(problem),
        }))
    }

    /// The first keys of a sequence that the pass takes: the whole prefix, or none.
    pub fn keys_taken(&self, sequence: &Sequence) -> usize {
        if self.pays && takes_part(sequence) { self.problem.shared_prefix } else { 0 }
    }

    /// The pass's kernel, if it runs.
    pub fn kernel_name(&self) -> Option<&'static CStr> {
        let rows = self.most_tokens * self.problem.group();
        self.pays.then(|| self.prefill.for_size(rows, self.problem.shared_prefix).name())
    }

    pub fn partial_rows(&self) -> usize {
        (self.most_tokens * self.problem.q_heads).saturating_mul(self.splits)
    }

    pub fn worker_bytes(&self) -> usize {
        self.prefill.scratch_bytes(self.most_tokens * self.problem.group())
    }

    pub fn tables<'s>(&self, arena: &mut Arena<'s>) -> Tables<'s> {
        Tables {
            tokens: arena.take(self.most_tokens),
            first_tokens: arena.take(self.problem.batch.size),
        }
    }

    /// Leaves the results in the epilogue, from partial row `first` on. `memory` has `worker_bytes`
    /// for each of `workers`.
    pub fn run<'s>(
        &self,
        tables: Tables<'s>,
        (epilogue, first): (&mut Epilogue<'s, V>, usize),
        (memory, worker_bytes, workers): (&Shared<u8>, usize, usize),
        threads: &mut Threads,
    ) -> Result<()>
    where
        'a: 's,
    {
        let (problem, splits, keys) = (self.problem, self.splits, self.problem.shared_prefix);
        let Some((sequence, first_tokens)) = self.pays.then(|| tables.fill(problem)).flatten()
        else {
            return Ok(());
        };
        let (rows, limits) = (sequence.rows(), self.prefill.limits());
        let per_key = problem.kv_heads * (problem.head_size + problem.value_size);
        let workers = workers_for(per_key.saturating_mul(rows).saturating_mul(keys), workers);
        let parts = problem.kv_heads * splits;
        let chunks = workers.div_ceil(parts).max(rows.div_ceil(limits.prefill_rows));
        let chunk_rows = rows.div_ceil(chunks).next_multiple_of(limits.panel_rows);
        let shared = &*epilogue;
        threads.for_each(workers, parts * rows.div_ceil(chunk_rows), &|worker, index| {
            let (head, split) = (index % problem.kv_heads, index / problem.kv_heads % splits);
            let first_row = index / parts * chunk_rows;
            let task = &Task {
                sequence,
                heads: head..head + 1,
                rows: first_row..rows.min(first_row + chunk_rows),
                keys: split_of(keys, split, splits),
                split,
                splits,
                takes_all_splits: false,
                method: Method { prefill: true, top_k: false },
                first_partial: first,
            };
            // SAFETY: the tasks share no row and split, and no two run at once on one worker.
            let (output, memory) =
                unsafe { (&mut shared.output_of(task), memory.chunk(worker, worker_bytes)) };
            let summary = HeadSummary { directions: &[], selection: Selection::All };
            let keys = Keys::Span(task.keys.clone());
            self.prefill.run(task, None, keys, summary, output, &mut Arena::new(memory));
        })?;
        epilogue.prefix = PrefixPartials { first, splits, tokens: sequence.tokens, first_tokens };
        Ok(())
    }
}

impl<'a> Tables<'a> {
    /// Returns all the tokens that take part as one sequence, if there are any, and `first_tokens`.
    fn fill(self, problem: &'a AttentionProblem) -> Option<(Sequence<'a>, &'a [u32])> {
        let (mut count, mut owner) = (0, None);
        for (index, first_token) in self.first_tokens.iter_mut().enumerate() {
            let sequence = Sequence::new(problem, index);
            if !takes_part(&sequence) {
                *first_token = PrefixPartials::NONE;
                continue;
            }
            // Sequence 0 may be too short to have had its pages checked.
            owner.get_or_insert(sequence);
            *first_token = count as u32;
            for token in 0..sequence.tokens {
                let [batch, _, token] = sequence.at(0, token);
                self.tokens[count] = [batch as u32, token as u32];
                count += 1;
            }
        }
        Some((owner?.prefix_for(&self.tokens[..count]), self.first_tokens))
    }
}

fn most_tokens(problem: &AttentionProblem) -> usize {
    let batch = &problem.batch;
    let if_few = |tokens: usize| if tokens * problem.group() <= MAX_ROWS { tokens } else { 0 };
    match batch.q_offsets {
        Some(_) => (0..batch.size).map(|index| if_few(batch.tokens_of(index).1.len())).sum(),
        None => batch.size * if_few(batch.tokens),
    }
}
