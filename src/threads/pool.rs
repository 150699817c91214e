//! Our own fork-join pool, for hosts that lend none.

use std::ffi::c_void;
use std::time::{Duration, Instant};
use std::{mem, ptr};

use super::mailbox::Mailbox;
use crate::error::Result;
use crate::memory::{try_box, try_vec};
use crate::os::{self, Thread};
use crate::panics;
use crate::simd::prefetch;

/// A borrowed body, and the worker's index.
type Job = (*const (dyn Fn(usize) + Sync), usize);

/// A failed start costs more than a small call, so the next attempt waits this long.
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// About the bytes of stack from here up to a call's entry.
const CALLERS_FRAMES: usize = 8 << 10;

struct Worker {
    /// A leaked box, which the thread borrows until it is joined.
    mailbox: *mut Mailbox<Job>,
    thread: Thread,
}

pub struct Pool {
    workers: Vec<Worker>,
    /// The most threads that a call can ask for, the caller among them.
    threads: usize,
    last_failure: Option<Instant>,
    /// The [`os::thread_generation`] that the workers belong to.
    generation: u32,
}

// SAFETY: the mailboxes are on the heap, and hold a job only during `run`.
unsafe impl Send for Pool {}

impl Pool {
    /// Room for `threads`, the caller among them. None is started yet.
    pub fn new(threads: usize) -> Result<Self> {
        Ok(Self {
            workers: try_vec(threads - 1)?,
            threads,
            last_failure: None,
            generation: os::thread_generation(),
        })
    }

    /// Runs `body(0)` here, and `body(i)` for `i` below `threads` on those of the other threads
    /// that can be started and that wake in time. `body` does not unwind.
    pub fn run(&mut self, threads: usize, body: &(dyn Fn(usize) + Sync)) {
        self.forget_vanished_workers();
        if self.workers.len() + 1 < threads
            && self.last_failure.is_none_or(|failure| failure.elapsed() > RETRY_AFTER)
        {
            let started = os::unpinned(self.threads, || self.start(threads));
            self.last_failure = started.is_none().then(Instant::now);
        }
        let workers = &self.workers[..self.workers.len().min(threads - 1)];
        // SAFETY: the lifetime is erased, and every offer is retracted before it ends.
        unsafe {
            let erased: *const (dyn Fn(usize) + Sync + 'static) = mem::transmute(body);
            // Each offer would else wait for its cache line in turn.
            workers.iter().for_each(|worker| prefetch::for_writing(worker.mailbox.cast(), 1));
            for (i, worker) in workers.iter().enumerate() {
                (*worker.mailbox).offer((erased, i + 1));
            }
            body(0);
            workers.iter().for_each(|worker| (*worker.mailbox).retract());
        }
        // The workers have read the callers' frames, and their hardware has prefetched more. Left
        // shared, each line would hold up the next code that uses this stack.
        prefetch::for_writing(ptr::from_ref(&body).cast(), CALLERS_FRAMES);
    }

    /// Starts workers until there are `threads` threads, the caller among them. `None` if one fails.
    fn start(&mut self, threads: usize) -> Option<()> {
        extern "C" fn main(mailbox: *mut c_void) -> *mut c_void {
            // In a library loaded by `dlopen`, a thread's first use of its locals allocates them.
            let _warm = panics::catch(|| Ok(()));
            // SAFETY: the mailbox outlives the thread, and `run` keeps a body alive while a
            // worker is in it.
            unsafe { (*mailbox.cast::<Mailbox<Job>>()).serve(|(body, index)| (*body)(index)) };
            ptr::null_mut()
        }
        while self.workers.len() + 1 < threads {
            let mailbox = Box::into_raw(try_box(Mailbox::new()).ok()?);
            // SAFETY: the mailbox is freed only after a join, or if no thread took it.
            unsafe {
                let Some(thread) = Thread::start(main, mailbox.cast()) else {
                    drop(Box::from_raw(mailbox));
                    return None;
                };
                self.workers.push(Worker { mailbox, thread });
            }
        }
        Some(())
    }

    fn forget_vanished_workers(&mut self) {
        let generation = os::thread_generation();
        if mem::replace(&mut self.generation, generation) != generation {
            self.workers.clear();
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.forget_vanished_workers();
        for Worker { mailbox, thread } in self.workers.drain(..) {
            // SAFETY: the box is ours again once its thread has ended.
            unsafe {
                (*mailbox).close();
                thread.join();
                drop(Box::from_raw(mailbox));
            }
        }
    }
}
