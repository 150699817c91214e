//! Carves scratch memory into typed buffers.

use std::marker::PhantomData;
use std::ops::Range;
use std::{ptr, slice};

use bytemuck::Pod;

use crate::simd::prefetch::LINE;

/// Hands out buffers with arbitrary contents, each on a cache line of its own.
pub struct Arena<'a> {
    /// Null while measuring.
    start: *mut u8,
    capacity: usize,
    used: usize,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> Arena<'a> {
    pub fn new(memory: &'a mut [u8]) -> Self {
        assert!(memory.as_ptr().addr().is_multiple_of(LINE));
        Self { start: memory.as_mut_ptr(), capacity: memory.len(), used: 0, memory: PhantomData }
    }

    /// The bytes that `carve` takes. The buffers that it is given here are empty, so one function
    /// both sizes a layout and makes it.
    pub fn measure<T>(carve: impl FnOnce(&mut Self) -> T) -> usize {
        let mut arena = Self { start: ptr::null_mut(), capacity: 0, used: 0, memory: PhantomData };
        carve(&mut arena);
        arena.used
    }

    #[inline(always)]
    pub fn take<T: Pod>(&mut self, count: usize) -> &'a mut [T] {
        let offset = self.used;
        let bytes = count.saturating_mul(size_of::<T>()).checked_next_multiple_of(LINE);
        self.used = offset.saturating_add(bytes.unwrap_or(usize::MAX));
        if self.start.is_null() {
            return &mut [];
        }
        assert!(self.used <= self.capacity && align_of::<T>() <= LINE);
        // SAFETY: in bounds, aligned, handed out once, and any bytes are a `T`.
        unsafe { slice::from_raw_parts_mut(self.start.add(offset).cast(), count) }
    }

    /// What has not been handed out, for buffers that go back when it ends.
    pub fn rest(&mut self) -> Arena<'_> {
        Arena { memory: PhantomData, ..*self }
    }

    pub fn share<T: Pod>(&mut self, count: usize) -> Shared<'a, T> {
        let buffer = self.take::<T>(count);
        Shared { start: buffer.as_mut_ptr(), len: buffer.len(), memory: PhantomData }
    }
}

/// A buffer of which threads take disjoint parts.
pub struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    memory: PhantomData<&'a mut [T]>,
}

// SAFETY: `part` makes its callers keep apart.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    /// # Safety
    /// Nothing else uses these elements while the slice lives.
    pub unsafe fn part(&self, range: Range<usize>) -> &'a mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: just checked, and the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// The `index`th run of `len` elements.
    ///
    /// # Safety
    /// As for [`Self::part`].
    pub unsafe fn chunk(&self, index: usize, len: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { self.part(index * len..(index + 1) * len) }
    }

    /// All of it, once the writers are done.
    pub fn finish(self) -> &'a [T] {
        // SAFETY: the only handle is consumed.
        unsafe { self.part(0..self.len) }
    }
}
