//! Runs an attention problem: scratch, the passes over each head, the tasks, and their merge.

use std::ffi::CStr;

use super::entry::{Entry, Task};
use super::keys::Keys;
use super::narrow::Narrow;
use super::plan::{Capacity, EntryPlan, Planner, Schedule};
use super::results::Results;
use super::wide::{HeadFacts, Wide};
use super::{encode, mask, select, workers_for};
use crate::arena::{Arena, Shared};
use crate::error::{Result, error};
use crate::host::{Host, Scratch};
use crate::problem::AttentionProblem;
use crate::request::Precision;
use crate::simd::Vector;
use crate::simd::engine::Engines;
use crate::threads::{Stealing, Threads};
use crate::visibility::intersect;

pub struct Driver<'a, V: Vector> {
    problem: &'a AttentionProblem,
    planner: Planner<'a>,
    capacity: Capacity,
    wide: Wide<'a, V>,
    narrow: Narrow<'a, V>,
    worker_bytes: usize,
}

/// The scratch of a call.
struct Buffers<'a, V> {
    plans: &'a mut [EntryPlan],
    /// For each KV head of each entry: see [`HeadFacts`].
    key_means: Shared<'a, V>,
    evictions: Shared<'a, u32>,
    results: Results<'a, V>,
    workers: Shared<'a, u8>,
}

impl<'a, V: Vector> Driver<'a, V> {
    pub fn new(host: &Host, problem: &'a AttentionProblem) -> Result<Self> {
        if let precision @ (Precision::Int8Fp8 | Precision::Fp8) = problem.precision {
            let name = if precision == Precision::Fp8 { "fp8" } else { "int8+fp8" };
            return Err(error!(
                Unsupported,
                "precision {name} needs a Hopper GPU; the CPU has exact and int8"
            ));
        }
        let engines = Engines::new(host.isa);
        let (wide, narrow) = (Wide::new(problem, &engines), Narrow::new(problem, &engines));
        let planner = Planner { problem, limits: wide.limits() };
        let capacity = planner.capacity(host.threads.count());
        let mut driver = Self { problem, planner, capacity, wide, narrow, worker_bytes: 0 };
        driver.worker_bytes = Arena::measure(|arena| driver.selection_buffers(arena))
            + wide
                .scratch_bytes(capacity.wide_rows)
                .max(narrow.scratch_bytes(capacity.narrow_rows));
        Ok(driver)
    }

    /// A batch that uses both kernels is named for the wide one.
    pub fn kernel_name(&self) -> &'static CStr {
        let mut entries = (0..self.problem.batch.size).map(|index| Entry::new(self.problem, index));
        let wide = entries.any(|entry| self.planner.method(entry.rows(), entry.keys().len()).wide);
        if wide { self.wide.name() } else { self.narrow.name() }
    }

    pub fn scratch_bytes(&self) -> usize {
        Arena::measure(|arena| self.buffers(arena))
    }

    pub fn prepare<'s>(&self, scratch: &'s mut Scratch) -> Result<&'s mut [u8]> {
        scratch.get(self.scratch_bytes(), self.problem.workspace.as_ref())
    }

    pub fn run(&self, Host { scratch, threads, .. }: &mut Host) -> Result<()> {
        let problem = self.problem;
        let Buffers { plans, key_means, evictions, results, workers } =
            self.buffers(&mut Arena::new(self.prepare(scratch)?));
        let schedule = self.planner.schedule(plans, self.capacity.workers, mask::visible_keys::<V>);
        // SAFETY: no two tasks that run at once have the same worker.
        let memory_of = |worker: usize| unsafe { workers.chunk(worker, self.worker_bytes) };

        let (mean_len, evictions_len) = self.head_fact_lens();
        if mean_len + evictions_len > 0 {
            threads.for_each(
                schedule.workers,
                problem.batch.size * problem.kv_heads,
                &|worker, index| {
                    // SAFETY: each head has one task.
                    let (mean, evictions) = unsafe {
                        (key_means.chunk(index, mean_len), evictions.chunk(index, evictions_len))
                    };
                    self.study_head(index, mean, evictions, Arena::new(memory_of(worker)));
                },
            )?;
        }
        let (key_means, evictions) = (key_means.finish(), evictions.finish());

        // Wide tasks come longest first, and are long beside a look at every worker's queue.
        let stealing =
            if self.capacity.wide_rows > 0 { Stealing::InOrder } else { Stealing::WhenIdle };
        threads.share(schedule.workers, schedule.tasks, stealing, &|worker, index| {
            let task = schedule.task(index);
            let head = task.entry.index * problem.kv_heads + task.heads.start;
            let facts = HeadFacts {
                key_mean: (mean_len > 0).then(|| &key_means[head * mean_len..][..mean_len]),
                evictions: (evictions_len > 0 && task.method.selects)
                    .then(|| &evictions[head * evictions_len..][..evictions_len]),
            };
            // The worker's next task, unless this one or that is stolen.
            let next = || {
                (index + schedule.workers < schedule.tasks)
                    .then(|| schedule.task(index + schedule.workers))
            };
            self.run_task(&task, next, facts, &results, memory_of(worker));
        })?;
        self.merge_splits(&schedule, &results, threads)
    }

    fn buffers<'s>(&self, arena: &mut Arena<'s>) -> Buffers<'s, V>
    where
        'a: 's,
    {
        let heads = self.problem.batch.size * self.problem.kv_heads;
        let (mean_len, evictions_len) = self.head_fact_lens();
        Buffers {
            plans: arena.take(self.problem.batch.size),
            key_means: arena.share(heads.saturating_mul(mean_len)),
            evictions: arena.share(heads.saturating_mul(evictions_len)),
            results: Results::new(self.problem, self.capacity.partial_rows, arena),
            workers: arena.share(self.capacity.workers.saturating_mul(self.worker_bytes)),
        }
    }

    fn may_select(&self) -> bool {
        self.planner.method(0, self.problem.batch.slots).selects
    }

    fn head_fact_lens(&self) -> (usize, usize) {
        let len =
            |needed: bool, len: usize| if needed && self.capacity.wide_rows > 0 { len } else { 0 };
        (
            len(self.wide.quantises_keys(), self.problem.head_size.div_ceil(V::LANES)),
            len(self.may_select(), self.problem.batch.slots),
        )
    }

    /// Room to rank a dynamic mask's keys in, and for those that a task keeps.
    fn selection_buffers<'s>(&self, arena: &mut Arena<'s>) -> (&'s mut [u64], &'s mut [u32]) {
        match self.problem.dynamic_mask.filter(|_| self.may_select()) {
            Some(mask) => (
                arena.take(select::ranks_len(mask.keep)),
                arena.take(mask.keep + self.planner.limits.wide_rows),
            ),
            None => (&mut [], &mut []),
        }
    }

    fn study_head(&self, index: usize, mean: &mut [V], evictions: &mut [u32], mut arena: Arena) {
        let (entry, head) = (
            Entry::new(self.problem, index / self.problem.kv_heads),
            index % self.problem.kv_heads,
        );
        let method = self.planner.method(entry.rows(), entry.keys().len());
        if method.wide && method.selects {
            select::evictions(&entry, head, self.selection_buffers(&mut arena).0, evictions);
        }
        if method.wide && !mean.is_empty() {
            encode::key_mean(&entry, head, arena.take(mean.len()), mean);
        }
    }

    fn run_task(
        &self,
        task: &Task,
        next: impl FnOnce() -> Option<Task<'a>>,
        facts: HeadFacts<V>,
        results: &Results<V>,
        memory: &mut [u8],
    ) {
        let mut arena = Arena::new(memory);
        let (ranks, kept) = self.selection_buffers(&mut arena);
        let entry = &task.entry;
        if task.method.wide {
            let keys = match facts.evictions {
                Some(evictions) => Keys::List(select::kept_by_any(task, evictions, kept)),
                None => Keys::Span(task.keys.clone()),
            };
            self.wide.run(task, next().as_ref(), keys, facts, results, &mut arena);
        } else {
            let span = intersect(&task.keys, &entry.band.seen_by_any(entry.tokens_of(&task.rows)));
            let keys = match task.method.selects {
                true => Keys::List(select::kept_by_row(task, span, ranks, kept)),
                false => Keys::Span(span),
            };
            self.narrow.run(task, keys, results, &mut arena);
        }
        if task.takes_all_splits {
            for q_head in task.heads.start * entry.group..task.heads.end * entry.group {
                // SAFETY: this task has all the rows and splits of these heads.
                unsafe { results.merge_head(entry, q_head, task.first_partial, task.splits) };
            }
        }
    }

    fn merge_splits(
        &self,
        schedule: &Schedule,
        results: &Results<V>,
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
            let (entry, q_head) = (index / problem.q_heads, index % problem.q_heads);
            let plan @ EntryPlan { splits, first_partial, .. } = schedule.entries[entry];
            if plan.needs_merge() {
                // SAFETY: the kernels are done, and each head has one task.
                unsafe {
                    results.merge_head(&Entry::new(problem, entry), q_head, first_partial, splits)
                };
            }
        })
    }
}
