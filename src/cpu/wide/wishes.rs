//! The rows that a task will soon touch outside its scratch, for the products to prefetch.
//!
//! Packing, loading queries and writing results do little but wait for memory. Unless it is
//! fetched under the arithmetic, that is a quarter of a 512-token prefill.

use std::ops::Range;

use super::BLOCK;
use crate::arena::Arena;
use crate::cpu::entry::Task;
use crate::cpu::keys::Keys;
use crate::isa;
use crate::simd::prefetch::Wish;
use crate::view::View;

/// See [`isa::reads_faster_in_streams`].
const STREAMS: usize = 8;

pub struct Wishes<'a> {
    list: &'a mut [Wish],
    /// Those not yet handed out.
    waiting: Range<usize>,
}

impl<'a> Wishes<'a> {
    pub fn new(rows: usize, arena: &mut Arena<'a>) -> Self {
        Self { list: arena.take(2 * BLOCK + 2 * rows), waiting: 0..0 }
    }

    pub fn clear(&mut self) {
        self.waiting = 0..0;
    }

    pub fn keys_and_values(&mut self, task: &Task, keys: &Keys) {
        let problem = task.entry.problem;
        for cache in [&problem.k.values, &problem.v.values] {
            let (free, mut added) = (&mut self.list[self.waiting.end..], 0);
            let in_streams =
                keys.len() == BLOCK && free.len() >= BLOCK && isa::reads_faster_in_streams();
            keys.for_each(
                &task.entry,
                cache,
                task.heads.start,
                #[inline(always)]
                |nth, _, row| {
                    let (stream, turn) = (nth / (BLOCK / STREAMS), nth % (BLOCK / STREAMS));
                    let place = if in_streams { turn * STREAMS + stream } else { nth };
                    if let Some(wish) = free.get_mut(place) {
                        (*wish, added) = (wish_for(row), nth + 1);
                    }
                },
            );
            self.waiting.end += added;
        }
    }

    /// The task's rows of `q` or `out`.
    pub fn rows(&mut self, task: &Task, view: &View) {
        let rows = task.entry.rows_at(task.heads.start, task.rows.clone());
        for (wish, (_, at)) in self.list[self.waiting.end..].iter_mut().zip(rows) {
            let start = view.at(at).addr();
            *wish = [start, start + view.shape[3] * view.dtype.size()];
            self.waiting.end += 1;
        }
    }

    /// An even share for the first of `takers`.
    pub fn take(&mut self, takers: usize) -> &[Wish] {
        let start = self.waiting.start;
        self.waiting.start += self.waiting.len().div_ceil(takers);
        &self.list[start..self.waiting.start]
    }
}

#[inline(always)]
fn wish_for(row: &[u8]) -> Wish {
    [row.as_ptr().addr(), row.as_ptr().addr() + row.len()]
}
