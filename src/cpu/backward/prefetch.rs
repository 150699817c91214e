//! What a worker prefetches under the products of each block. Reading and writing the tensors does
//! little but wait for memory, which is most of a short sequence's time.

use super::Worker;
use super::mainloop::Chunk;
use crate::arena::Arena;
use crate::cpu::keys::Keys;
use crate::cpu::prefill::prefetch::PrefetchQueue;
use crate::cpu::sequence::Task;
use crate::simd::prefetch::PrefetchRange;

pub struct Prefetches<'a> {
    queue: PrefetchQueue<'a>,
    /// The products that the block has left, at most.
    products: usize,
}

impl<'a> Prefetches<'a> {
    pub fn new(rows: usize, arena: &mut Arena<'a>) -> Self {
        Self { queue: PrefetchQueue::new(2 * rows, false, arena), products: 0 }
    }

    /// One product's share.
    #[inline(never)]
    pub fn take(&mut self) -> &[PrefetchRange] {
        self.products = self.products.saturating_sub(1);
        self.queue.take(self.products + 1)
    }
}

impl Worker<'_, '_> {
    /// Plans for the `nth` of a chunk's blocks, which has these keys and is followed by those.
    #[inline(never)]
    pub(super) fn plan_prefetches(
        &mut self,
        &Chunk { task, next, .. }: &Chunk,
        [nth, blocks]: [usize; 2],
        keys: &Keys,
        following: Option<Keys>,
    ) {
        let (problem, cell) = (self.backward.problem, self.cell);
        let Prefetches { queue, products } = &mut self.buffers.prefetches;
        *products = 5 * task.rows.len().div_ceil(self.backward.panel_rows);
        queue.clear();
        let share_of = |task: &Task| {
            let edge = |nth| task.rows.start + task.rows.len() * nth / blocks;
            edge(nth)..edge(nth + 1)
        };
        if let Some(following) = &following {
            queue.keys_and_values(task, following);
        }
        if let Some((next, first_keys)) = next {
            for view in [&problem.forward.out, &problem.grad_out, &problem.forward.q.values] {
                queue.rows(next, share_of(next), view);
            }
            if following.is_none() {
                queue.keys_and_values(next, first_keys);
            }
        }
        if cell.ends_rows {
            queue.rows(task, share_of(task), &problem.grad_q);
        }
        if cell.ends_keys && task.rows.end == cell.rows.end {
            for view in [&problem.grad_k, &problem.grad_v] {
                queue.keys(task, keys, view);
            }
        }
    }
}
