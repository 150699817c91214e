//! Runs a backward pass: scratch, the zeros that no cell writes, the cells, and the sinks' sums.

use std::ops::Range;

use super::output::{self, CellOutput};
use super::schedule::{Cell, Chains, Grid};
use super::softmax::RowTerms;
use super::{Backward, Sums};
use crate::arena::{Arena, Shared};
use crate::cpu::sequence::Sequence;
use crate::cpu::{Cpu, workers_for};
use crate::error::Result;
use crate::host::Host;
use crate::problem::BackwardProblem;

/// Short heads go to a thread in runs of about this many pairs of a row and a key. Threads that took
/// neighbours would prefetch each other's gradients.
const PAIRS_PER_TASK: usize = 1 << 14;

pub struct Driver<'a> {
    backward: Backward<'a>,
    chains: Chains<'a>,
    workers: usize,
    worker_bytes: usize,
    /// The heads that have running sums at once, and the most rows and keys of one.
    slots: usize,
    rows: usize,
    keys: usize,
}

/// The scratch that threads share: [`Sums`] for each slot, and each worker's memory.
struct Buffers<'a> {
    terms: Shared<'a, RowTerms>,
    grad_q: Shared<'a, f32>,
    grad_kv: Shared<'a, f32>,
    /// For each query head of each sequence, rather than for each slot.
    grad_sinks: Shared<'a, f64>,
    workers: Shared<'a, u8>,
}

impl<'a> Driver<'a> {
    pub fn new(cpu: &Cpu, problem: &'a BackwardProblem) -> Result<Self> {
        let (backward, forward) =
            (Backward::new(problem, cpu.target, cpu.operations.backward)?, &*problem.forward);
        let chains = Chains::new(problem, backward.top_k_keys > 0);
        let (mut rows, mut keys, mut pairs) = (0, 0, 0usize);
        for sequence in (0..forward.batch.size).map(|index| Sequence::new(forward, index)) {
            (rows, keys) = (sequence.rows().max(rows), sequence.keys().len().max(keys));
            pairs = pairs.saturating_add(sequence.rows().saturating_mul(sequence.keys().len()));
        }
        let per_pair = forward.kv_heads * (3 * forward.head_size + 2 * forward.value_size);
        let workers = workers_for(pairs.saturating_mul(per_pair), cpu.host.threads.count());
        Ok(Self {
            chains,
            workers,
            worker_bytes: backward.worker_bytes()?,
            slots: workers.min(chains.count()),
            rows: rows.next_multiple_of(backward.lanes),
            keys,
            backward,
        })
    }

    pub fn scratch_bytes(&self) -> usize {
        Arena::measure(|arena| self.buffers(arena))
    }

    pub fn run(&self, Host { scratch, threads, .. }: &mut Host) -> Result<()> {
        let (problem, chains) = (self.backward.problem, &self.chains);
        let memory = scratch.get(self.scratch_bytes(), problem.forward.workspace.as_ref())?;
        let (order, buffers) = self.buffers(&mut Arena::new(memory));
        output::clear(problem, threads)?;
        if problem.forward.is_empty() {
            return Ok(());
        }
        let whole = chains.sort(self.workers, order);
        let (whole, cut) = order.split_at(whole);
        let pairs = self.rows.saturating_mul(self.keys).max(1);
        let per_task = (PAIRS_PER_TASK / pairs).min(whole.len() / (4 * self.slots)).max(1);
        threads.for_each(self.slots, whole.len().div_ceil(per_task), &|worker, task| {
            let cell = |index, link, half| {
                Some(chains.cell([*whole.get(index)?, link, half], Grid::WHOLE, 0, 0))
            };
            let own = task * per_task..(task + 1) * per_task;
            for index in own.clone() {
                let next =
                    if index + 1 < own.end { index + 1 } else { (task + self.slots) * per_task };
                let (next, halves) = (cell(next, 0, 0), chains.halves(whole[index]));
                let parts = (0..chains.links() * halves).map(|part| (part / halves, part % halves));
                // SAFETY: the chain is this task's alone, and the slot is its worker's.
                unsafe {
                    for cell in parts.filter_map(|(link, half)| cell(index, link, half)) {
                        self.run_cell((&cell, next.as_ref()), worker, worker, &buffers);
                    }
                    self.join_halves(whole[index], worker, [0, 1], &buffers);
                }
            }
        })?;
        for cut in cut.chunks(self.slots) {
            for link in 0..chains.links() {
                let grid = chains.grid(cut, link, self.workers);
                for wave in 0..grid.waves() {
                    let bands = grid.bands_in(wave);
                    let places = cut.len() * self.halves();
                    threads.for_each(self.workers, places * bands.len(), &|worker, index| {
                        let (slot, half) = (index % cut.len(), index % places / cut.len());
                        if half < chains.halves(cut[slot]) {
                            let band = bands.start + index / places;
                            let cell = chains.cell([cut[slot], link, half], grid, band, wave);
                            // SAFETY: each chain has its slot. A wave's cells of one head share no
                            // row, and those of one half no key.
                            unsafe { self.run_cell((&cell, None), slot, worker, &buffers) };
                        }
                    })?;
                }
            }
            let parts = if chains.can_halve { self.workers } else { 0 };
            threads.for_each(self.workers, cut.len() * parts, &|_, index| {
                let (slot, part) = (index / parts, index % parts);
                // SAFETY: the cells are done, and each part has keys of its own.
                unsafe { self.join_halves(cut[slot], slot, [part, parts], &buffers) };
            })?;
        }
        // SAFETY: the threads are done.
        unsafe { output::write_sinks(problem, buffers.grad_sinks.finish()) };
        Ok(())
    }

    /// Room for the order of the chains, and the rest.
    #[inline(never)]
    fn buffers<'s>(&self, arena: &mut Arena<'s>) -> (&'s mut [usize], Buffers<'s>) {
        let (backward, problem) = (&self.backward, self.backward.problem);
        let (rows, keys) =
            (self.slots.saturating_mul(self.rows), self.slots * self.halves() * self.keys);
        let buffers = Buffers {
            terms: arena.share(rows),
            grad_q: arena
                .share((rows / backward.lanes).saturating_mul(backward.sums_per_micropanel())),
            grad_kv: arena.share(keys * backward.sums_per_key()),
            grad_sinks: arena.share(problem.forward.batch.size * problem.forward.q_heads),
            workers: arena.share(self.workers.saturating_mul(self.worker_bytes)),
        };
        (arena.take(self.chains.count()), buffers)
    }

    /// The most that a head has.
    fn halves(&self) -> usize {
        1 + usize::from(self.chains.can_halve)
    }

    /// Where a half's dK and dV are, for a cell's keys.
    fn key_sums(&self, cell: &Cell, slot: usize, half: usize) -> Range<usize> {
        let first = (slot * self.halves() + half) * self.keys + cell.keys.start
            - cell.sequence.keys().start;
        first * self.backward.sums_per_key()
            ..(first + cell.keys.len()) * self.backward.sums_per_key()
    }

    /// If the chain's head is in halves, adds up and writes one of so many parts of its dK and dV.
    ///
    /// # Safety
    /// The head's cells are done, and no other thread has this part or another head in this slot.
    #[inline(never)]
    unsafe fn join_halves(
        &self,
        chain: usize,
        slot: usize,
        [part, parts]: [usize; 2],
        buffers: &Buffers,
    ) {
        if self.chains.halves(chain) == 1 {
            return;
        }
        let Backward { problem, vectors, key_vectors, lanes, .. } = self.backward;
        let cell = &self.chains.cell([chain, 0, 0], Grid { bands: 1, columns: parts }, 0, part);
        // SAFETY: the caller's promise.
        unsafe {
            let [sums, others] =
                [0, 1].map(|half| buffers.grad_kv.part(self.key_sums(cell, slot, half)));
            sums.iter_mut().zip(others).for_each(|(sum, other)| *sum += *other);
            CellOutput::new(problem, cell, vectors).write_keys(
                sums,
                self.backward.sums_per_key(),
                key_vectors * lanes,
            );
        }
    }

    /// `next` is the cell that the worker will probably run afterwards.
    ///
    /// # Safety
    /// No other thread has this worker, another head of the cell's chain, another head in this
    /// slot, or a cell of this head with any of its rows, or in its half its keys or its column.
    #[inline(never)]
    unsafe fn run_cell(
        &self,
        (cell, next): (&Cell, Option<&Cell>),
        slot: usize,
        worker: usize,
        buffers: &Buffers,
    ) {
        let (backward, problem, sequence) = (&self.backward, self.backward.problem, &cell.sequence);
        let rows = slot * self.rows + cell.rows.start..slot * self.rows + cell.rows.end;
        let row = |row: usize| row.div_ceil(backward.lanes) * backward.sums_per_micropanel();
        let sinks = sequence.index * problem.forward.q_heads + cell.head * sequence.group;
        let has_sinks = cell.starts_rows && problem.grad_sinks.is_some();
        let sinks = sinks..sinks + if has_sinks { sequence.group } else { 0 };
        // SAFETY: the caller's promise.
        unsafe {
            let sums = Sums {
                terms: buffers.terms.part(rows.clone()),
                grad_q: buffers.grad_q.part(row(rows.start)..row(rows.end)),
                grad_kv: buffers.grad_kv.part(self.key_sums(cell, slot, cell.half)),
                grad_sinks: buffers.grad_sinks.part(sinks),
            };
            if cell.starts_keys {
                sums.grad_sinks.fill(0.0);
            }
            let memory = buffers.workers.chunk(worker, self.worker_bytes);
            let output = CellOutput::new(problem, cell, backward.vectors);
            backward.for_sequence(sequence).run(cell, next, sums, output, memory);
        }
    }
}
