//! The rows that a task will soon touch outside its scratch, for the products to prefetch.
//!
//! Packing, loading queries and writing results do little but wait for memory. Unless it is
//! fetched under the arithmetic, that is a quarter of a 512-token prefill.

use std::ops::Range;

use super::BLOCK;
use crate::arena::Arena;
use crate::cpu::keys::Keys;
use crate::cpu::sequence::Task;

use crate::simd::prefetch::PrefetchRange;
use crate::view::View;

/// The streams that a whole block is prefetched as, where the tuning asks for several.
const STREAMS: usize = 8;

pub struct PrefetchQueue<'a> {
    list: &'a mut [PrefetchRange],
    /// The part of `list` that no product has taken yet.
    waiting: Range<usize>,
    interleave_streams: bool,
}

impl<'a> PrefetchQueue<'a> {
    pub fn new(rows: usize, interleave_streams: bool, arena: &mut Arena<'a>) -> Self {
        Self { list: arena.take(2 * BLOCK + 3 * rows), waiting: 0..0, interleave_streams }
    }

    pub fn clear(&mut self) {
        self.waiting = 0..0;
    }

    pub fn keys_and_values(&mut self, task: &Task, keys: &Keys) {
        let problem = task.sequence.problem;
        let caches = [&problem.k.values, &problem.v.values];
        for cache in &caches[..if problem.value_is_in_key() { 1 } else { 2 }] {
            self.keys(task, keys, cache);
        }
    }

    #[inline(never)]
    pub fn keys(&mut self, task: &Task, keys: &Keys, cache: &View) {
        let (free, mut added) = (&mut self.list[self.waiting.end..], 0);
        let in_streams = keys.len() == BLOCK && free.len() >= BLOCK && self.interleave_streams;
        keys.for_each(
            &task.sequence,
            cache,
            task.heads.start,
            #[inline(always)]
            |nth, _, row| {
                let (stream, turn) = (nth / (BLOCK / STREAMS), nth % (BLOCK / STREAMS));
                let place = if in_streams { turn * STREAMS + stream } else { nth };
                if let Some(range) = free.get_mut(place) {
                    (*range, added) = (range_of(row), nth + 1);
                }
            },
        );
        self.waiting.end += added;
    }

    /// Queues some of the task's rows, of a tensor that is shaped as `q` is.
    #[inline(never)]
    pub fn rows(&mut self, task: &Task, rows: Range<usize>, view: &View) {
        let rows = task.sequence.rows_at(task.heads.start, rows);
        for (range, (_, at)) in self.list[self.waiting.end..].iter_mut().zip(rows) {
            let start = view.at(at).addr();
            *range = [start, start + view.shape[3] * view.dtype.size()];
            self.waiting.end += 1;
        }
    }

    /// Queues each distinct row of the mask at `keys`.
    #[inline(never)]
    pub fn mask(&mut self, task: &Task, keys: &Keys) {
        let (Some(mask), Keys::Span(keys)) = (&task.sequence.problem.mask, keys) else { return };
        // One row for all tokens stays in the cache.
        if mask.strides[3] != 1 || mask.strides[2] == 0 {
            return;
        }
        // Where the heads share it, one of them stands for all.
        let (sequence, rows) = match mask.strides[1] {
            0 => (task.sequence.of_member(0), task.sequence.tokens_of(&task.rows)),
            _ => (task.sequence, task.rows.clone()),
        };
        let rows = sequence.rows_at(task.heads.start, rows);
        for (range, (_, [batch, head, token])) in self.list[self.waiting.end..].iter_mut().zip(rows)
        {
            let start = mask.at([batch, head, token, keys.start]).addr();
            *range = [start, start + keys.len() * mask.dtype.size()];
            self.waiting.end += 1;
        }
    }

    /// Takes an even share of the queue, for the first of the `products` that remain.
    pub fn take(&mut self, products: usize) -> &[PrefetchRange] {
        let start = self.waiting.start;
        self.waiting.start += self.waiting.len().div_ceil(products);
        &self.list[start..self.waiting.start]
    }
}

#[inline(always)]
fn range_of(row: &[u8]) -> PrefetchRange {
    [row.as_ptr().addr(), row.as_ptr().addr() + row.len()]
}
