//! How a problem is cut into tasks.
//!
//! What changes a result's bits (the kernel, and where keys are split) depends on the sequence and
//! the cache's layout. The thread count and the rest of the batch only decide how rows, heads and
//! splits are shared among tasks, and a row is computed the same way in any task.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::sequence::{Method, Sequence, Task, split_of};
use super::topk::keys_without_top_k;
use super::{WORK_PER_THREAD, decode, key_lists, topk, workers_for};
use crate::problem::AttentionProblem;
use crate::view::View;

/// What the planner knows of the kernels.
#[derive(Clone, Copy)]
pub struct Limits {
    /// From this many rows on, a sequence goes to the prefill kernel.
    pub prefill_from: usize,
    /// A prefill task has a multiple of `panel_rows`, up to `prefill_rows`.
    pub panel_rows: usize,
    pub prefill_rows: usize,
}

/// Scratch up to this size is taken for all the keys that the cache has room for, so that the first
/// step of a decode loop warms up all the others. Beyond it, scratch follows the keys in use.
const ROOMY_SCRATCH_BYTES: usize = 8 << 20;

/// Packing K and V for a prefill task costs about what this many rows do.
const ROWS_PER_PACKING: usize = 32;

/// Upper bounds on what a schedule needs.
#[derive(Clone, Copy, Default)]
pub struct Capacity {
    /// The most rows that a sequence of each kernel has; 0 if there is none.
    pub prefill_rows: usize,
    pub decode_rows: usize,
    pub partial_rows: usize,
    /// The most keys that top-k selects among in one sequence.
    pub top_k_keys: usize,
    /// The words of top-k's pre-pass, over all sequences and heads.
    pub top_k_words: usize,
    pub workers: usize,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct SequencePlan {
    first_key: usize,
    end_key: usize,
    pub splits: usize,
    /// A row has a task for each split, or one task for all its splits.
    tasks_per_row: usize,
    heads_per_task: usize,
    rows_per_task: usize,
    first_task: usize,
    pub first_partial: usize,
    /// Where the words of top-k's pre-pass start, and how many each head has.
    first_top_k_word: usize,
    top_k_words: usize,
}

pub struct Schedule<'a> {
    planner: Planner<'a>,
    pub sequences: &'a [SequencePlan],
    pub tasks: usize,
    pub workers: usize,
    /// The partial results that no task merges itself.
    pub unmerged_rows: usize,
    /// A worker's share is so short that a second fork and join would count.
    pub is_short: bool,
}

#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub problem: &'a AttentionProblem<'a>,
    pub limits: Limits,
}

impl<'a> Planner<'a> {
    /// The method for a sequence of this many rows, and of this many keys before its mask.
    pub fn method(&self, rows: usize, keys: usize) -> Method {
        let problem = self.problem;
        let top_k = keys > keys_without_top_k(problem);
        let prefill = match top_k {
            false => key_lists::rows_per_list(problem, rows) >= self.limits.prefill_from,
            // A selection that rows share costs about what three tokens' own do.
            true => {
                rows >= self.limits.prefill_from.min(4 * problem.group())
                    && keys <= topk::MAX_PREFILL_KEYS
            }
        };
        Method { prefill, top_k }
    }

    /// Never falls as a sequence's keys grow, and changes only when they double.
    pub fn capacity(&self, threads: usize) -> Capacity {
        let (problem, batch) = (self.problem, &self.problem.batch);
        // Without packing, one sequence stands for all.
        let distinct = if batch.q_offsets.is_some() { batch.size } else { 1 };
        let roomy = self.capacity_for(threads, distinct, |_| batch.slots);
        let words = (roomy.partial_rows.saturating_mul(problem.value_size + 16))
            .saturating_add(roomy.top_k_words)
            .saturating_add(4 * roomy.top_k_keys * roomy.workers);
        if words <= ROOMY_SCRATCH_BYTES / 4 {
            return roomy;
        }
        let in_use = |index| Sequence::new(problem, index).keys().len().next_power_of_two();
        self.capacity_for(threads, batch.size, |index| in_use(index).min(batch.slots))
    }

    /// The first `distinct` sequences stand for all, and `keys_of` bounds each one's keys.
    fn capacity_for(
        &self,
        threads: usize,
        distinct: usize,
        keys_of: impl Fn(usize) -> usize,
    ) -> Capacity {
        let (problem, copies) = (self.problem, self.problem.batch.size / distinct);
        let add = |total: &mut usize, each: usize| {
            *total = total.saturating_add(each.saturating_mul(copies))
        };
        let (mut capacity, mut work) = (Capacity::default(), 0);
        for sequence in 0..distinct {
            let rows = problem.batch.tokens_of(sequence).1.len() * problem.group();
            let most_keys = key_lists::entries(problem).unwrap_or_else(|| keys_of(sequence));
            // The method changes at these counts of keys alone.
            for keys in [keys_without_top_k(problem), topk::MAX_PREFILL_KEYS, usize::MAX] {
                let prefill = self.method(rows, keys.min(most_keys)).prefill;
                let most =
                    if prefill { &mut capacity.prefill_rows } else { &mut capacity.decode_rows };
                *most = key_lists::rows_per_list(problem, rows).max(*most);
            }
            let dense = most_keys.min(keys_without_top_k(problem));
            let splits = self.splits(self.method(rows, dense), rows, dense);
            add(&mut capacity.partial_rows, self.partial_rows(rows, splits));
            if most_keys > dense {
                capacity.top_k_keys = capacity.top_k_keys.max(most_keys);
                if self.method(rows, dense + 1).prefill {
                    add(&mut capacity.top_k_words, problem.kv_heads * most_keys);
                }
            }
            add(&mut work, self.work(rows, most_keys));
        }
        Capacity { workers: workers_for(work, threads), ..capacity }
    }

    /// `visible` gives the keys of a sequence that are left to its tasks, as [`Task::keys`] does.
    pub fn schedule(
        &self,
        sequences: &'a mut [SequencePlan],
        threads: usize,
        visible: &dyn Fn(&Sequence) -> Range<usize>,
    ) -> Schedule<'a> {
        let problem = self.problem;
        let mut work = 0usize;
        for (index, plan) in sequences.iter_mut().enumerate() {
            let sequence = Sequence::new(problem, index);
            Range { start: plan.first_key, end: plan.end_key } = visible(&sequence);
            work = work.saturating_add(self.work(sequence.rows(), plan.keys().len()));
        }
        let workers = workers_for(work, threads);
        let (mut tasks, mut partial_rows, mut unmerged_rows, mut top_k_words) = (0, 0, 0, 0);
        for (index, plan) in sequences.iter_mut().enumerate() {
            let sequence = Sequence::new(problem, index);
            let (rows, keys) = (sequence.rows(), plan.keys().len());
            let method = self.method(rows, sequence.keys().len());
            plan.splits = self.splits(method, rows, keys);
            // The tasks that this sequence's share of the work deserves, at one a worker.
            let fair_tasks = (workers as f32 * self.work(rows, keys) as f32 / work.max(1) as f32)
                .ceil() as usize;
            let listed = key_lists::rows_per_task(problem, rows, self.limits.prefill_rows);
            (plan.heads_per_task, plan.rows_per_task) = match method {
                _ if listed.is_some() => (1, listed.unwrap_or(rows)),
                // A task's rows decide which keys are gathered together, and with that the bits.
                Method { prefill: true, top_k: true } => (1, self.limits.prefill_rows),
                Method { prefill: false, top_k: true } => (1, self.rows_that_select_alike()),
                Method { prefill: true, .. } => {
                    let tasks = if workers > 1 { 4 * fair_tasks } else { 1 };
                    (1, self.prefill_rows_per_task(rows, plan.splits, tasks, fair_tasks))
                }
                Method { prefill: false, .. } => (
                    self.decode_heads_per_task(rows.max(1), keys, plan.splits, fair_tasks),
                    rows.max(1),
                ),
            };
            let head_chunks = problem.kv_heads.div_ceil(plan.heads_per_task);
            let together = !method.prefill
                && listed.is_none()
                && self.heads_suffice(head_chunks, fair_tasks, rows, keys);
            plan.tasks_per_row = if together { 1 } else { plan.splits };
            (plan.first_task, plan.first_partial) = (tasks, partial_rows);
            plan.first_top_k_word = top_k_words;
            plan.top_k_words =
                if method.prefill && method.top_k { sequence.keys().len() } else { 0 };
            top_k_words += problem.kv_heads * plan.top_k_words;
            tasks += head_chunks * plan.tasks_per_row * rows.div_ceil(plan.rows_per_task);
            partial_rows += self.partial_rows(rows, plan.splits);
            unmerged_rows += self.partial_rows(rows, plan.tasks_per_row);
        }
        let is_short = work / workers <= 128 * WORK_PER_THREAD;
        Schedule { planner: *self, sequences, tasks, workers, unmerged_rows, is_short }
    }

    /// Whether a task for each chunk of heads keeps `workers` busy, and is short enough that a slow
    /// core costs less than setting up each split and merging them on other cores would.
    fn heads_suffice(&self, chunks: usize, workers: usize, rows: usize, keys: usize) -> bool {
        chunks >= 2 * workers
            && chunks.is_multiple_of(workers)
            && self.work(rows, keys) / chunks <= 32 * WORK_PER_THREAD
    }

    /// A sequence's work in multiply-adds. Reading a key costs about four rows' arithmetic on it.
    fn work(&self, rows: usize, keys: usize) -> usize {
        let problem = self.problem;
        let per_key = problem.kv_heads * (problem.head_size + problem.value_size);
        let rows = if rows == 0 { 0 } else { rows + 4 };
        per_key.saturating_mul(rows).saturating_mul(keys.saturating_add(1))
    }

    /// Into how many parts a sequence's keys are split: enough to fill a large machine, while a
    /// part stays long against its merge. Never falls as `keys` grows.
    fn splits(&self, method: Method, rows: usize, keys: usize) -> usize {
        if method.top_k || rows == 0 {
            return 1;
        }
        let heads = self.problem.kv_heads;
        let listed = key_lists::rows_per_task(self.problem, rows, self.limits.prefill_rows);
        let task_rows =
            listed.unwrap_or(if method.prefill { self.limits.panel_rows } else { rows });
        let tasks = heads * rows.div_ceil(task_rows);
        // The first 16 tasks are worth a merge of up to a tenth of the work; further ones less.
        let to_fill = (16 / tasks).min(keys / if rows > 16 { 512 } else { 256 });
        if method.prefill || listed.is_some() {
            return to_fill.max((32 / tasks).min(keys / 1024)).max(1);
        }
        // Where heads are not to be parted, only splits can even out the work.
        let keys_per_row = if self.problem.heads_are_interleaved() { 64 } else { 256 };
        let to_balance = (64 / tasks).max(16).min(keys / (keys_per_row * rows.max(4)));
        // The nearest power of two is shared evenly by most pools without parting the heads.
        let even =
            1 << (to_fill.max(to_balance).max(self.splits_to_spread(rows, keys)) * 3 / 2).ilog2();
        // Long sequences get more splits, which a large machine can share.
        keys.div_ceil(4096).max(even)
    }

    /// A core that reads a few heads of each large token uses as small a share of its L2's sets.
    /// Splits let it read more heads of fewer tokens: one for each MiB, which is half an L2.
    /// With more rows, the merge costs more and the reading counts for less.
    fn splits_to_spread(&self, rows: usize, keys: usize) -> usize {
        let problem = self.problem;
        let row_bytes = |cache: &View| cache.shape[3] * cache.dtype.size();
        let token_bytes =
            problem.kv_heads * (row_bytes(&problem.k.values) + row_bytes(&problem.v.values));
        if !problem.heads_are_interleaved() || token_bytes < rows << 14 {
            return 1;
        }
        (token_bytes.saturating_mul(keys) >> 20).min(keys / 32).clamp(1, 8)
    }

    fn partial_rows(&self, rows: usize, splits: usize) -> usize {
        if splits > 1 { (self.problem.kv_heads * rows).saturating_mul(splits) } else { 0 }
    }

    /// More rows spread the cost of packing K and V; at least `tasks` even out a causal triangle.
    /// Where tasks are alike, a few more may spare some of the `workers` a last turn of idling.
    fn prefill_rows_per_task(
        &self,
        rows: usize,
        splits: usize,
        tasks: usize,
        workers: usize,
    ) -> usize {
        let Limits { panel_rows, prefill_rows, .. } = self.limits;
        let per_chunk = self.problem.kv_heads * splits;
        let fewest = tasks.div_ceil(per_chunk).max(rows.div_ceil(prefill_rows));
        let time = |&size: &usize| {
            (per_chunk * rows.div_ceil(size)).div_ceil(workers.max(1)) * (size + ROWS_PER_PACKING)
        };
        let sizes =
            (fewest..fewest + 3).map(|chunks| rows.div_ceil(chunks).next_multiple_of(panel_rows));
        sizes.min_by_key(time).expect("there are three")
    }

    fn mask_varies_by_head(&self) -> bool {
        self.problem.mask.is_some_and(|mask| mask.shape[1] > 1)
    }

    fn rows_that_select_alike(&self) -> usize {
        let group = self.problem.group();
        if self.mask_varies_by_head() || group > decode::MAX_ROWS { 1 } else { group }
    }

    fn decode_heads_per_task(
        &self,
        rows: usize,
        keys: usize,
        splits: usize,
        tasks: usize,
    ) -> usize {
        let problem = self.problem;
        // Heads that lie apart go together only while one is too short to be worth a task.
        if !self.problem.heads_are_interleaved() && keys > 128 || self.mask_varies_by_head() {
            return 1;
        }
        // A whole number of tasks for each worker, as near as the heads allow.
        let heads = problem.kv_heads;
        let fewest = heads.div_ceil(decode::MAX_ROWS / rows);
        let even = |chunks: &usize| {
            heads.is_multiple_of(*chunks) && (chunks * splits).is_multiple_of(tasks.max(1))
        };
        let mut chunks = match fewest * splits >= 4 * tasks {
            true => fewest,
            false => (fewest..heads.min(4 * tasks)).find(even).unwrap_or(heads.min(4 * tasks)),
        };
        // Of many workers one is always slow, and the others can only steal whole tasks from it.
        let can_halve =
            |chunks: usize| heads.is_multiple_of(2 * chunks) && heads / (2 * chunks) >= 4;
        while tasks > 2 && 2 * chunks <= tasks && chunks * splits < 4 * tasks && can_halve(chunks) {
            chunks *= 2;
        }
        heads.div_ceil(chunks)
    }
}

impl SequencePlan {
    fn keys(&self) -> Range<usize> {
        self.first_key..self.end_key
    }

    /// Where the words of top-k's pre-pass over a head are.
    pub fn top_k_words(&self, head: usize) -> Range<usize> {
        let first = self.first_top_k_word + head * self.top_k_words;
        first..first + self.top_k_words
    }

    /// The splits are left for a pass of their own to merge.
    pub fn needs_merge(&self) -> bool {
        self.tasks_per_row > 1
    }
}

impl<'a> Schedule<'a> {
    /// Whether the sequences have about as many keys, and so their tasks about as much work.
    pub fn is_even(&self) -> bool {
        let keys = || self.sequences.iter().map(|plan| plan.keys().len());
        keys().max().unwrap_or(0) / 2 <= keys().min().unwrap_or(0)
    }

    /// Whether the task before this decode one has the same heads and rows, and the split before.
    pub fn resumes(&self, task: &Task) -> bool {
        let problem = self.planner.problem;
        task.split > 0 && (!problem.heads_are_interleaved() || task.heads.len() == problem.kv_heads)
    }

    pub fn task(&self, index: usize) -> Task<'a> {
        let problem = self.planner.problem;
        let sequence = self.sequences.partition_point(|plan| plan.first_task <= index) - 1;
        let (plan, sequence) = (&self.sequences[sequence], Sequence::new(problem, sequence));
        let part = |whole: Range<usize>, len: usize, nth: usize| {
            let start = (whole.start + nth * len).min(whole.end);
            start..(start + len).min(whole.end)
        };
        let head_chunks = problem.kv_heads.div_ceil(plan.heads_per_task);
        let index = index - plan.first_task;
        let method = self.planner.method(sequence.rows(), sequence.keys().len());
        let (nth, index) = (
            index % (head_chunks * plan.tasks_per_row),
            index / (head_chunks * plan.tasks_per_row),
        );
        // Decode's tasks go in the order of their addresses.
        let (heads, split) = match method.prefill || problem.heads_are_interleaved() {
            true => (nth % head_chunks, nth / head_chunks),
            false => (nth / plan.tasks_per_row, nth % plan.tasks_per_row),
        };
        let keys = split_of(plan.keys().len(), split, plan.tasks_per_row);
        // The last rows of a causal sequence see the most keys, and long tasks should start first.
        let rows = sequence.rows().div_ceil(plan.rows_per_task) - 1 - index;
        Task {
            sequence,
            heads: part(0..problem.kv_heads, plan.heads_per_task, heads),
            rows: part(0..sequence.rows(), plan.rows_per_task, rows),
            keys: plan.first_key + keys.start..plan.first_key + keys.end,
            split,
            splits: plan.splits,
            takes_all_splits: plan.tasks_per_row < plan.splits,
            method,
            first_partial: plan.first_partial,
        }
    }
}
