//! Shares a list of tasks among threads: ours, or the host's.

mod mailbox;
mod pool;
mod sync;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::error::{Result, error, require};
use crate::float_mode::FloatMode;
use crate::memory::try_vec;
use crate::{os, panics};
use pool::Pool;

/// A host's thread pool: calls `task(i)` for each `i` below `count`, on any threads and in any
/// order, and returns when all those calls have. No task needs another to run, though one may
/// spin for up to 0.1 ms for a share of what follows the others.
pub type ParallelFor = Box<dyn Fn(usize, &(dyn Fn(usize) + Sync)) + Send>;

const MAX_THREADS: usize = 1024;

/// `CUSTOM_SDPA_THREADS`, or the cores that the process may use.
pub fn default_count() -> Result<usize> {
    static COUNT: OnceLock<Result<usize>> = OnceLock::new();
    let parse = |text: &str| {
        text.parse().ok().filter(|count| (1..=MAX_THREADS).contains(count)).ok_or_else(|| {
            error!(
                InvalidArgument,
                "CUSTOM_SDPA_THREADS is {text:?}; expected a whole number from 1 to {MAX_THREADS}"
            )
        })
    };
    let available = || os::available_cores().min(MAX_THREADS);
    COUNT
        .get_or_init(|| {
            Ok(os::environment(c"CUSTOM_SDPA_THREADS", parse)?.unwrap_or_else(available))
        })
        .clone()
}

enum Source {
    Own(Pool),
    Lent(ParallelFor),
}

/// A worker starts with tasks of its own and then steals from the others. So equal calls put the
/// same keys in the same core's cache, and a slow core holds nobody up.
#[derive(Default)]
#[repr(align(128))]
struct Queue {
    /// For each stage.
    next: [AtomicUsize; 2],
    /// A thread has taken this worker's identity, and with it its scratch.
    claimed: AtomicBool,
}

/// Which tasks are a worker's own, and when it takes another's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    /// Worker `w` of `n` has tasks `w`, `w + n`, …, and steals once those are done.
    Dealt,
    /// It also steals when the other is a whole task behind. For tasks that get shorter: a slow
    /// core's long ones would else be the last to start.
    InOrder,
    /// Each has a run of neighbouring tasks, and steals once those are done. For equal tasks that
    /// each read on from where the one before stopped.
    Runs,
}

/// Calls of `body(worker, task, follows)`, one for each of `tasks`. `follows` says that the worker
/// has just run the task before this one.
#[derive(Clone, Copy)]
pub struct Stage<'a> {
    pub tasks: usize,
    pub sharing: Sharing,
    pub body: &'a (dyn Fn(usize, usize, bool) + Sync),
}

impl Stage<'_> {
    /// The first of a worker's own tasks, the distance between them, and their end.
    fn share_of(&self, worker: usize, workers: usize) -> (usize, usize, usize) {
        let start = |worker: usize| (worker * self.tasks).div_ceil(workers);
        match self.sharing {
            Sharing::Runs => (start(worker), 1, start(worker + 1)),
            _ => (worker, workers, self.tasks),
        }
    }

    /// Runs the tasks of the `nth` stage until none is left to start, and returns their count.
    fn drain(&self, nth: usize, worker: usize, queues: &[Queue]) -> usize {
        let (workers, mut count, mut following) = (queues.len(), 0, None);
        let own_first = || (worker..workers).chain(0..worker);
        let peek = |owner: usize| queues[owner].next[nth].load(Relaxed);
        for owner in own_first() {
            let (_, step, end) = self.share_of(owner, workers);
            while peek(owner) < end {
                let owner = match self.sharing {
                    Sharing::InOrder => own_first()
                        .min_by_key(|&owner| peek(owner) / workers)
                        .filter(|&behind| peek(behind) < end)
                        .unwrap_or(owner),
                    _ => owner,
                };
                let task = queues[owner].next[nth].fetch_add(step, Relaxed);
                if task < end {
                    (self.body)(worker, task, following == Some(task));
                    (count, following) = (count + 1, Some(task + 1));
                }
            }
        }
        count
    }
}

/// The finished tasks of a first stage, in a cache line of their own.
#[derive(Default)]
#[repr(align(128))]
struct Finished(AtomicUsize);

pub struct Threads {
    source: Source,
    queues: Vec<Queue>,
}

impl Threads {
    /// `count` 0 is the default.
    pub fn new(count: usize, parallel_for: Option<ParallelFor>) -> Result<Self> {
        require!(count <= MAX_THREADS, "threads is {count}; expected 0 to {MAX_THREADS}");
        let count = if count == 0 { default_count()? } else { count };
        let mut queues = try_vec(count)?;
        queues.resize_with(count, Queue::default);
        let source = parallel_for
            .map_or_else(|| Pool::new(count).map(Source::Own), |lent| Ok(Source::Lent(lent)))?;
        Ok(Self { source, queues })
    }

    pub fn count(&self) -> usize {
        self.queues.len()
    }

    /// Calls `body(worker, task)` once for each task, roughly in order. No two calls that run at
    /// once have the same `worker`, which is below `workers`. It fails only by a panic.
    pub fn for_each(
        &mut self,
        workers: usize,
        tasks: usize,
        body: &(dyn Fn(usize, usize) + Sync),
    ) -> Result<()> {
        let body = &|worker, task, _| body(worker, task);
        self.share(workers, Stage { tasks, sharing: Sharing::Dealt, body }, None)
    }

    /// [`Self::for_each`], with a choice of how to share. A `second` stage starts when the first has
    /// ended, without a join and a fork between them. It is left to the workers that end the first
    /// within a brief spin of the last one, so it is for short tasks.
    pub fn share(&mut self, workers: usize, first: Stage, second: Option<Stage>) -> Result<()> {
        let workers = workers.min(first.tasks).min(self.count());
        let queues = &mut self.queues[..workers];
        for (worker, queue) in queues.iter_mut().enumerate() {
            let next = [first, second.unwrap_or(first)]
                .map(|stage| stage.share_of(worker, workers).0.into());
            *queue = Queue { next, claimed: false.into() };
        }
        let (queues, failure, finished) = (&*queues, &OnceLock::new(), &Finished::default());
        let work = move |worker: usize| {
            if queues.get(worker).is_none_or(|queue| queue.claimed.swap(true, Relaxed)) {
                return;
            }
            let _mode = FloatMode::enter();
            let outcome = panics::catch(|| {
                let count = first.drain(0, worker, queues);
                if let Some(second) = second {
                    // A host's pool is promised that no task depends on another's progress.
                    finished.0.fetch_add(count, Release);
                    if sync::spin_briefly(|| finished.0.load(Acquire) == first.tasks) {
                        second.drain(1, worker, queues);
                    }
                }
                Ok(())
            });
            if let Err(error) = outcome {
                failure.get_or_init(|| error);
            }
        };
        match &mut self.source {
            Source::Own(pool) if workers > 1 => pool.run(workers, &work),
            Source::Lent(parallel_for) if workers > 1 => {
                FloatMode::suspended(|| parallel_for(workers, &work))
            }
            _ => {}
        }
        // Does it all if there is one worker, or if the host's pool ran nothing.
        work(0);
        failure.get().cloned().map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Status;

    fn each_task_runs_once(threads: &mut Threads) {
        for sharing in [Sharing::Dealt, Sharing::InOrder, Sharing::Runs] {
            for tasks in [0, 1, 3, 6, 101] {
                let runs: Vec<AtomicUsize> = (0..tasks).map(|_| 0.into()).collect();
                let count = |_, task: usize, _| _ = runs[task].fetch_add(1, Relaxed);
                threads.share(4, Stage { tasks, sharing, body: &count }, None).unwrap();
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn tasks_in_order_do_not_wait_for_a_worker_that_is_behind() {
        let mut threads = Threads::new(3, Some(Box::new(|_, _| {}))).unwrap();
        let order = std::sync::Mutex::new(Vec::new());
        let body = &|_, task, _| order.lock().unwrap().push(task);
        threads.share(3, Stage { tasks: 8, sharing: Sharing::InOrder, body }, None).unwrap();
        assert_eq!(order.into_inner().unwrap(), [0, 1, 2, 3, 4, 5, 6, 7]);
    }

    #[test]
    fn a_task_follows_only_the_one_before_it_on_the_same_worker() {
        let mut threads = Threads::new(4, None).unwrap();
        let (last, followers) = (&[const { AtomicUsize::new(999) }; 4], &AtomicUsize::new(0));
        let body = &|worker: usize, task, follows| {
            assert_eq!(follows, last[worker].swap(task, Relaxed) + 1 == task);
            followers.fetch_add(usize::from(follows), Relaxed);
        };
        threads.share(4, Stage { tasks: 400, sharing: Sharing::Runs, body }, None).unwrap();
        assert!(followers.load(Relaxed) > 0);
    }

    #[test]
    fn a_panic_in_a_worker_is_a_status_and_the_pool_survives() {
        let mut threads = Threads::new(4, None).unwrap();
        let in_worker = AtomicBool::new(false);
        let outcome = threads.for_each(4, 8, &|worker, _| {
            in_worker.fetch_or(worker > 0, Relaxed);
            assert!(worker == 0, "planted fault");
            while !in_worker.load(Relaxed) {
                std::thread::yield_now();
            }
        });
        let error = outcome.unwrap_err();
        assert_eq!(
            (error.status(), error.message()),
            (Status::Internal, "internal error: planted fault")
        );
        each_task_runs_once(&mut threads);
    }

    #[test]
    fn a_second_stage_follows_all_of_the_first_and_never_a_panic() {
        let in_turn: ParallelFor = Box::new(|count, task| (0..count).rev().for_each(task));
        let at_once: ParallelFor = Box::new(|count, task| {
            std::thread::scope(|scope| (0..count).for_each(|i| _ = scope.spawn(move || task(i))))
        });
        for pool in [None, Some(in_turn), Some(at_once)] {
            second_stage_follows(&mut Threads::new(4, pool).unwrap());
        }
    }

    #[test]
    fn a_host_pool_may_hold_one_task_back_until_the_others_have_returned() {
        use std::sync::Arc;
        let returned = Arc::new(AtomicUsize::new(0));
        let seen_by_pool = returned.clone();
        let pool: ParallelFor = Box::new(move |count, task| {
            let run = |i| (task(i), seen_by_pool.fetch_add(1, Relaxed));
            std::thread::scope(|scope| (0..count).for_each(|i| _ = scope.spawn(move || run(i))))
        });
        let first = &|_, task, _| {
            while task == 0 && returned.load(Relaxed) < 3 {
                std::thread::yield_now();
            }
        };
        let merged = AtomicUsize::new(0);
        let second = &|_, _, _| _ = merged.fetch_add(1, Relaxed);
        let first = Stage { tasks: 8, sharing: Sharing::Runs, body: first };
        let second = Stage { tasks: 7, body: second, ..first };
        Threads::new(4, Some(pool)).unwrap().share(4, first, Some(second)).unwrap();
        assert_eq!(merged.load(Relaxed), 7);
    }

    fn second_stage_follows(threads: &mut Threads) {
        for (tasks, faulty) in [(1, None), (9, None), (9, Some(5)), (64, None)] {
            let counts = [AtomicUsize::new(0), AtomicUsize::new(0)];
            let first = &|_, task, _| {
                std::thread::yield_now();
                assert!(Some(task) != faulty, "planted fault");
                counts[0].fetch_add(1, Relaxed);
            };
            let second = &|_, _, _| {
                assert_eq!(counts[0].load(Relaxed), tasks);
                counts[1].fetch_add(1, Relaxed);
            };
            let first = Stage { tasks, sharing: Sharing::Runs, body: first };
            let outcome = threads.share(4, first, Some(Stage { tasks: 7, body: second, ..first }));
            assert_eq!(outcome.is_ok(), faulty.is_none());
            assert_eq!(counts[1].load(Relaxed), if faulty.is_none() { 7 } else { 0 });
        }
    }

    #[test]
    fn a_host_pool_may_skip_or_repeat_tasks() {
        each_task_runs_once(&mut Threads::new(4, Some(Box::new(|_, _| {}))).unwrap());
        let repeats: ParallelFor = Box::new(|count, task| (0..3 * count).for_each(|i| task(i / 2)));
        each_task_runs_once(&mut Threads::new(4, Some(repeats)).unwrap());
    }
}
