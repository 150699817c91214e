//! The handshake between a caller and one worker. tests/mailbox_model.rs explores its every
//! interleaving, which is why the primitives come from the parent module.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::sync::{AtomicU32, Condvar, Mutex, UnsafeCell, spin_wait};

const IDLE: u32 = 0;
const ASLEEP: u32 = 1;
const OFFERED: u32 = 2;
const RUNNING: u32 = 3;
const CLOSED: u32 = 4;

/// A job is offered, not assigned: one that the worker has not begun is taken back, so a call
/// never waits for a thread to wake.
#[repr(align(128))]
pub struct Mailbox<Job> {
    state: AtomicU32,
    /// The caller's while idle or asleep, the worker's while running.
    job: UnsafeCell<Option<Job>>,
    lock: Mutex<()>,
    wake_up: Condvar,
}

impl<Job: Copy> Mailbox<Job> {
    pub fn new() -> Self {
        Self {
            state: AtomicU32::new(IDLE),
            job: UnsafeCell::new(None),
            lock: Mutex::new(()),
            wake_up: Condvar::new(),
        }
    }

    /// # Safety
    /// Only one thread offers, and it calls [`Self::retract`] before it offers again.
    pub unsafe fn offer(&self, job: Job) {
        // SAFETY: the worker is not running, so the cell is ours.
        self.job.with_mut(|slot| unsafe { slot.write(Some(job)) });
        self.signal(OFFERED);
    }

    /// Returns once the worker has finished the job, or is sure never to begin it.
    pub fn retract(&self) {
        // A look first: unlike exchanges, the looks at several mailboxes overlap.
        if self.state.load(Acquire) != OFFERED
            || self.state.compare_exchange(OFFERED, IDLE, Relaxed, Acquire).is_err()
        {
            let mut keep_spinning = spin_wait();
            while self.state.load(Acquire) == RUNNING {
                if !keep_spinning() {
                    super::sync::yield_now();
                }
            }
        }
    }

    /// Ends [`Self::serve`]. No job may be on offer.
    pub fn close(&self) {
        self.signal(CLOSED);
    }

    /// The worker's whole life.
    pub fn serve(&self, mut run: impl FnMut(Job)) {
        loop {
            let mut keep_spinning = spin_wait();
            while self.state.load(Relaxed) == IDLE {
                if !keep_spinning() {
                    self.sleep();
                    break;
                }
            }
            match self.state.compare_exchange(OFFERED, RUNNING, Acquire, Relaxed) {
                Ok(_) => {
                    // SAFETY: the cell is ours while the state is RUNNING.
                    self.job.with_mut(|slot| unsafe { slot.read() }).map(&mut run);
                    self.state.store(IDLE, Release);
                }
                Err(CLOSED) => return,
                Err(_) => {}
            }
        }
    }

    fn sleep(&self) {
        let mut guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        if self.state.compare_exchange(IDLE, ASLEEP, Relaxed, Relaxed).is_ok() {
            while self.state.load(Relaxed) == ASLEEP {
                guard = self.wake_up.wait(guard).unwrap_or_else(PoisonError::into_inner);
            }
        }
    }

    fn signal(&self, state: u32) {
        if self.state.swap(state, AcqRel) == ASLEEP {
            // With the lock in hand, the worker is either waiting or has seen the new state.
            drop(self.lock.lock());
            self.wake_up.notify_one();
        }
    }
}
