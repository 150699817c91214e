//! All that the backward kernel writes to the caller's tensors.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::runs::Runs;
use super::schedule::Cell;
use super::vectors::Vectors;
use crate::cpu::keys::Keys;
use crate::cpu::sequence::Sequence;
use crate::cpu::workers_for;
use crate::error::Result;
use crate::problem::BackwardProblem;
use crate::threads::Threads;

/// The sole right to write what belongs to one cell's rows and keys.
pub struct CellOutput<'a> {
    problem: &'a BackwardProblem<'a>,
    cell: &'a Cell<'a>,
    vectors: &'a dyn Vectors,
}

impl<'a> CellOutput<'a> {
    /// # Safety
    /// No other thread writes for any of these rows or keys, or has another head of its chain.
    pub unsafe fn new(
        problem: &'a BackwardProblem,
        cell: &'a Cell,
        vectors: &'a dyn Vectors,
    ) -> Self {
        Self { problem, cell, vectors }
    }

    pub fn reborrow(&mut self) -> CellOutput<'_> {
        Self { ..*self }
    }

    /// Takes a run of dS·K for each row, which lacks the scale.
    #[inline(never)]
    pub fn write_queries(&mut self, rows: Range<usize>, sums: &Runs) {
        let Self { problem, cell, vectors } = *self;
        assert!(cell.rows.start <= rows.start && rows.end <= cell.rows.end);
        for (nth, (_, at)) in cell.sequence.rows_at(cell.head, rows).enumerate() {
            // SAFETY: the row is the cell's.
            let to = unsafe { problem.grad_q.row_mut(at) };
            vectors.store(problem.grad_q.dtype, sums.at([nth, 0]), problem.forward.scale, to);
        }
    }

    /// Takes `per_key` floats for each of the cell's keys: dK, and from `first_value` on dV.
    #[inline(never)]
    pub fn write_keys(&mut self, sums: &[f32], per_key: usize, first_value: usize) {
        let Self { problem, cell, vectors } = *self;
        // Without pages, a sequence's keys are in neighbouring slots.
        let (batch, first) = problem.forward.batch.locate(cell.sequence.index, cell.keys.start);
        for (view, start) in [(&problem.grad_k, 0), (&problem.grad_v, first_value)] {
            for (slot, sums) in (first..first + cell.keys.len()).zip(sums.chunks(per_key)) {
                // SAFETY: the key is the cell's.
                let to = unsafe { view.run_mut([batch, cell.head, slot, 0], view.shape[3]) };
                vectors.store(view.dtype, &sums[start..], 1.0, to);
            }
        }
    }

    /// Whether all the cell's rows add to one row of the mask's gradient.
    fn shares_mask_row(&self) -> bool {
        let same = |[_, heads, tokens, _]: [usize; 4]| {
            tokens == 1 && (heads == 1 || self.cell.sequence.group == 1)
        };
        self.problem.grad_mask.is_some_and(|mask| same(mask.shape))
    }

    /// Adds to the gradients of the mask and the key scores, which are sums of those of the logits.
    /// `logits` has those of `rows` for each of `keys`, `stride` apart.
    #[inline(never)]
    pub fn add_biases(&mut self, rows: Range<usize>, keys: &Keys, logits: &[f32], stride: usize) {
        let Self { problem, cell: Cell { sequence, head, .. }, .. } = *self;
        let span = keys.position(0)..keys.position(keys.len() - 1) + 1;
        let owns = |own: &Range<usize>, part: &Range<usize>| {
            own.start <= part.start && part.end <= own.end
        };
        assert!(owns(&self.cell.rows, &rows) && owns(&self.cell.keys, &span));
        let sum_of = |nth: usize| sum(&logits[nth * stride..][..rows.len()]);
        if let Some(scores) = &problem.grad_key_scores {
            for nth in 0..keys.len() {
                // SAFETY: the key is the cell's.
                let total = unsafe { scores.row_mut([sequence.index, *head, keys.position(nth)]) };
                cast_slice_mut::<u8, f32>(total)[0] += sum_of(nth);
            }
        }
        let Some(mask) = &problem.grad_mask else { return };
        let (first, count, step) =
            if mask.shape[3] == 1 { (0, 1, 0) } else { (span.start, span.len(), 1) };
        let shared = self.shares_mask_row();
        for (row, (_, [batch, q_head, token])) in sequence.rows_at(*head, rows.clone()).enumerate()
        {
            // SAFETY: the keys are the cell's, and a mask of one column keeps the head in one cell.
            let totals = unsafe { mask.run_mut([batch, q_head, token, first], count) };
            let totals: &mut [f32] = cast_slice_mut(totals);
            for nth in 0..keys.len() {
                totals[(keys.position(nth) - first) * step] +=
                    if shared { sum_of(nth) } else { logits[nth * stride + row] };
            }
            if shared {
                break;
            }
        }
    }
}

/// In several chains, so that it vectorises.
fn sum(values: &[f32]) -> f32 {
    let (mut chains, (eights, rest)) = ([0.0; 8], values.as_chunks::<8>());
    for eight in eights {
        chains = std::array::from_fn(|i| chains[i] + eight[i]);
    }
    chains.iter().chain(rest).sum()
}

/// Zeroes the gradients that cells add to, and those in which they may leave out rows.
pub fn clear(problem: &BackwardProblem, threads: &mut Threads) -> Result<()> {
    let (forward, batch) = (&*problem.forward, &problem.forward.batch);
    let skips_keys = forward.is_empty()
        || (0..batch.size).any(|index| Sequence::new(forward, index).keys().len() < batch.slots);
    let views = [
        batch.q_offsets.and(Some(problem.grad_q)),
        skips_keys.then_some(problem.grad_k),
        skips_keys.then_some(problem.grad_v),
        problem.grad_mask,
        problem.grad_sinks,
        problem.grad_key_scores,
    ];
    for view in views.iter().flatten().filter(|view| !view.is_empty()) {
        let [batches, heads, rows, _] = view.shape;
        let workers = workers_for(view.shape.iter().product(), threads.count());
        threads.for_each(workers, batches * heads, &|_, index| {
            for row in 0..rows {
                // SAFETY: each head has one task.
                unsafe { view.row_mut([index / heads, index % heads, row]) }.fill(0);
            }
        })?;
    }
    Ok(())
}

/// Adds up each query head's `sums` over the sequences.
///
/// # Safety
/// No other thread writes the sinks' gradient.
pub unsafe fn write_sinks(problem: &BackwardProblem, sums: &[f64]) {
    let Some(sinks) = &problem.grad_sinks else { return };
    let heads = problem.forward.q_heads;
    for head in 0..heads {
        let total = sums[head..].iter().step_by(heads).sum::<f64>() as f32;
        // SAFETY: the caller's promise.
        unsafe { sinks.row_mut([head, 0, 0]) }.copy_from_slice(&total.to_ne_bytes());
    }
}
