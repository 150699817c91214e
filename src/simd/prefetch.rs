//! Software prefetching. A prefetch never faults, so any address will do.

use bytemuck::{Pod, Zeroable};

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

/// Takes lines from the other cores that hold them, so that stores to them need not wait in turn.
#[inline(always)]
pub fn for_writing(start: *const u8, bytes: usize) {
    for nth in 0..bytes.div_ceil(LINE) {
        let address = start.wrapping_add(nth * LINE);
        // SAFETY: a prefetch never faults, and an x86-64 that lacks this one ignores it.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }
}

/// All the lines of a value that another core has written, which would else be missed one by one.
#[inline(always)]
pub fn value<T: ?Sized>(value: &T) {
    Level::L1.lines(std::ptr::from_ref(value).cast(), size_of_val(value) + LINE - 1);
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

/// Four rows of one length, which are prefetched side by side.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct RowGroup {
    pub starts: [usize; 4],
    pub bytes: usize,
}

/// Prefetches long rows into L2 at an even pace, a line of four rows at a time.
pub struct RowPrefetcher<'a> {
    groups: &'a [RowGroup],
    /// The bytes that are done of the first group's rows, and that a step adds.
    done: usize,
    advance: usize,
}

impl<'a> RowPrefetcher<'a> {
    /// It ends a little before the last of `steps`, unless those are too few.
    #[inline(always)]
    pub fn new(groups: &'a [RowGroup], steps: usize) -> Self {
        let bytes: usize = groups.iter().map(|group| group.bytes).sum();
        let advance = (bytes + bytes / 8).div_ceil(steps).min(LINE);
        Self { groups, done: 0, advance }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        let [group, rest @ ..] = self.groups else { return };
        for start in group.starts {
            Level::L2.line(std::ptr::without_provenance(start + self.done));
        }
        self.done += self.advance;
        if self.done >= group.bytes {
            (self.groups, self.done) = (rest, 0);
        }
    }
}
