//! Runs an attention problem: scratch, the passes over a shared prefix and over each head, the tasks,
//! and their merge.

use std::ffi::CStr;
use std::ops::Range;

use super::decode::Decode;
use super::epilogue::Epilogue;
use super::keys::Keys;
use super::prefill::{HeadSummary, Prefill};
use super::schedule::{Capacity, Planner, Schedule, SequencePlan};
use super::sequence::{Sequence, Task};
use super::shared_prefix::{self, SharedPrefix};
use super::topk::{Selection, Selector};
use super::{Cpu, catalogue, key_lists, mask, smoothing, workers_for};
use crate::arena::{Arena, Shared};
use crate::error::Result;
use crate::feature::Feature;
use crate::host::{Host, Scratch};
use crate::problem::AttentionProblem;
use crate::simd::{Vector, prefetch};
use crate::threads::{Sharing, Stage};
use crate::visibility::intersect;

/// The most query heads in a task of the merge, whose cache misses then overlap.
const HEADS_PER_MERGE: usize = 4;
const PREFETCHED_SPLITS: usize = 16;

pub struct Driver<'a, V: Vector> {
    problem: &'a AttentionProblem<'a>,
    planner: Planner<'a>,
    capacity: Capacity,
    prefill: Prefill<'a, V>,
    decode: Decode<'a, V>,
    prefix: Option<SharedPrefix<'a, V>>,
    worker_bytes: usize,
}

/// The scratch of a call.
struct Buffers<'a, V> {
    plans: &'a mut [SequencePlan],
    /// What the pre-pass finds, for each KV head of each sequence.
    directions: Shared<'a, V>,
    top_k_words: Shared<'a, u32>,
    prefix_tables: Option<shared_prefix::Tables<'a>>,
    epilogue: Epilogue<'a, V>,
    workers: Shared<'a, u8>,
}

impl<'a, V: Vector> Driver<'a, V> {
    pub fn new(Cpu { host, target, .. }: &Cpu, problem: &'a AttentionProblem) -> Result<Self> {
        catalogue::check_precision(problem)?;
        if problem.dropout.is_some() {
            catalogue::check_top_k_in_prefill(problem)?;
        }
        let features = problem.features();
        let prefill = Prefill::new(problem, features, target)?;
        let decode = Decode::new(problem, features.without(Feature::Dropout), target)?;
        let mut limits = prefill.limits();
        limits.prefill_from = match problem.dropout {
            // Only prefill has dropout.
            Some(_) => 1,
            None => limits.prefill_from.max(decode.leads_below()),
        };
        let planner = Planner { problem, limits };
        let capacity = planner.capacity(host.threads.count());
        let prefix = SharedPrefix::of(problem, features, target)?;
        let mut driver =
            Self { problem, planner, capacity, prefill, decode, prefix, worker_bytes: 0 };
        let kernel_bytes = prefill
            .scratch_bytes(capacity.prefill_rows)
            .max(decode.scratch_bytes(capacity.decode_rows))
            .max(driver.prefix.as_ref().map_or(0, SharedPrefix::worker_bytes))
            .max(Arena::measure(|arena| driver.samples(arena)));
        driver.worker_bytes =
            Arena::measure(|arena| (driver.selector(arena), driver.entries(arena)))
                .saturating_add(kernel_bytes);
        Ok(driver)
    }

    /// A batch that uses both kernels is named for the prefill one.
    pub fn kernel_name(&self) -> &'static CStr {
        let mut sequences =
            (0..self.problem.batch.size).map(|index| Sequence::new(self.problem, index));
        if let Some(name) = self.prefix.as_ref().and_then(SharedPrefix::kernel_name) {
            return name;
        }
        let is_prefill = |sequence: &Sequence| {
            self.planner.method(sequence.rows(), sequence.keys().len()).prefill
        };
        match sequences.find(is_prefill) {
            Some(sequence) => self.prefill.for_size(sequence.rows(), sequence.keys().len()).name(),
            None => self.decode.name(self.capacity.decode_rows),
        }
    }

    pub fn scratch_bytes(&self) -> usize {
        Arena::measure(|arena| self.buffers(arena))
    }

    pub fn prepare<'s>(&self, scratch: &'s mut Scratch) -> Result<&'s mut [u8]> {
        scratch.get(self.scratch_bytes(), self.problem.workspace.as_ref())
    }

    pub fn run(&self, Host { scratch, threads, .. }: &mut Host) -> Result<()> {
        let problem = self.problem;
        let Buffers { plans, directions, top_k_words, prefix_tables, mut epilogue, workers } =
            self.buffers(&mut Arena::new(self.prepare(scratch)?));
        if let (Some(prefix), Some(tables)) = (&self.prefix, prefix_tables) {
            let memory = (&workers, self.worker_bytes, self.capacity.workers);
            prefix.run(tables, (&mut epilogue, self.capacity.partial_rows), memory, threads)?;
        }
        let schedule = self
            .planner
            .schedule(plans, self.capacity.workers, &|sequence| self.keys_left(sequence));
        // SAFETY: no two tasks that run at once have the same worker.
        let memory_of = |worker: usize| unsafe { workers.chunk(worker, self.worker_bytes) };

        let directions_len = self.directions_len();
        if directions_len + self.capacity.top_k_words > 0 {
            let heads = problem.batch.size * problem.kv_heads;
            threads.for_each(schedule.workers, heads, &|worker, index| {
                let (sequence, head) = (index / problem.kv_heads, index % problem.kv_heads);
                let words = schedule.sequences[sequence].top_k_words(head);
                // SAFETY: each head has one task.
                let (directions, words) =
                    unsafe { (directions.chunk(index, directions_len), top_k_words.part(words)) };
                let sequence = Sequence::new(problem, sequence);
                self.pre_pass(&sequence, head, directions, words, Arena::new(memory_of(worker)));
            })?;
        }
        let (directions, top_k_words) = (directions.finish(), top_k_words.finish());

        let sharing = match self.capacity.prefill_rows {
            0 if schedule.is_even() => Sharing::Runs,
            0 => Sharing::Dealt,
            // Prefill tasks come longest first, and are long beside a look at every worker's queue.
            _ => Sharing::InOrder,
        };
        let (schedule, epilogue) = (&schedule, &epilogue);
        let attend = &|worker, index, follows| {
            // The caller's core has just written these.
            prefetch::value(self);
            prefetch::value(problem);
            prefetch::value(schedule);
            prefetch::value(epilogue);
            let task = schedule.task(index);
            let (sequence, head) = (task.sequence.index, task.heads.start);
            let summary = (
                &directions[(sequence * problem.kv_heads + head) * directions_len..]
                    [..directions_len],
                &top_k_words[schedule.sequences[sequence].top_k_words(head)],
            );
            // The worker's next task, unless this one or that is stolen.
            let next = || {
                (index + schedule.workers < schedule.tasks)
                    .then(|| schedule.task(index + schedule.workers))
            };
            let resumes = follows && schedule.resumes(&task);
            // SAFETY: the schedule's tasks share no row and split, and each is run once.
            unsafe { self.run_task(&task, resumes, next, summary, epilogue, memory_of(worker)) };
        };
        let attend = Stage { tasks: schedule.tasks, sharing, body: attend };
        if schedule.unmerged_rows == 0 {
            return threads.share(schedule.workers, attend, None);
        }
        let heads = problem.batch.size * problem.q_heads;
        let chunk = heads.div_ceil(schedule.workers).min(HEADS_PER_MERGE);
        let merge = &|_, nth: usize, _| {
            // SAFETY: it follows all the kernels, and no two tasks have the same head.
            unsafe {
                self.merge_splits(schedule, epilogue, nth * chunk..heads.min((nth + 1) * chunk))
            }
        };
        let merge = Stage { tasks: heads.div_ceil(chunk), sharing: Sharing::Runs, body: merge };
        if schedule.is_short {
            return threads.share(schedule.workers, attend, Some(merge));
        }
        threads.share(schedule.workers, attend, None)?;
        // The parts are in other cores' caches, so a float here costs many multiply-adds.
        let work = 48 * schedule.unmerged_rows * problem.value_size;
        threads.share(workers_for(work, schedule.workers), merge, None)
    }

    /// What the tasks of a sequence share out: see [`Task::keys`].
    fn keys_left(&self, sequence: &Sequence) -> Range<usize> {
        if let Some(entries) = key_lists::entries(self.problem) {
            return 0..entries;
        }
        let keys = mask::visible_keys::<V>(sequence);
        match &self.prefix {
            Some(prefix) => keys.start + prefix.keys_taken(sequence)..keys.end,
            None => keys,
        }
    }

    fn buffers<'s>(&self, arena: &mut Arena<'s>) -> Buffers<'s, V>
    where
        'a: 's,
    {
        let heads = self.problem.batch.size * self.problem.kv_heads;
        let prefix_rows = self.prefix.as_ref().map_or(0, SharedPrefix::partial_rows);
        Buffers {
            plans: arena.take(self.problem.batch.size),
            directions: arena.share(heads.saturating_mul(self.directions_len())),
            top_k_words: arena.share(self.capacity.top_k_words),
            prefix_tables: self.prefix.as_ref().map(|prefix| prefix.tables(arena)),
            epilogue: Epilogue::new(
                self.problem,
                self.capacity.partial_rows.saturating_add(prefix_rows),
                arena,
            ),
            workers: arena.share(self.capacity.workers.saturating_mul(self.worker_bytes)),
        }
    }

    /// The vectors of a head's directions, if its keys are smoothed.
    fn directions_len(&self) -> usize {
        let smooths = self.capacity.prefill_rows > 0 && self.prefill.quantizes_keys();
        if smooths { smoothing::DIRECTIONS * self.problem.head_size.div_ceil(V::LANES) } else { 0 }
    }

    fn samples<'s>(&self, arena: &mut Arena<'s>) -> &'s mut [V] {
        smoothing::samples(self.directions_len() / smoothing::DIRECTIONS, arena)
    }

    fn selector<'s>(&self, arena: &mut Arena<'s>) -> Option<Selector<'s>> {
        let Capacity { top_k_keys, top_k_words, .. } = self.capacity;
        let rows = if top_k_words > 0 { self.planner.limits.prefill_rows } else { 0 };
        (top_k_keys > 0).then(|| Selector::new(self.problem, top_k_keys, rows, arena))
    }

    /// Room for the positions of one key list.
    fn entries<'s>(&self, arena: &mut Arena<'s>) -> &'s mut [u32] {
        arena.take(key_lists::entries(self.problem).unwrap_or(0))
    }

    /// Finds what prefill needs to know of a whole head: K's smoothing, and the order of top-k.
    fn pre_pass(
        &self,
        sequence: &Sequence,
        head: usize,
        directions: &mut [V],
        top_k_words: &mut [u32],
        mut arena: Arena,
    ) {
        if let Some(mut selector) = self.selector(&mut arena).filter(|_| !top_k_words.is_empty()) {
            selector.summarize(sequence, head, top_k_words);
        }
        if !directions.is_empty()
            && self.planner.method(sequence.rows(), sequence.keys().len()).prefill
        {
            smoothing::find_directions(sequence, head, self.samples(&mut arena), directions);
        }
    }

    /// # Safety
    /// As for [`Epilogue::output_of`].
    unsafe fn run_task(
        &self,
        task: &Task,
        resumes: bool,
        next: impl FnOnce() -> Option<Task<'a>>,
        (directions, top_k_words): (&[V], &[u32]),
        epilogue: &Epilogue<V>,
        memory: &mut [u8],
    ) {
        let mut arena = Arena::new(memory);
        if let Some(lists) = &self.problem.key_lists {
            let (room, part_rows) = (self.entries(&mut arena), self.planner.limits.prefill_rows);
            let summary = HeadSummary { directions, selection: Selection::All };
            return key_lists::for_each_part(task, lists, part_rows, room, &mut |part, keys| {
                // SAFETY: a part starts in the rows of one task alone, for each split.
                let output = &mut unsafe { epilogue.output_of(part) };
                match part.method.prefill {
                    true => self.prefill.run(part, None, keys, summary, output, &mut arena.rest()),
                    false => self.decode.run(part, keys, false, output, &mut arena.rest()),
                }
            });
        }
        let selector = self.selector(&mut arena).filter(|_| task.method.top_k);
        // SAFETY: the caller's promise.
        let (sequence, output) = (&task.sequence, &mut unsafe { epilogue.output_of(task) });
        if task.method.prefill {
            let (keys, selection) =
                match selector.map(|selector| selector.for_prefill::<V>(task, top_k_words)) {
                    Some((kept, selection)) => (Keys::List(kept), selection),
                    None => (Keys::Span(task.keys.clone()), Selection::All),
                };
            let summary = HeadSummary { directions, selection };
            self.prefill.run(task, next().as_ref(), keys, summary, output, &mut arena);
        } else {
            let span = intersect(
                &task.keys,
                &sequence.visible.seen_by_any(sequence.tokens_of(&task.rows)),
            );
            let keys = match selector {
                Some(selector) => Keys::List(selector.for_decode(task, span)),
                None => Keys::Span(span),
            };
            self.decode.run(task, keys, resumes, output, &mut arena);
        }
        if task.takes_all_splits {
            for q_head in task.heads.start * sequence.group..task.heads.end * sequence.group {
                // SAFETY: this task has all the rows and splits of these heads.
                unsafe { epilogue.merge_head(sequence, q_head, task.first_partial, task.splits) };
            }
        }
    }

    /// Merges the splits of some query heads, which are counted over all the sequences.
    ///
    /// # Safety
    /// As for [`Epilogue::merge_head`].
    unsafe fn merge_splits(
        &self,
        schedule: &Schedule,
        epilogue: &Epilogue<V>,
        heads: Range<usize>,
    ) {
        let q_heads = self.problem.q_heads;
        for index in heads.start / q_heads..heads.end.div_ceil(q_heads) {
            let plan @ SequencePlan { splits, first_partial, .. } = schedule.sequences[index];
            if plan.needs_merge() {
                let (sequence, first) = (&Sequence::new(self.problem, index), index * q_heads);
                let own = heads.start.saturating_sub(first)..q_heads.min(heads.end - first);
                // The first split takes in the others.
                for split in 0..splits.min(PREFETCHED_SPLITS) {
                    epilogue.prefetch(
                        first_partial,
                        sequence.tokens,
                        own.clone(),
                        split,
                        split == 0,
                    );
                }
                for q_head in own {
                    // SAFETY: the caller's promise.
                    unsafe { epilogue.merge_head(sequence, q_head, first_partial, splits) };
                }
            }
        }
    }
}
