//! Windows. A DLL's exit handlers and static destructors run under the loader's lock, which a
//! thread needs both to start and to end, so nothing here waits for either.

use std::ffi::{CStr, c_void};
use std::num::NonZero;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use windows_sys::Win32::Foundation::{CloseHandle, HANDLE, WAIT_TIMEOUT};
use windows_sys::Win32::System::Environment::GetEnvironmentVariableA;
use windows_sys::Win32::System::LibraryLoader::{
    GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, GET_MODULE_HANDLE_EX_FLAG_PIN, GetModuleHandleExW,
};
use windows_sys::Win32::System::Threading::{
    CreateThread, GetCurrentProcess, GetProcessAffinityMask, STACK_SIZE_PARAM_IS_A_RESERVATION,
    WaitForSingleObject,
};

use super::{STACK_BYTES, ThreadMain};
use crate::error::{Result, error};
use crate::memory::try_box;

#[link(name = "ntdll")]
unsafe extern "system" {
    safe fn RtlDllShutdownInProgress() -> u8;
}

/// Shows `read` a variable's bytes, of which there are none if it is unset. `getenv` would read one
/// C runtime's copy, and miss what the host has set through the system or another runtime.
pub fn with_variable<T>(name: &CStr, read: impl FnOnce(&[u8]) -> T) -> T {
    let mut buffer = [0; 256];
    // SAFETY: the name is a C string, and the buffer's size is given.
    let length = unsafe {
        GetEnvironmentVariableA(name.as_ptr().cast(), buffer.as_mut_ptr(), buffer.len() as u32)
    };
    read(buffer.get(..length as usize).unwrap_or(b"<over 255 bytes>"))
}

/// The cores in the process's affinity mask, which covers one processor group of up to 64.
pub fn available_cores() -> usize {
    let (mut process, mut system) = (0, 0);
    // SAFETY: writes the two masks. They stay 0 if it fails, or if the process spans groups.
    unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut process, &mut system) };
    match process.count_ones() {
        0 => std::thread::available_parallelism().map_or(1, NonZero::get),
        cores => cores as usize,
    }
}

/// Changes when every thread but the caller has vanished: an exiting process ends them, whatever
/// locks they hold, before it runs its DLLs' exit handlers.
pub fn thread_generation() -> u32 {
    RtlDllShutdownInProgress().into()
}

/// Runs `at_exit` when the process ends or the library is unloaded. There is no fork.
pub fn register_hooks(at_exit: extern "C" fn(), _in_child: unsafe extern "C" fn()) -> Result<()> {
    // SAFETY: each DLL has a list of its own, which runs before the DLL goes.
    match unsafe { libc::atexit(at_exit) } {
        0 => Ok(()),
        _ => Err(error!(OutOfMemory, "could not register the exit handler")),
    }
}

/// Keeps the DLL that holds this code loaded for good.
pub fn keep_library_loaded() {
    let flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    let address = Thread::run as *const u16;
    // SAFETY: with these flags the address only names a module, and is not read.
    unsafe { GetModuleHandleExW(flags, address, &mut ptr::null_mut()) };
}

/// Whether the system saves the AMX tile registers. If so, it grants them on first use.
#[cfg(target_arch = "x86_64")]
pub fn request_amx() -> bool {
    use windows_sys::Win32::System::Diagnostics::Debug::GetEnabledXStateFeatures;
    const TILE_CONFIG_AND_DATA: u64 = 1 << 17 | 1 << 18;
    // SAFETY: the call takes no arguments.
    unsafe { GetEnabledXStateFeatures() & TILE_CONFIG_AND_DATA == TILE_CONFIG_AND_DATA }
}

/// A thread that starts without `std::thread`'s allocations, which abort when they fail.
pub struct Thread {
    handle: HANDLE,
    launch: *mut Launch,
}

// SAFETY: any thread may wait on a handle, and only the launch's state is written.
unsafe impl Send for Thread {}

/// A leaked box. The thread frees it if it was cancelled, and `join` otherwise.
struct Launch {
    main: ThreadMain,
    argument: *mut c_void,
    state: AtomicU32,
}

const PENDING: u32 = 0;
const CANCELLED: u32 = 1;
const RUNNING: u32 = 2;
const RETURNED: u32 = 3;

impl Thread {
    /// # Safety
    /// `argument` must suit `main` until the thread has been joined.
    pub unsafe fn start(main: ThreadMain, argument: *mut c_void) -> Option<Self> {
        // A thread runs a little of our code after `join` has returned.
        keep_library_loaded();
        let launch = Box::into_raw(try_box(Launch { main, argument, state: PENDING.into() }).ok()?);
        // SAFETY: `run` takes a launch, which is still ours if no thread was made.
        unsafe {
            let handle = CreateThread(
                ptr::null(),
                STACK_BYTES,
                Some(Self::run),
                launch.cast(),
                STACK_SIZE_PARAM_IS_A_RESERVATION,
                ptr::null_mut(),
            );
            if handle.is_null() {
                drop(Box::from_raw(launch));
                return None;
            }
            Some(Self { handle, launch })
        }
    }

    /// Returns once `main` has, or is sure never to begin.
    pub fn join(self) {
        // SAFETY: the launch is not touched after it is cancelled. Otherwise the thread is done
        // with it when it has returned or ended.
        unsafe {
            let state = &raw const (*self.launch).state;
            if (*state).compare_exchange(PENDING, CANCELLED, AcqRel, Acquire).is_err() {
                while (*state).load(Acquire) == RUNNING
                    && WaitForSingleObject(self.handle, 1) == WAIT_TIMEOUT
                {}
                drop(Box::from_raw(self.launch));
            }
            CloseHandle(self.handle);
        }
    }

    unsafe extern "system" fn run(launch: *mut c_void) -> u32 {
        let launch = launch.cast::<Launch>();
        // SAFETY: `join` leaves the launch alive until its state is RETURNED, or to us.
        unsafe {
            if (*launch).state.compare_exchange(PENDING, RUNNING, AcqRel, Acquire).is_ok() {
                ((*launch).main)((*launch).argument);
                (*launch).state.store(RETURNED, Release);
            } else {
                drop(Box::from_raw(launch));
            }
        }
        0
    }
}
