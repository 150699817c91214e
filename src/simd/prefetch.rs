//! Software prefetching. A prefetch never faults, so any address will do.

pub const LINE: usize = 64;

/// The cache that a line is brought into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    L1,
    L2,
}

impl Level {
    #[inline(always)]
    fn line(self, address: *const u8) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
            match self {
                Self::L1 => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
                Self::L2 => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
            }
        }
        #[cfg(target_arch = "aarch64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            use std::arch::asm;
            match self {
                Self::L1 => {
                    asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
                }
                Self::L2 => {
                    asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
                }
            }
        }
    }

    /// A line for every [`LINE`] of `bytes`, or part of one.
    #[inline(always)]
    pub fn lines(self, start: *const u8, bytes: usize) {
        for nth in 0..bytes.div_ceil(LINE) {
            self.line(start.wrapping_add(nth * LINE));
        }
    }
}

/// Memory to prefetch: its first address, and the one past its end.
pub type PrefetchRange = [usize; 2];

/// Prefetches ranges into L1 a few at a time, between the tiles of a product. All at once, they
/// would fill the core's miss buffers and stall it for as long as the loads themselves.
pub struct Prefetcher<'a> {
    ranges: std::slice::Iter<'a, PrefetchRange>,
    per_step: usize,
}

impl<'a> Prefetcher<'a> {
    #[inline(always)]
    pub fn new(ranges: &'a [PrefetchRange], steps: usize) -> Self {
        Self {
            ranges: ranges.iter(),
            per_step: (ranges.len() as u32).div_ceil(steps as u32) as usize,
        }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        for &[start, end] in self.ranges.by_ref().take(self.per_step) {
            let mut address = start & !(LINE - 1);
            while address < end {
                Level::L1.line(std::ptr::without_provenance(address));
                address += LINE;
            }
        }
    }
}
