//! Where the keys of a block lie in a cache, in the order of reading, and what is read after them.

use std::ops::Range;

use super::BLOCK;
use super::streams::Streams;
use crate::arena::Arena;
use crate::cpu::entry::Entry;
use crate::cpu::keys::Keys;
use crate::simd::engine::cache_rows::AHEAD;
use crate::simd::{Vector, vectorised};
use crate::view::View;

/// A block of keys of some heads.
pub struct Window<'a> {
    pub entry: &'a Entry<'a>,
    pub heads: Range<usize>,
    /// The block, and the one after it.
    pub keys: Keys<'a>,
    pub streams: Option<Streams>,
    /// The split has more than one block.
    pub long: bool,
}

/// Which of the two caches is being read.
#[derive(Clone, Copy)]
pub enum Side {
    Keys,
    Values,
}

/// In bytes: a block's rows, and [`AHEAD`] more to prefetch.
pub struct Offsets<'a> {
    list: &'a mut [usize],
    /// If they suit any full block of a dense cache, the order that they are in.
    even_order: Option<Option<Streams>>,
}

impl<'a> Offsets<'a> {
    pub fn new(arena: &mut Arena<'a>) -> Self {
        Self { list: arena.take(2 * BLOCK), even_order: None }
    }

    pub fn as_ptr(&self) -> *const usize {
        self.list.as_ptr()
    }

    /// Those of a window that is read in place. Returns the address that they count from.
    #[inline(always)]
    pub fn locate<V: Vector>(&mut self, view: &View, side: Side, window: &Window) -> *const u8 {
        let (Window { entry, heads, .. }, problem) = (window, window.entry.problem);
        let first = match &window.keys {
            Keys::Span(span)
                if window.long && span.len() >= BLOCK && problem.batch.page_table.is_none() =>
            {
                span.start
            }
            _ => {
                self.list_runs::<V>(view, window);
                return view.at([0, heads.start]);
            }
        };
        // What is prefetched any earlier than its turn has left L1 again by then.
        let (k, v) = (&problem.k.values, &problem.v.values);
        let (following, key) = match side {
            _ if k.byte_stride(2) != v.byte_stride(2) => (view, first + BLOCK),
            Side::Keys => (v, first),
            Side::Values => (k, first + BLOCK),
        };
        let base = view.at([entry.index, heads.start, first]);
        let jump = following.at([entry.index, heads.start, key]).addr().wrapping_sub(base.addr());
        self.list_evenly::<V>(view.byte_stride(2), window.streams, jump);
        base
    }

    /// Those of a copy whose rows are `stride` apart.
    pub fn of_copy<V: Vector>(&mut self, stride: usize) {
        self.list_evenly::<V>(stride, None, 0);
    }

    /// From a block's first key, so that one list serves them all. `jump` leads to the next read.
    #[inline(always)]
    fn list_evenly<V: Vector>(&mut self, stride: usize, streams: Option<Streams>, jump: usize) {
        let listed = self.even_order.replace(streams) == Some(streams);
        let (block, next) = self.list.split_at_mut(BLOCK);
        vectorised!(V, {
            if !listed {
                rise(block, 0, stride);
                if let Some(streams) = streams {
                    streams.reorder(block, BLOCK, Some(stride));
                }
            }
            for (next, offset) in next[..AHEAD].iter_mut().zip(block) {
                *next = offset.wrapping_add(jump);
            }
        })
    }

    /// From the start of a head. Those past the last key repeat it, as tiles may read them.
    fn list_runs<V: Vector>(&mut self, view: &View, Window { entry, keys, streams, .. }: &Window) {
        self.even_order = None;
        let (list, count) = (&mut *self.list, keys.len().min(BLOCK));
        vectorised!(V, {
            let (mut first, stride) = (0, view.byte_stride(2));
            // The first keys of the next block's streams may be in any of its pages.
            let dense = entry.problem.batch.page_table.is_none();
            let described = if streams.is_some() && !dense { 2 * BLOCK } else { BLOCK + AHEAD };
            for run in keys.part(0..described).runs(entry) {
                let offset = run.page * view.byte_stride(0) + run.slot * stride;
                rise(&mut list[first..first + run.len], offset, stride);
                first += run.len;
            }
            let last = list[first - 1];
            list[first.min(BLOCK + AHEAD)..BLOCK + AHEAD].fill(last);
            if let Some(streams) = streams {
                let (block, next) = list[..first].split_at_mut(count);
                streams.reorder(block, count, dense.then_some(stride));
                streams.reorder(next, keys.len() - count, dense.then_some(stride));
            }
        })
    }
}

#[inline(always)]
fn rise(offsets: &mut [usize], mut offset: usize, stride: usize) {
    for slot in offsets {
        *slot = offset;
        offset = offset.wrapping_add(stride);
    }
}
