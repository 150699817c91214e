//! What the system says of an Arm processor.

use std::arch::is_aarch64_feature_detected as has;

/// Windows' numbers for the two extensions, which the standard library does not ask it about.
const PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE: u32 = 66;
const PF_ARM_V86_BF16_INSTRUCTIONS_AVAILABLE: u32 = 68;

pub fn has_i8mm() -> bool {
    has!("i8mm") || windows_reports(PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE)
}

pub fn has_bf16() -> bool {
    has!("bf16") || windows_reports(PF_ARM_V86_BF16_INSTRUCTIONS_AVAILABLE)
}

#[cfg(windows)]
fn windows_reports(feature: u32) -> bool {
    // SAFETY: the call takes no pointers, and denies a number that it does not know.
    unsafe { windows_sys::Win32::System::Threading::IsProcessorFeaturePresent(feature) != 0 }
}

#[cfg(not(windows))]
fn windows_reports(_feature: u32) -> bool {
    false
}

/// Whether the cores are Apple's. Linux runs on them too, as in a container on a Mac.
#[cfg(any(target_os = "linux", target_os = "android"))]
pub fn is_apple_processor() -> bool {
    const HWCAP_CPUID: u64 = 1 << 11;
    const APPLE: u64 = 0x61;
    // SAFETY: under that capability, the kernel answers a read of the register.
    unsafe {
        libc::getauxval(libc::AT_HWCAP) & HWCAP_CPUID != 0 && {
            let identity: u64;
            std::arch::asm!("mrs {}, midr_el1", out(reg) identity, options(nomem, nostack));
            identity >> 24 & 0xff == APPLE
        }
    }
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
pub fn is_apple_processor() -> bool {
    cfg!(target_vendor = "apple")
}
