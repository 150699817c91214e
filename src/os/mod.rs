//! Every call into the operating system. `unix` and `windows` offer the same items.

#[cfg(any(target_os = "linux", target_os = "android"))]
mod affinity;
#[cfg(target_arch = "aarch64")]
pub mod arm;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use std::ffi::{CStr, c_void};

#[cfg(unix)]
use unix as system;
#[cfg(windows)]
use windows as system;

#[cfg(any(target_os = "linux", target_os = "android"))]
pub use affinity::unpinned;
#[cfg(any(feature = "cuda", target_os = "android"))]
pub use system::keep_library_loaded;
#[cfg(target_arch = "x86_64")]
pub use system::request_amx;
pub use system::{Thread, available_cores, register_hooks, thread_generation};

use crate::error::Result;

type ThreadMain = extern "C" fn(*mut c_void) -> *mut c_void;

const STACK_BYTES: usize = 4 << 20;

/// Other systems' threads do not inherit an affinity mask.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub fn unpinned<T>(_cores: usize, action: impl FnOnce() -> T) -> T {
    action()
}

/// Shows `read` an environment variable, trimmed, unless it is unset or blank. `std::env` would
/// allocate.
pub fn environment<T>(name: &CStr, read: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    system::with_variable(name, |value| {
        let text = str::from_utf8(value).unwrap_or("<not UTF-8>").trim();
        (!text.is_empty()).then(|| read(text)).transpose()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_environment_is_read_as_the_standard_library_reads_it() {
        let read = |name| environment(name, |text| Ok(text.to_owned())).unwrap();
        assert_eq!(read(c"CARGO_PKG_NAME"), Some(std::env::var("CARGO_PKG_NAME").unwrap()));
        assert_eq!(read(c"CUSTOM_SDPA_NEVER_SET"), None);
    }

    #[test]
    fn a_thread_has_run_to_its_end_or_never_runs_once_it_is_joined() {
        use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
        use std::time::Duration;

        extern "C" fn main(steps: *mut c_void) -> *mut c_void {
            // SAFETY: the counters outlive their threads.
            let steps = unsafe { &*steps.cast::<AtomicU32>() };
            steps.fetch_add(1, SeqCst);
            std::thread::sleep(Duration::from_millis(3));
            steps.fetch_add(1, SeqCst);
            std::ptr::null_mut()
        }
        let counters = [const { AtomicU32::new(0) }; 20];
        let mut at_join = Vec::new();
        for (nth, steps) in counters.iter().enumerate() {
            // SAFETY: as above.
            let thread = unsafe { Thread::start(main, steps.as_ptr().cast()) }.unwrap();
            while nth % 2 == 0 && steps.load(SeqCst) == 0 {
                std::thread::yield_now();
            }
            thread.join();
            at_join.push(steps.load(SeqCst));
        }
        std::thread::sleep(Duration::from_millis(20));
        assert!(!at_join.contains(&1), "{at_join:?}");
        assert_eq!(at_join, counters.map(AtomicU32::into_inner));
    }
}
