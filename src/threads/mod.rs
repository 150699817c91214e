//! Shares a list of tasks among threads: ours, or the host's.

mod mailbox;
mod pool;
mod sync;

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::error::{Result, error, require};
use crate::float_mode::FloatMode;
use crate::memory::try_vec;
use crate::{os, panics};
use pool::Pool;

/// A host's thread pool: calls `task(i)` for each `i` below `count`, on any threads and in any
/// order, and returns when all those calls have. Tasks never wait for one another.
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

/// Worker `w` of `n` starts with tasks `w`, `w + n`, … and steals from the others too. So equal
/// calls put the same keys in the same core's cache, and a slow core holds nobody up.
#[derive(Default)]
#[repr(align(128))]
struct Queue {
    next: AtomicUsize,
    /// A thread has taken this worker's identity, and with it its scratch.
    claimed: AtomicBool,
}

impl Queue {
    fn peek(&self) -> usize {
        self.next.load(Relaxed)
    }
}

/// When a worker takes another's task.
#[derive(Clone, Copy)]
pub enum Stealing {
    /// Once it has none of its own, which costs the least.
    WhenIdle,
    /// Also when the other is a whole task behind. For tasks that get shorter: a slow core's long
    /// ones would else be the last to start.
    InOrder,
}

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
        self.share(workers, tasks, Stealing::WhenIdle, body)
    }

    /// [`Self::for_each`], with a choice of when to steal.
    pub fn share(
        &mut self,
        workers: usize,
        tasks: usize,
        stealing: Stealing,
        body: &(dyn Fn(usize, usize) + Sync),
    ) -> Result<()> {
        let workers = workers.min(tasks).min(self.count());
        let queues = &mut self.queues[..workers];
        for (worker, queue) in queues.iter_mut().enumerate() {
            *queue = Queue { next: worker.into(), claimed: false.into() };
        }
        let (queues, failure) = (&*queues, OnceLock::new());
        let work = |worker: usize| {
            if queues.get(worker).is_none_or(|queue| queue.claimed.swap(true, Relaxed)) {
                return;
            }
            let _mode = FloatMode::enter();
            let outcome = panics::catch(|| {
                let own_first = || queues[worker..].iter().chain(&queues[..worker]);
                for queue in own_first() {
                    while queue.peek() < tasks {
                        let queue = match stealing {
                            Stealing::WhenIdle => queue,
                            Stealing::InOrder => own_first()
                                .min_by_key(|queue| queue.peek() / workers)
                                .filter(|behind| behind.peek() < tasks)
                                .unwrap_or(queue),
                        };
                        let task = queue.next.fetch_add(workers, Relaxed);
                        if task < tasks {
                            body(worker, task);
                        }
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
        failure.into_inner().map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Status;

    fn each_task_runs_once(threads: &mut Threads) {
        for stealing in [Stealing::WhenIdle, Stealing::InOrder] {
            for tasks in [0, 1, 3, 6, 101] {
                let runs: Vec<AtomicUsize> = (0..tasks).map(|_| 0.into()).collect();
                let count = |_, task: usize| _ = runs[task].fetch_add(1, Relaxed);
                threads.share(4, tasks, stealing, &count).unwrap();
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn tasks_in_order_do_not_wait_for_a_worker_that_is_behind() {
        let mut threads = Threads::new(3, Some(Box::new(|_, _| {}))).unwrap();
        let order = std::sync::Mutex::new(Vec::new());
        threads
            .share(3, 8, Stealing::InOrder, &|_, task| order.lock().unwrap().push(task))
            .unwrap();
        assert_eq!(order.into_inner().unwrap(), [0, 1, 2, 3, 4, 5, 6, 7]);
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
    fn a_host_pool_may_skip_or_repeat_tasks() {
        each_task_runs_once(&mut Threads::new(4, Some(Box::new(|_, _| {}))).unwrap());
        let repeats: ParallelFor = Box::new(|count, task| (0..3 * count).for_each(|i| task(i / 2)));
        each_task_runs_once(&mut Threads::new(4, Some(repeats)).unwrap());
    }
}
