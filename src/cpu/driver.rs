//! Runs an attention problem: scratch, the pre-pass over each head, the tasks, and their merge.

use std::ffi::CStr;

use super::decode::Decode;
use super::epilogue::Epilogue;
use super::keys::Keys;
use super::prefill::{HeadSummary, Prefill};
use super::schedule::{Capacity, Planner, Schedule, SequencePlan};
use super::sequence::{Sequence, Task};
use super::{Cpu, catalogue, encode, mask, topk, workers_for};
use crate::arena::{Arena, Shared};
use crate::error::Result;
use crate::host::{Host, Scratch};
use crate::problem::AttentionProblem;
use crate::simd::Vector;
use crate::threads::{Stealing, Threads};
use crate::visibility::intersect;

pub struct Driver<'a, V: Vector> {
    problem: &'a AttentionProblem,
    planner: Planner<'a>,
    capacity: Capacity,
    prefill: Prefill<'a, V>,
    decode: Decode<'a, V>,
    worker_bytes: usize,
}

/// The scratch of a call.
struct Buffers<'a, V> {
    plans: &'a mut [SequencePlan],
    /// For each KV head of each sequence: see [`HeadSummary`].
    key_means: Shared<'a, V>,
    evictions: Shared<'a, u32>,
    epilogue: Epilogue<'a, V>,
    workers: Shared<'a, u8>,
}

impl<'a, V: Vector> Driver<'a, V> {
    pub fn new(Cpu { host, target, .. }: &Cpu, problem: &'a AttentionProblem) -> Result<Self> {
        catalogue::check_precision(problem)?;
        let features = problem.features();
        let prefill = Prefill::new(problem, features, target)?;
        let decode = Decode::new(problem, features, target)?;
        let planner = Planner { problem, limits: prefill.limits() };
        let capacity = planner.capacity(host.threads.count());
        let mut driver = Self { problem, planner, capacity, prefill, decode, worker_bytes: 0 };
        driver.worker_bytes = Arena::measure(|arena| driver.top_k_buffers(arena))
            + prefill
                .scratch_bytes(capacity.prefill_rows)
                .max(decode.scratch_bytes(capacity.decode_rows));
        Ok(driver)
    }

    /// A batch that uses both kernels is named for the prefill one.
    pub fn kernel_name(&self) -> &'static CStr {
        let mut sequences =
            (0..self.problem.batch.size).map(|index| Sequence::new(self.problem, index));
        let prefill = sequences
            .any(|sequence| self.planner.method(sequence.rows(), sequence.keys().len()).prefill);
        if prefill { self.prefill.name() } else { self.decode.name(self.capacity.decode_rows) }
    }

    pub fn scratch_bytes(&self) -> usize {
        Arena::measure(|arena| self.buffers(arena))
    }

    pub fn prepare<'s>(&self, scratch: &'s mut Scratch) -> Result<&'s mut [u8]> {
        scratch.get(self.scratch_bytes(), self.problem.workspace.as_ref())
    }

    pub fn run(&self, Host { scratch, threads, .. }: &mut Host) -> Result<()> {
        let problem = self.problem;
        let Buffers { plans, key_means, evictions, epilogue, workers } =
            self.buffers(&mut Arena::new(self.prepare(scratch)?));
        let schedule = self.planner.schedule(plans, self.capacity.workers, mask::visible_keys::<V>);
        // SAFETY: no two tasks that run at once have the same worker.
        let memory_of = |worker: usize| unsafe { workers.chunk(worker, self.worker_bytes) };

        let (mean_len, evictions_len) = self.summary_lens();
        if mean_len + evictions_len > 0 {
            threads.for_each(
                schedule.workers,
                problem.batch.size * problem.kv_heads,
                &|worker, index| {
                    // SAFETY: each head has one task.
                    let (mean, evictions) = unsafe {
                        (key_means.chunk(index, mean_len), evictions.chunk(index, evictions_len))
                    };
                    self.summarize_head(index, mean, evictions, Arena::new(memory_of(worker)));
                },
            )?;
        }
        let (key_means, evictions) = (key_means.finish(), evictions.finish());

        // Prefill tasks come longest first, and are long beside a look at every worker's queue.
        let stealing =
            if self.capacity.prefill_rows > 0 { Stealing::InOrder } else { Stealing::WhenIdle };
        threads.share(schedule.workers, schedule.tasks, stealing, &|worker, index| {
            let task = schedule.task(index);
            let head = task.sequence.index * problem.kv_heads + task.heads.start;
            let summary = HeadSummary {
                key_mean: (mean_len > 0).then(|| &key_means[head * mean_len..][..mean_len]),
                evictions: (evictions_len > 0 && task.method.top_k)
                    .then(|| &evictions[head * evictions_len..][..evictions_len]),
            };
            // The worker's next task, unless this one or that is stolen.
            let next = || {
                (index + schedule.workers < schedule.tasks)
                    .then(|| schedule.task(index + schedule.workers))
            };
            // SAFETY: the schedule's tasks share no row and split, and each is run once.
            unsafe { self.run_task(&task, next, summary, &epilogue, memory_of(worker)) };
        })?;
        self.merge_splits(&schedule, &epilogue, threads)
    }

    fn buffers<'s>(&self, arena: &mut Arena<'s>) -> Buffers<'s, V>
    where
        'a: 's,
    {
        let heads = self.problem.batch.size * self.problem.kv_heads;
        let (mean_len, evictions_len) = self.summary_lens();
        Buffers {
            plans: arena.take(self.problem.batch.size),
            key_means: arena.share(heads.saturating_mul(mean_len)),
            evictions: arena.share(heads.saturating_mul(evictions_len)),
            epilogue: Epilogue::new(self.problem, self.capacity.partial_rows, arena),
            workers: arena.share(self.capacity.workers.saturating_mul(self.worker_bytes)),
        }
    }

    fn may_select(&self) -> bool {
        self.planner.method(0, self.problem.batch.slots).top_k
    }

    fn summary_lens(&self) -> (usize, usize) {
        let len = |needed: bool, len: usize| {
            if needed && self.capacity.prefill_rows > 0 { len } else { 0 }
        };
        (
            len(self.prefill.quantizes_keys(), self.problem.head_size.div_ceil(V::LANES)),
            len(self.may_select(), self.problem.batch.slots),
        )
    }

    /// Room to rank a dynamic mask's keys in, and for those that a task keeps.
    fn top_k_buffers<'s>(&self, arena: &mut Arena<'s>) -> (&'s mut [u64], &'s mut [u32]) {
        match self.problem.dynamic_mask.filter(|_| self.may_select()) {
            Some(mask) => (
                arena.take(topk::ranks_len(mask.keep)),
                arena.take(mask.keep + self.planner.limits.prefill_rows),
            ),
            None => (&mut [], &mut []),
        }
    }

    /// The pre-pass, which makes a [`HeadSummary`].
    fn summarize_head(
        &self,
        index: usize,
        mean: &mut [V],
        evictions: &mut [u32],
        mut arena: Arena,
    ) {
        let (sequence, head) = (
            Sequence::new(self.problem, index / self.problem.kv_heads),
            index % self.problem.kv_heads,
        );
        let method = self.planner.method(sequence.rows(), sequence.keys().len());
        if method.prefill && method.top_k {
            topk::evictions(&sequence, head, self.top_k_buffers(&mut arena).0, evictions);
        }
        if method.prefill && !mean.is_empty() {
            encode::key_mean(&sequence, head, arena.take(mean.len()), mean);
        }
    }

    /// # Safety
    /// As for [`Epilogue::output_of`].
    unsafe fn run_task(
        &self,
        task: &Task,
        next: impl FnOnce() -> Option<Task<'a>>,
        summary: HeadSummary<V>,
        epilogue: &Epilogue<V>,
        memory: &mut [u8],
    ) {
        let mut arena = Arena::new(memory);
        let (ranks, kept) = self.top_k_buffers(&mut arena);
        // SAFETY: the caller's promise.
        let (sequence, output) = (&task.sequence, &mut unsafe { epilogue.output_of(task) });
        if task.method.prefill {
            let keys = match summary.evictions {
                Some(evictions) => Keys::List(topk::kept_by_any(task, evictions, kept)),
                None => Keys::Span(task.keys.clone()),
            };
            self.prefill.run(task, next().as_ref(), keys, summary, output, &mut arena);
        } else {
            let span = intersect(
                &task.keys,
                &sequence.visible.seen_by_any(sequence.tokens_of(&task.rows)),
            );
            let keys = match task.method.top_k {
                true => Keys::List(topk::kept_by_row(task, span, ranks, kept)),
                false => Keys::Span(span),
            };
            self.decode.run(task, keys, output, &mut arena);
        }
        if task.takes_all_splits {
            for q_head in task.heads.start * sequence.group..task.heads.end * sequence.group {
                // SAFETY: this task has all the rows and splits of these heads.
                unsafe { epilogue.merge_head(sequence, q_head, task.first_partial, task.splits) };
            }
        }
    }

    fn merge_splits(
        &self,
        schedule: &Schedule,
        epilogue: &Epilogue<V>,
        threads: &mut Threads,
    ) -> Result<()> {
        if schedule.unmerged_rows == 0 {
            return Ok(());
        }
        let problem = self.problem;
        // The parts are in other cores' caches, so a float here costs many multiply-adds.
        let workers =
            workers_for(48 * schedule.unmerged_rows * problem.value_size, schedule.workers);
        threads.for_each(workers, problem.batch.size * problem.q_heads, &|_, index| {
            let (sequence, q_head) = (index / problem.q_heads, index % problem.q_heads);
            let plan @ SequencePlan { splits, first_partial, .. } = schedule.sequences[sequence];
            if plan.needs_merge() {
                // SAFETY: the kernels are done, and each head has one task.
                unsafe {
                    epilogue.merge_head(
                        &Sequence::new(problem, sequence),
                        q_head,
                        first_partial,
                        splits,
                    )
                };
            }
        })
    }
}
