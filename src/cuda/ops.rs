//! The kernels around attention: the cache append, the merge and the key scores.

use super::params::{
    Append, KeyScores, MAX_PARTS, Merge, OP_THREADS, Parts, Rows, Transfer, View, page_size,
};
use super::runtime::compiled::{APPEND, KEY_SCORES, MERGE};
use super::runtime::launch::{Queue, Shape, arg};
use crate::error::Result;
use crate::problem::{self, AppendProblem, KeyScoresProblem, MergeProblem, Quantize};

const _: () = assert!(MAX_PARTS as usize == problem::MAX_MERGE_PARTS);

/// The kernels loop over what a grid of this size leaves.
const MAX_GRID: usize = 65_535;

pub fn append(problem: &AppendProblem, queue: &Queue) -> Result<()> {
    let batch = &problem.batch;
    let [batches, heads, tokens, _] = problem.key.tokens.shape;
    let params = Append {
        key: transfer(&problem.key),
        value: problem.value.as_ref().map(transfer).unwrap_or_default(),
        q_offsets: View::optional(batch.q_offsets.as_ref()),
        page_table: View::table(batch.page_table.as_ref()),
        start_positions: View::optional(problem.start_positions.as_ref()),
        indices: View::table(problem.indices.as_ref()),
        start_pos: problem.start_pos as i64,
        transfers: problem.transfers().count() as i32,
        batch: batch.size as i32,
        heads: heads as i32,
        tokens: tokens as i32,
        slots: batch.slots as i32,
        page_size: page_size(batch),
        pool_pages: batch.pages as i32,
    };
    let mut shape = Shape::new(tokens, OP_THREADS as usize, 0)?;
    shape.grid[1] = batches.min(MAX_GRID) as u32;
    // SAFETY: the problem is validated, and the kernel checks the positions.
    unsafe { queue.launch(APPEND, shape, &[arg(&params)]) }
}

pub fn merge(problem: &MergeProblem, queue: &Queue) -> Result<()> {
    let mut parts = Parts::default();
    for (i, (out, lse)) in problem.parts().iter().enumerate() {
        (parts.outs[i], parts.lses[i]) = (View::new(out), View::new(lse));
    }
    let (rows, shape) = warp_per_row(problem.out.shape)?;
    let params = Merge {
        out: View::new(&problem.out),
        lse: View::optional(problem.lse.as_ref()),
        rows,
        parts: problem.parts().len() as i32,
    };
    // SAFETY: the problem is validated.
    unsafe { queue.launch(MERGE, shape, &[arg(&params), arg(&parts)]) }
}

pub fn key_scores(problem: &KeyScoresProblem, queue: &Queue) -> Result<()> {
    let (rows, shape) = warp_per_row(problem.v.shape)?;
    let params = KeyScores {
        v: View::new(&problem.v),
        weights: View::table(Some(&problem.dt_weight)),
        bias: View::optional(problem.dt_bias.as_ref()),
        a: View::new(&problem.a),
        out: View::new(&problem.out),
        rows,
    };
    // SAFETY: the problem is validated.
    unsafe { queue.launch(KEY_SCORES, shape, &[arg(&params)]) }
}

fn transfer(transfer: &problem::Transfer) -> Transfer {
    let scales = match transfer.quantize {
        Some(Quantize::Fixed(scales) | Quantize::PerToken(scales)) => Some(scales),
        Some(Quantize::Blocks) | None => None,
    };
    let dim = transfer.tokens.shape[3];
    Transfer {
        tokens: View::new(&transfer.tokens),
        cache: View::new(&transfer.cache),
        scales: View::optional(scales.as_ref()),
        scales_are_written: matches!(transfer.quantize, Some(Quantize::PerToken(_))).into(),
        dim: dim as i32,
        row_bytes: (dim * transfer.cache.dtype.size()) as i64,
    }
}

fn warp_per_row([batch, heads, tokens, dim]: [usize; 4]) -> Result<(Rows, Shape)> {
    let count = batch * heads * tokens;
    let threads = OP_THREADS as usize;
    let rows =
        Rows { count: count as i64, heads: heads as i32, tokens: tokens as i32, dim: dim as i32 };
    Ok((rows, Shape::new(count.div_ceil(threads / 32).min(MAX_GRID), threads, 0)?))
}
