//! Asking for memory early. A prefetch never faults, so any address will do.

pub const LINE: usize = 64;

/// Asks for L1 even where L2 would do: on Zen 5 the L2 hint leaves most of the wait in place.
#[inline(always)]
pub fn line(address: *const u8) {
    // SAFETY: see the module.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// A line for every [`LINE`] of `bytes`, or part of one.
#[inline(always)]
pub fn lines(start: *const u8, bytes: usize) {
    for nth in 0..bytes.div_ceil(LINE) {
        line(start.wrapping_add(nth * LINE));
    }
}

/// A row that will be needed later: its first address, and the one past its end.
pub type Wish = [usize; 2];

/// Fetches rows a few at a time, between the tiles of a product. All at once, they would
/// fill the core's miss buffers and stall it for as long as the loads themselves.
pub struct Trickle<'a> {
    wishes: std::slice::Iter<'a, Wish>,
    per_step: usize,
}

impl<'a> Trickle<'a> {
    #[inline(always)]
    pub fn new(wishes: &'a [Wish], steps: usize) -> Self {
        Self {
            wishes: wishes.iter(),
            per_step: (wishes.len() as u32).div_ceil(steps as u32) as usize,
        }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        for &[start, end] in self.wishes.by_ref().take(self.per_step) {
            let mut address = start & !(LINE - 1);
            while address < end {
                line(std::ptr::without_provenance(address));
                address += LINE;
            }
        }
    }
}
