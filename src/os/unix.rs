//! Linux, Android, macOS and iOS. Every call is POSIX but for the AMX request.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::num::NonZero;
use std::ptr;

use super::{STACK_BYTES, ThreadMain};
use crate::error::{Result, error};

/// Shows `read` a variable's bytes, of which there are none if it is unset.
pub fn with_variable<T>(name: &CStr, read: impl FnOnce(&[u8]) -> T) -> T {
    // SAFETY: getenv returns null or a C string, which is not kept.
    let value = unsafe { libc::getenv(name.as_ptr()).as_ref().map(|value| CStr::from_ptr(value)) };
    read(value.unwrap_or_default().to_bytes())
}

/// The process's cores, within its cgroup's quota.
pub fn available_cores() -> usize {
    super::unpinned(usize::MAX, std::thread::available_parallelism).map_or(1, NonZero::get)
}

/// Changes when every thread but the caller has vanished, which is in the child of a fork.
pub fn thread_generation() -> u32 {
    std::process::id()
}

/// Runs `at_exit` when the process ends or the library is unloaded, and `in_child` after a fork.
pub fn register_hooks(at_exit: extern "C" fn(), in_child: unsafe extern "C" fn()) -> Result<()> {
    // SAFETY: glibc and Android's C library forget both hooks when they unload the code that
    // registered them. Apple's loader never unloads a library that has thread-local variables.
    let failed = unsafe {
        libc::pthread_atfork(None, None, Some(in_child)) != 0 || libc::atexit(at_exit) != 0
    };
    if failed {
        Err(error!(OutOfMemory, "could not register the fork and exit handlers"))
    } else {
        Ok(())
    }
}

/// Keeps the library that holds this code loaded for good.
#[cfg(any(feature = "cuda", target_os = "android"))]
pub fn keep_library_loaded() {
    static ONCE: std::sync::Once = std::sync::Once::new();
    // SAFETY: `Dl_info` is plain data, and RTLD_NOLOAD runs no code. In an executable, which is
    // never unloaded, the second call finds nothing.
    ONCE.call_once(|| unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr((&raw const ONCE).cast(), &mut info) != 0 {
            libc::dlopen(info.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    });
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
    /// # Safety
    /// `argument` must suit `main` until the thread has been joined.
    pub unsafe fn start(main: ThreadMain, argument: *mut c_void) -> Option<Self> {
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
            libc::pthread_attr_setstacksize(attributes.as_mut_ptr(), STACK_BYTES);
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
