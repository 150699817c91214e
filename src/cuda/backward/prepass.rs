//! What comes before the backward kernels: the row terms, and zeros for what no kernel writes.

use super::sums::Shaped;
use crate::cuda::params::{
    Backward, CLEAR_THREADS, Clear, EVERY_ROW, MOST_TERM_THREADS, Params, RowTerms, TERM_ROWS,
    UNOWNED_KEYS, UNOWNED_QUERIES, View,
};
use crate::cuda::runtime::compiled::{CLEAR_GRADIENT, FIND_ROW_TERMS};
use crate::cuda::runtime::device::Device;
use crate::cuda::runtime::launch::{Queue, Shape, arg};
use crate::cuda::runtime::scratch::{Needs, Scratch};
use crate::error::{Result, error};
use crate::problem::BackwardProblem;

/// Enough thread blocks to fill any chip.
const FULL_GRID: usize = 2048;

/// Its views hold offsets into the scratch in place of addresses.
pub struct Terms {
    terms: RowTerms,
    shape: Shape,
}

impl Terms {
    pub fn plan(params: &Params, device: &Device, needs: &mut Needs) -> Result<Self> {
        let tiles = params.tiles(1, TERM_ROWS as usize);
        let heads = [params.query_batches(), (params.kv_heads * params.group) as usize, 1];
        let rows = heads[0] * heads[1] * tiles * TERM_ROWS as usize;
        if rows.max(params.keys as usize) >= 1 << 30 {
            return Err(error!(
                Unsupported,
                "the backward pass has {rows} padded rows and {} keys; expected fewer than 2^30 of \
                 each on CUDA",
                params.keys
            ));
        }
        let mut reserve = |words: usize| needs.reserve_rows(heads, 4 * words);
        let [log_sums, deltas, shifts] = [(); 3].map(|()| reserve(tiles * TERM_ROWS as usize));
        let marks = reserve(tiles);
        let redo_flags = needs.reserve(4 * (1 + params.all_heads()));
        let terms = RowTerms { log_sums, deltas, shifts, marks, tiles: tiles as i32, redo_flags };
        let blocks = heads[0] * heads[1] * tiles;
        // With a multiprocessor to itself, a block is quickest if no thread has to loop.
        let threads = MOST_TERM_THREADS as usize / if blocks <= device.sm_count { 1 } else { 2 };
        let shape = Shape::new(blocks, threads, 0)?;
        Ok(Self { terms, shape })
    }

    pub fn placed(&self, scratch: Scratch) -> RowTerms {
        let RowTerms { log_sums, deltas, shifts, marks, tiles, redo_flags } = self.terms;
        let [log_sums, deltas, shifts, marks] =
            [log_sums, deltas, shifts, marks].map(|view| scratch.place(view));
        RowTerms { log_sums, deltas, shifts, marks, tiles, redo_flags: scratch.bytes + redo_flags }
    }

    /// # Safety
    /// This plan was made for `params`, and `backward` has its terms.
    pub unsafe fn launch(&self, params: &Params, backward: &Backward, queue: &Queue) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { queue.launch(FIND_ROW_TERMS, self.shape, &[arg(params), arg(backward)]) }
    }
}

/// Zeroes the rows of dQ, dK and dV that belong to no sequence, or all the gradients of a call in
/// which no row has a key.
///
/// # Safety
/// `params` are those of the problem.
pub unsafe fn clear_unwritten(
    problem: &BackwardProblem,
    params: &Params,
    has_work: bool,
    queue: &Queue,
) -> Result<()> {
    let has_spare_slots = params.kv_lens.is_present()
        || params.k_offsets.is_present()
        || (params.keys as usize) < problem.forward.batch.slots;
    let unless_idle = |which: Option<i32>| if has_work { which } else { Some(EVERY_ROW) };
    let queries = unless_idle(params.q_offsets.is_present().then_some(UNOWNED_QUERIES));
    let keys = unless_idle(has_spare_slots.then_some(UNOWNED_KEYS));
    for (gradient, which) in [
        (Some(&problem.grad_q), queries),
        (Some(&problem.grad_k), keys),
        (Some(&problem.grad_v), keys),
        (problem.grad_mask.as_ref(), Some(EVERY_ROW)),
        (problem.grad_sinks.as_ref(), unless_idle(None)),
        (problem.grad_key_scores.as_ref(), Some(EVERY_ROW)),
    ] {
        if let (Some(gradient), Some(which)) = (gradient.filter(|view| !view.is_empty()), which) {
            // SAFETY: the problem is validated.
            unsafe { clear(&Shaped::new(gradient), which, params, queue) }?;
        }
    }
    Ok(())
}

/// # Safety
/// `gradient` may be written, and is indexed as `which` says.
pub unsafe fn clear(gradient: &Shaped, which: i32, params: &Params, queue: &Queue) -> Result<()> {
    let [batches, heads, rows, columns] = gradient.shape;
    let is_packed =
        which == UNOWNED_QUERIES || (which == UNOWNED_KEYS && params.k_offsets.is_present());
    let runs = if is_packed { params.batch as usize + 1 } else { batches };
    let (view, row_bytes) = (gradient.view, columns * gradient.view.element_size());
    let pieces = heads * rows * row_bytes.div_ceil(16);
    let parts = pieces.div_ceil(CLEAR_THREADS as usize).min((FULL_GRID / runs).max(16));
    let pass = Clear {
        gradient: View { batch: if is_packed { 0 } else { view.batch }, ..view },
        row_bytes: row_bytes as i64,
        heads: heads as i32,
        rows: rows as i32,
        which,
        parts: parts as i32,
    };
    let shape = Shape::new(runs * parts, CLEAR_THREADS as usize, 0)?;
    // SAFETY: the caller's promise.
    unsafe { queue.launch(CLEAR_GRADIENT, shape, &[arg(params), arg(&pass)]) }
}
