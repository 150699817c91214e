//! Explores every interleaving of the thread pool's handshake under the C11 memory model. A lost
//! wake-up is a deadlock here, and a missing ordering is a race on a cell.

#![cfg(all(unix, target_arch = "x86_64"))]

#[path = "../src/threads/mailbox.rs"]
mod mailbox;

mod sync {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::AtomicU32;
    pub use loom::sync::{Condvar, Mutex};
    pub use loom::thread::yield_now;

    /// Gives up at once: spinning only repeats a load.
    pub fn spin_wait() -> impl FnMut() -> bool {
        || false
    }
}

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::Arc;

#[test]
fn jobs_run_only_between_offer_and_retract() {
    /// How many executions the worker took no job in, one, and both.
    static OUTCOMES: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];
    loom::model(|| {
        let shared = Arc::new((mailbox::Mailbox::new(), sync::UnsafeCell::new(Vec::new())));
        let worker = loom::thread::spawn({
            let shared = shared.clone();
            // SAFETY: loom checks it.
            move || shared.0.serve(|job| shared.1.with_mut(|done| unsafe { (*done).push(job) }))
        });
        let (mailbox, done) = &*shared;
        let mut taken = 0;
        for job in [1, 2] {
            // SAFETY: this thread alone offers, and retracts in between.
            unsafe { mailbox.offer(job) };
            sync::yield_now();
            mailbox.retract();
            // SAFETY: loom checks it.
            let done = done.with_mut(|done| unsafe { std::mem::take(&mut *done) });
            assert!(done.is_empty() || done == [job]);
            taken += done.len();
        }
        mailbox.close();
        worker.join().unwrap();
        OUTCOMES[taken].fetch_add(1, Relaxed);
    });
    assert!(OUTCOMES.iter().all(|count| count.load(Relaxed) > 0), "the model missed an outcome");
}
