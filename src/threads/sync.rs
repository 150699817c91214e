//! The primitives under the mailbox, in the shape that the model checker has them.

pub use std::sync::atomic::AtomicU32;
pub use std::sync::{Condvar, Mutex};
pub use std::thread::yield_now;
use std::time::{Duration, Instant};

/// About two wake-ups' worth: back-to-back calls find workers awake, and a host's own pool soon
/// has the cores back.
const SPIN: Duration = Duration::from_micros(100);

pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    pub fn new(value: T) -> Self {
        Self(value.into())
    }

    pub fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}

/// A function that pauses briefly, and says whether spinning is still worth while.
pub fn spin_wait() -> impl FnMut() -> bool {
    let (mut spins, mut since) = (0u32, None);
    move || {
        std::hint::spin_loop();
        spins = spins.wrapping_add(1);
        spins % 64 != 0 || since.get_or_insert_with(Instant::now).elapsed() < SPIN
    }
}

/// Whether `done` comes true while spinning is worth while.
pub fn spin_briefly(done: impl Fn() -> bool) -> bool {
    let mut keep_spinning = spin_wait();
    while !done() {
        if !keep_spinning() {
            return false;
        }
    }
    true
}
