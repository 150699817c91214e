//! The gradients that are sums over what a tensor broadcasts along.

use super::prepass::clear;
use crate::cuda::params::{
    Backward, BroadcastSum, EVERY_ROW, F32, LineCounts, Params, SUM_THREADS, TERM_ROWS, View,
};
use crate::cuda::runtime::compiled::{FIND_ROW_SHARES, SUM_BROADCAST};
use crate::cuda::runtime::launch::{Queue, Shape, arg};
use crate::cuda::runtime::scratch::{Needs, Scratch};
use crate::error::Result;
use crate::problem::BackwardProblem;

/// A tensor with its shape. The data of one in scratch is an offset until [`Self::placed`].
#[derive(Clone, Copy)]
pub struct Shaped {
    pub view: View,
    pub shape: [usize; 4],
}

impl Shaped {
    pub fn new(view: &crate::view::View) -> Self {
        Self { view: View::new(view), shape: view.shape }
    }

    pub fn reserve(needs: &mut Needs, shape @ [batches, heads, rows, columns]: [usize; 4]) -> Self {
        let view = needs.reserve_rows([batches, heads, rows], 4 * columns);
        let vectorizable = columns.is_multiple_of(4).into();
        Self { view: View { column: 4, dtype: F32, vectorizable, ..view }, shape }
    }

    pub fn placed(&self, scratch: Scratch) -> Self {
        Self { view: scratch.place(self.view), ..*self }
    }

    /// Sums this over the dimensions in which `to` has a size of 1. `to` may have more columns.
    ///
    /// # Safety
    /// Both are f32 and in valid memory, and this one's rows are contiguous.
    pub unsafe fn sum_into(&self, to: &Self, queue: &Queue) -> Result<()> {
        let counts = |count: &dyn Fn(usize) -> usize| LineCounts {
            batches: count(0) as i32,
            heads: count(1) as i32,
            rows: count(2) as i32,
        };
        let summed = counts(&|dim| if to.shape[dim] == 1 { self.shape[dim] } else { 1 });
        let (columns, threads) = (self.shape[3], SUM_THREADS as usize);
        let lanes = if columns == 1 && summed.rows > 1 { threads } else { 1 };
        let elements = to.shape[..3].iter().product::<usize>() * columns;
        if elements == 0 {
            return Ok(());
        }
        let sum = BroadcastSum {
            from: self.view,
            to: to.view,
            kept: counts(&|dim| to.shape[dim]),
            summed,
            columns: columns as i32,
            lanes: lanes as i32,
        };
        let shape = Shape::new((elements * lanes).div_ceil(threads), threads, 0)?;
        // SAFETY: the caller's promise.
        unsafe { queue.launch(SUM_BROADCAST, shape, &[arg(&sum)]) }
    }
}

/// The gradients that need only the row terms: the sinks', and that of a mask with one column.
pub struct RowSums {
    /// Each row's share in scratch, and the gradient that the shares add up to.
    sums: [Option<(Shaped, Shaped)>; 2],
}

impl RowSums {
    pub fn plan(problem: &BackwardProblem, needs: &mut Needs) -> Self {
        let [batches, heads, rows, _] = problem.forward.out.shape;
        let sinks = problem.grad_sinks.map(|sinks| sinks.permuted([1, 0, 2, 3]));
        let mask = problem.grad_mask.filter(|mask| mask.shape[3] == 1);
        let mut with_shares =
            |to| (Shaped::reserve(needs, [batches, heads, rows, 1]), Shaped::new(&to));
        Self { sums: [sinks, mask].map(|to| to.map(&mut with_shares)) }
    }

    /// # Safety
    /// This plan was made for these parameters, and their row terms are final.
    pub unsafe fn launch(
        &self,
        params: &Params,
        backward: &Backward,
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        let sums = self.sums.map(|sum| sum.map(|(shares, to)| (shares.placed(scratch), to)));
        let Some((first, _)) = sums.iter().flatten().next() else { return Ok(()) };
        let [of_sinks, of_mask] = sums.map(|sum| sum.map_or_else(View::default, |sum| sum.0.view));
        let tiles = first.shape[0] * first.shape[1] * backward.terms.tiles as usize;
        let shape = Shape::new(tiles, TERM_ROWS as usize, 0)?;
        let arguments = [arg(params), arg(backward), arg(&of_sinks), arg(&of_mask)];
        // SAFETY: the caller's promise.
        unsafe {
            for (shares, _) in sums.iter().flatten().filter(|_| params.q_offsets.is_present()) {
                clear(shares, EVERY_ROW, params, queue)?;
            }
            queue.launch(FIND_ROW_SHARES, shape, &arguments)?;
            sums.iter().flatten().try_for_each(|(shares, to)| shares.sum_into(to, queue))
        }
    }
}
