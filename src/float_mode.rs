//! The floating-point mode that kernels run in, whatever the host has set.

use std::arch::asm;
use std::cell::Cell;

thread_local! {
    /// The mode that the host had set when it called, for as long as ours is in force.
    static HOST_MODE: Cell<Option<Control>> = const { Cell::new(None) };
}

/// While this lives, the thread rounds to nearest, traps nothing, and flushes subnormal results,
/// which cost x86 over a hundred cycles each. The thread's own mode comes back afterwards.
pub struct FloatMode {
    previous: Control,
    previous_host_mode: Option<Control>,
}

impl FloatMode {
    pub fn enter() -> Self {
        let previous = swap(KERNEL_MODE);
        let previous_host_mode = HOST_MODE.replace(HOST_MODE.get().or(Some(previous)));
        Self { previous, previous_host_mode }
    }

    /// Runs code that is not ours in the host's mode. It may start threads, which inherit the mode
    /// for good.
    pub fn suspended<T>(foreign: impl FnOnce() -> T) -> T {
        let host_mode = HOST_MODE.take();
        let _resume =
            host_mode.map(|mode| Self { previous: swap(mode), previous_host_mode: host_mode });
        foreign()
    }
}

impl Drop for FloatMode {
    fn drop(&mut self) {
        swap(self.previous);
        HOST_MODE.set(self.previous_host_mode);
    }
}

#[cfg(target_arch = "x86_64")]
type Control = u32;
/// MXCSR: every exception masked, and flush-to-zero.
#[cfg(target_arch = "x86_64")]
const KERNEL_MODE: Control = 0x9f80;

#[cfg(target_arch = "x86_64")]
fn swap(mode: Control) -> Control {
    let mut previous = 0;
    // SAFETY: touches the two locals and MXCSR. No code here relies on subnormal results.
    unsafe {
        asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut previous, in(reg) &mode, options(nostack))
    };
    previous
}

#[cfg(target_arch = "aarch64")]
type Control = u64;
/// FPCR's default: Arm has no subnormal penalty.
#[cfg(target_arch = "aarch64")]
const KERNEL_MODE: Control = 0;

#[cfg(target_arch = "aarch64")]
fn swap(mode: Control) -> Control {
    let previous;
    // SAFETY: touches FPCR alone.
    unsafe {
        asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) previous, in(reg) mode, options(nostack))
    };
    previous
}
