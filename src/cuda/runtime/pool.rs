//! A context's own scratch. Work on two streams can overlap, and a graph can replay beside anything,
//! so each stream has buffers of its own, and so has each stream of each capture.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicU64, Ordering};

use cudarc::driver::sys::{self, CUstream};

use super::capture::{Capture, GraphLife};
use super::context::Context;
use super::driver::{call, outside_capture};
use super::launch::Queue;
use super::scratch::{Needs, Scratch};
use crate::error::{Result, error};

/// Nothing is freed before the context ends, since freeing would wait for the device. Sizes at least
/// double, so an owner's outgrown buffers add up to less than its last, and a new capture takes over
/// the buffers of a graph that is gone.
#[derive(Default)]
pub struct Pool {
    streams: Vec<(Stream, Buffers)>,
    captures: Vec<Captured>,
    allocations: Vec<Allocation>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Stream {
    handle: CUstream,
    /// The per-thread default stream has one handle for all threads.
    thread: u64,
}

struct Captured {
    capture_id: u64,
    /// A capture may fork into streams whose work then overlaps.
    stream: Stream,
    graph: GraphLife,
    buffers: Buffers,
}

#[derive(Clone, Copy, Default)]
struct Buffers {
    /// All zeros between calls.
    counters: Buffer,
    bytes: Buffer,
}

#[derive(Clone, Copy, Default)]
struct Buffer {
    address: u64,
    size: usize,
}

struct Allocation {
    address: u64,
    /// The driver's, which is never reused, as an address may be.
    id: u64,
}

impl Pool {
    pub fn get(&mut self, queue: &Queue, needs: Needs) -> Result<Scratch> {
        if needs.workspace_size() == 0 {
            return Ok(Scratch::default());
        }
        let (stream, capture) = (Stream::of(queue), Capture::of(queue)?);
        let buffers = match &capture {
            Some(capture) => buffers_of_capture(&mut self.captures, capture, stream, needs)?,
            None => buffers_of_stream(&mut self.streams, stream)?,
        };
        if buffers.counters.size < needs.counter_bytes() {
            let grown = grow(buffers.counters, needs.counter_bytes(), &mut self.allocations)?;
            // SAFETY: the buffer has just been allocated.
            outside_capture(|| unsafe { zero(grown, queue, capture.is_some()) })?;
            buffers.counters = grown;
        }
        if buffers.bytes.size < needs.bytes() {
            buffers.bytes = grow(buffers.bytes, needs.bytes(), &mut self.allocations)?;
        }
        Ok(Scratch { counters: buffers.counters.address, bytes: buffers.bytes.address })
    }

    /// Frees the memory, unless the host has destroyed or reset the CUDA context, and the memory
    /// with it.
    ///
    /// # Safety
    /// The pool has served only queues of `context`.
    pub unsafe fn free(mut self, context: &Context) -> Result<()> {
        self.allocations.retain(|own| allocation_id(own.address).is_ok_and(|id| id == own.id));
        if self.allocations.is_empty() {
            return Ok(());
        }
        // SAFETY: the context still has memory.
        let _entered = unsafe { context.enter() }?;
        // SAFETY: the pool allocated these. The driver first waits for queued work.
        let free = |own: &Allocation| unsafe { call!(cuMemFree_v2(own.address)) };
        outside_capture(|| self.allocations.iter().try_for_each(free))
    }
}

impl Stream {
    fn of(queue: &Queue) -> Self {
        const PER_THREAD_STREAM: usize = 2;
        // Unlike a thread's handle, a number is not reused while the thread's work is still running.
        static NEXT: AtomicU64 = AtomicU64::new(0);
        thread_local!(static NUMBER: u64 = NEXT.fetch_add(1, Ordering::Relaxed));
        let handle = queue.stream();
        let thread = if handle.addr() == PER_THREAD_STREAM { NUMBER.with(|&n| n) } else { 0 };
        Self { handle, thread }
    }
}

fn buffers_of_stream(all: &mut Vec<(Stream, Buffers)>, stream: Stream) -> Result<&mut Buffers> {
    let index = match all.iter().position(|(own, _)| *own == stream) {
        Some(index) => index,
        None => {
            make_room(all)?;
            all.push((stream, Buffers::default()));
            all.len() - 1
        }
    };
    Ok(&mut all[index].1)
}

#[cold]
fn buffers_of_capture<'a>(
    all: &'a mut Vec<Captured>,
    capture: &Capture,
    stream: Stream,
    needs: Needs,
) -> Result<&'a mut Buffers> {
    let known = all.iter().rposition(|own| (own.capture_id, own.stream) == (capture.id, stream));
    if let Some(index) = known {
        return Ok(&mut all[index].buffers);
    }
    make_room(all)?;
    let graph = outside_capture(|| capture.watch())?;
    // Of the buffers whose graphs are gone: the smallest that fits, or else the largest.
    let misfit = |size: usize| (size < needs.bytes(), size.abs_diff(needs.bytes()));
    let spare = (0..all.len())
        .filter(|&index| all[index].graph.is_over())
        .min_by_key(|&index| misfit(all[index].buffers.bytes.size));
    let buffers = spare.map(|index| all.swap_remove(index).buffers).unwrap_or_default();
    let index = all.len();
    all.push(Captured { capture_id: capture.id, stream, graph, buffers });
    Ok(&mut all[index].buffers)
}

fn make_room<T>(list: &mut Vec<T>) -> Result<()> {
    list.try_reserve(1).map_err(|_| error!(OutOfMemory, "no host memory to keep track of scratch"))
}

#[cold]
fn grow(old: Buffer, needed: usize, allocations: &mut Vec<Allocation>) -> Result<Buffer> {
    const SMALLEST: usize = 16 << 10;
    make_room(allocations)?;
    let (mut address, size) = (0, needed.max(2 * old.size).max(SMALLEST));
    let id = outside_capture(|| {
        // SAFETY: this writes only the address.
        unsafe { call!(cuMemAlloc_v2(&mut address, size)) }?;
        allocation_id(address)
    })?;
    allocations.push(Allocation { address, id });
    Ok(Buffer { address, size })
}

fn allocation_id(address: u64) -> Result<u64> {
    let (mut id, attribute) = (0_u64, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_BUFFER_ID);
    // SAFETY: the attribute has 64 bits, and the driver looks the address up without reading it.
    unsafe { call!(cuPointerGetAttribute((&raw mut id).cast(), attribute, address)) }.map(|()| id)
}

/// Zeroes a new buffer before the queue's later work. A graph would repeat a captured memset on
/// every replay, so during a capture it is done at once, on another stream.
///
/// # Safety
/// The buffer is allocated, and nothing else uses it.
unsafe fn zero(buffer: Buffer, queue: &Queue, capturing: bool) -> Result<()> {
    // SAFETY: the caller's promise, and both streams are alive when they are used.
    unsafe {
        let fill = |stream| call!(cuMemsetD8Async(buffer.address, 0, buffer.size, stream));
        if !capturing {
            return fill(queue.stream());
        }
        let mut private = null_mut();
        call!(cuStreamCreate(&mut private, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        let filled = fill(private).and_then(|()| call!(cuStreamSynchronize(private)));
        filled.and(call!(cuStreamDestroy_v2(private)))
    }
}
