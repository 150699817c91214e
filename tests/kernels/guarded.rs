//! Memory that ends at a guard page.

use std::ffi::c_void;
use std::ptr;

#[cfg(windows)]
use windows_sys::Win32::System::Memory::{
    MEM_COMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_NOACCESS, PAGE_READWRITE, VirtualAlloc, VirtualFree,
};

/// A whole number of pages on every system.
const GUARD: usize = 1 << 16;

/// Bytes whose last is followed by a page that faults.
pub struct Guarded {
    mapping: *mut c_void,
    #[cfg(unix)]
    usable: usize,
    pub data: *mut u8,
}

impl Guarded {
    pub fn new(bytes: &[u8]) -> Self {
        let usable = bytes.len().max(1).next_multiple_of(GUARD);
        let mapping = map(usable);
        // SAFETY: all of it is within a fresh mapping.
        unsafe {
            let data = mapping.cast::<u8>().add(usable - bytes.len());
            data.copy_from(bytes.as_ptr(), bytes.len());
            Self {
                mapping,
                #[cfg(unix)]
                usable,
                data,
            }
        }
    }
}

#[cfg(unix)]
fn map(usable: usize) -> *mut c_void {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: only a fresh mapping is changed.
    unsafe {
        let mapping = libc::mmap(ptr::null_mut(), usable + GUARD, libc::PROT_NONE, flags, -1, 0);
        assert_eq!(libc::mprotect(mapping, usable, libc::PROT_READ | libc::PROT_WRITE), 0);
        mapping
    }
}

#[cfg(windows)]
fn map(usable: usize) -> *mut c_void {
    // SAFETY: only a fresh reservation is changed.
    unsafe {
        let mapping = VirtualAlloc(ptr::null(), usable + GUARD, MEM_RESERVE, PAGE_NOACCESS);
        assert_eq!(VirtualAlloc(mapping, usable, MEM_COMMIT, PAGE_READWRITE), mapping);
        mapping
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe {
            #[cfg(unix)]
            libc::munmap(self.mapping, self.usable + GUARD);
            #[cfg(windows)]
            VirtualFree(self.mapping, 0, MEM_RELEASE);
        }
    }
}
