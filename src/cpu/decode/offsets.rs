//! Where the keys of a block lie in a cache, in the order of reading, and what is read after them.

use std::ops::Range;

use super::BLOCK;
use super::streams::Streams;
use crate::arena::Arena;
use crate::cpu::keys::Keys;
use crate::cpu::microkernels::cache_rows::AHEAD;
use crate::cpu::sequence::Sequence;
use crate::simd::{Vector, vectorized};
use crate::view::View;

/// A block of keys of some heads.
#[derive(Clone)]
pub struct KvBlock<'a> {
    pub sequence: &'a Sequence<'a>,
    pub heads: Range<usize>,
    /// The block's keys, and then the next block's, which are prefetched.
    pub keys: Keys<'a>,
    pub streams: Option<Streams>,
    /// The split has more than one block.
    pub long: bool,
    /// No block or split before it has prefetched its first keys.
    pub cold: bool,
    /// P·V reads zeros for the values that are not finite.
    pub finite_only: bool,
}

/// Which of the two caches is being read.
#[derive(Clone, Copy)]
pub enum Side {
    Keys,
    Values,
}

/// The byte offsets of a block's rows, and of [`AHEAD`] more to prefetch.
pub struct Offsets<'a> {
    list: &'a mut [usize],
    /// If `list` suits every full block of a dense cache, its stride and its order.
    even_order: Option<(usize, Option<Streams>)>,
}

impl<'a> Offsets<'a> {
    pub fn new(arena: &mut Arena<'a>) -> Self {
        Self { list: arena.take(2 * BLOCK), even_order: None }
    }

    pub fn as_ptr(&self) -> *const usize {
        self.list.as_ptr()
    }

    /// Lists a block that is read in place, and checks that it lies in `view`. Returns the address
    /// that the offsets count from.
    #[inline(always)]
    pub fn locate<V: Vector>(&mut self, view: &View, side: Side, block: &KvBlock) -> *const u8 {
        let (KvBlock { sequence, heads, .. }, problem) = (block, block.sequence.problem);
        assert!(heads.end <= view.shape[1]);
        let (page, first) = match &block.keys {
            Keys::Span(span)
                if block.long && span.len() >= BLOCK && problem.batch.page_table.is_none() =>
            {
                problem.batch.locate(sequence.index, span.start)
            }
            _ => {
                self.list_runs::<V>(view, block);
                return view.at([0, heads.start]);
            }
        };
        assert!(page < view.shape[0] && first + BLOCK <= view.shape[2]);
        // What is prefetched any earlier than its turn has left L1 again by then.
        let (k, v) = (&problem.k.values, &problem.v.values);
        let (following, key) = match side {
            _ if k.byte_stride(2) != v.byte_stride(2) => (view, first + BLOCK),
            Side::Keys => (v, first),
            Side::Values => (k, first + BLOCK),
        };
        let base = view.at([page, heads.start, first]);
        let jump = following.at([page, heads.start, key]).addr().wrapping_sub(base.addr());
        self.list_evenly::<V>(view.byte_stride(2), block.streams, jump);
        base
    }

    /// Lists a copy of a block, whose rows are `stride` apart.
    pub fn of_copy<V: Vector>(&mut self, stride: usize) {
        self.list_evenly::<V>(stride, None, 0);
    }

    /// Counts from a block's first key, so that one list serves all blocks. `jump` leads from there
    /// to what is read next.
    #[inline(always)]
    fn list_evenly<V: Vector>(&mut self, stride: usize, streams: Option<Streams>, jump: usize) {
        let listed = self.even_order.replace((stride, streams)) == Some((stride, streams));
        let (block, next) = self.list.split_at_mut(BLOCK);
        vectorized!(V, {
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

    /// Counts from the start of a head. Offsets past the last key repeat it, as tiles may read
    /// them.
    fn list_runs<V: Vector>(
        &mut self,
        view: &View,
        KvBlock { sequence, keys, streams, .. }: &KvBlock,
    ) {
        self.even_order = None;
        let (list, count) = (&mut *self.list, keys.len().min(BLOCK));
        vectorized!(V, {
            let (mut first, stride) = (0, view.byte_stride(2));
            // The first keys of the next block's streams may be in any of its pages.
            let dense = sequence.problem.batch.page_table.is_none();
            let described = if streams.is_some() && !dense { 2 * BLOCK } else { BLOCK + AHEAD };
            let keys_described = keys.part(0..described);
            if dense && let Keys::List(positions) = keys_described {
                // Scattered keys would each be a run, with a lookup of its own.
                let (page, origin) = sequence.problem.batch.locate(sequence.index, 0);
                assert!(
                    page < view.shape[0] && origin + keys_described.extent().end <= view.shape[2]
                );
                let base = page * view.byte_stride(0) + origin * stride;
                for (offset, &position) in list.iter_mut().zip(positions) {
                    *offset = base + position as usize * stride;
                }
                first = positions.len();
            }
            for run in keys_described.part(first..described).runs(sequence) {
                assert!(run.page < view.shape[0] && run.slot + run.len <= view.shape[2]);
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
