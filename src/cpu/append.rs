//! Writes new tokens into a cache.

use super::workers_for;
use crate::arena::Arena;
use crate::error::Result;
use crate::host::Host;
use crate::problem::{AppendProblem, Quantize, Transfer};
use crate::simd::blocks::{self, with_block_format};
use crate::simd::{Vector, floats, rows, vectorized};

pub fn append<V: Vector>(host: &mut Host, problem: &AppendProblem) -> Result<()> {
    let [batch, heads, tokens, _] = problem.key.tokens.shape;
    let row_sizes = || problem.transfers().map(|transfer| transfer.tokens.shape[3]);
    // Moving an element takes about as long as eight multiply-adds.
    let work = (batch * heads * tokens).saturating_mul(8 * row_sizes().sum::<usize>());
    // Threads split the heads, so that tokens with the same slot are written in their order.
    let workers = workers_for(work, host.threads.count()).min(heads);
    let quantized = problem.transfers().filter(|transfer| transfer.quantize.is_some());
    let vectors =
        quantized.map(|transfer| transfer.tokens.shape[3].div_ceil(V::LANES)).max().unwrap_or(0);
    let bytes = Arena::measure(|arena| arena.take::<V>(workers * vectors));
    let widened = Arena::new(host.scratch.get(bytes, None)?).share::<V>(workers * vectors);

    host.threads.for_each(workers, workers, &|worker, task| {
        // SAFETY: no two tasks that run at once have the same worker.
        let widened = unsafe { widened.chunk(worker, vectors) };
        for sequence in 0..problem.batch.size {
            let (batch, tokens) = problem.batch.tokens_of(sequence);
            for (nth, token) in tokens.enumerate() {
                let Some((page, slot)) = problem.destination(sequence, nth) else { continue };
                for transfer in problem.transfers().filter(|transfer| !transfer.tokens.is_empty()) {
                    for head in task * heads / workers..(task + 1) * heads / workers {
                        // SAFETY: the head is this task's alone.
                        unsafe {
                            write_row(transfer, [batch, head, token], [page, head, slot], widened)
                        };
                    }
                }
            }
        }
    })
}

/// # Safety
/// No other thread uses row `to` of the cache or of its scales.
#[inline(always)]
unsafe fn write_row<V: Vector>(
    transfer: &Transfer,
    from: [usize; 3],
    to: [usize; 3],
    widened: &mut [V],
) {
    let Transfer { tokens, cache, quantize } = transfer;
    // SAFETY: the caller's promise.
    let (token, slot) = (tokens.row(from), unsafe { cache.row_mut(to) });
    let Some(quantize) = quantize else { return slot.copy_from_slice(token) };
    vectorized!(V, {
        rows::widen(tokens.dtype, token, widened);
        let values = &floats(widened)[..tokens.shape[3]];
        let scale = match quantize {
            Quantize::Blocks => {
                return with_block_format!(cache.dtype, F => blocks::encode_row::<F>(values, slot));
            }
            Quantize::Fixed(scales) => scales.float(to),
            Quantize::PerToken(scales) => {
                let scale = rows::symmetric_scale(cache.dtype, values);
                // SAFETY: the caller's promise.
                unsafe { scales.row_mut(to) }.copy_from_slice(&scale.to_ne_bytes());
                scale
            }
        };
        rows::quantize(cache.dtype, values, scale, slot);
    })
}
