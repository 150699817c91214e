//! Every call into the operating system. All are POSIX but for affinity and the AMX request.

#[cfg(any(target_os = "linux", target_os = "android"))]
mod affinity;

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use crate::error::{Result, error};

#[cfg(any(target_os = "linux", target_os = "android"))]
pub use affinity::unpinned;

/// Other systems' threads do not inherit an affinity mask.
#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub fn unpinned<T>(_cores: usize, action: impl FnOnce() -> T) -> T {
    action()
}

/// Shows `read` an environment variable, trimmed, unless it is unset or blank.
pub fn environment<T>(name: &CStr, read: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    // SAFETY: getenv returns null or a C string, which is not kept. `std::env` would allocate.
    let value = unsafe { libc::getenv(name.as_ptr()).as_ref().map(|value| CStr::from_ptr(value)) };
    let value = value.map(|value| value.to_str().unwrap_or("<not UTF-8>").trim());
    value.filter(|value| !value.is_empty()).map(read).transpose()
}

/// Runs `at_exit` when the process ends or the library is unloaded, and `in_child` after a fork.
pub fn register_hooks(at_exit: extern "C" fn(), in_child: unsafe extern "C" fn()) -> Result<()> {
    // SAFETY: the C library forgets both hooks when it unloads the code that registered them.
    let failed = unsafe {
        libc::pthread_atfork(None, None, Some(in_child)) != 0 || libc::atexit(at_exit) != 0
    };
    if failed {
        Err(error!(OutOfMemory, "could not register the fork and exit handlers"))
    } else {
        Ok(())
    }
}

/// Asks for the AMX tile registers, which Linux grants per process.
#[cfg(target_arch = "x86_64")]
pub fn request_amx() -> bool {
    #[cfg(target_os = "linux")]
    {
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: the call takes no pointers.
        unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
    }
    #[cfg(not(target_os = "linux"))]
    false
}

/// A thread that starts without `std::thread`'s allocations, which abort when they fail.
pub struct Thread(libc::pthread_t);

// SAFETY: any thread may join another.
unsafe impl Send for Thread {}

impl Thread {
    const STACK_BYTES: usize = 4 << 20;

    /// # Safety
    /// `argument` must suit `main` until the thread has been joined.
    pub unsafe fn start(
        main: extern "C" fn(*mut c_void) -> *mut c_void,
        argument: *mut c_void,
    ) -> Option<Self> {
        let mut thread = MaybeUninit::uninit();
        let mut attributes = MaybeUninit::uninit();
        let (mut blocked, mut previous) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: each object is initialised by the first call that takes it.
        unsafe {
            // The host's signals are not for our threads, which inherit this mask. Faults are.
            libc::sigfillset(blocked.as_mut_ptr());
            for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE] {
                libc::sigdelset(blocked.as_mut_ptr(), fault);
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, blocked.as_ptr(), previous.as_mut_ptr());
            libc::pthread_attr_init(attributes.as_mut_ptr());
            libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), Self::STACK_BYTES);
            let code =
                libc::pthread_create(thread.as_mut_ptr(), attributes.as_ptr(), main, argument);
            libc::pthread_attr_destroy(attributes.as_mut_ptr());
            libc::pthread_sigmask(libc::SIG_SETMASK, previous.as_ptr(), ptr::null_mut());
            (code == 0).then(|| Self(thread.assume_init()))
        }
    }

    pub fn join(self) {
        // SAFETY: the handle is joinable, and is consumed.
        unsafe { libc::pthread_join(self.0, ptr::null_mut()) };
    }
}
