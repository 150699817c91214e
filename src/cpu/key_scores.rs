//! The dynamic mask's score of each token, from its values.

use super::workers_for;
use crate::addends;
use crate::arena::Arena;
use crate::error::Result;
use crate::host::Host;
use crate::problem::KeyScoresProblem;
use crate::simd::{Vector, rows, vectorized};

const TOKENS_PER_TASK: usize = 16;

pub fn key_scores<V: Vector>(host: &mut Host, problem: &KeyScoresProblem) -> Result<()> {
    let KeyScoresProblem { v, dt_weight, dt_bias, a, out, .. } = problem;
    let [batch, heads, tokens, size] = v.shape;
    let workers = workers_for(
        (batch * heads * tokens * size).saturating_mul(4 * heads),
        host.threads.count(),
    );
    // A token's values, each head padded to whole vectors. The weights are padded to match.
    let head_vectors = size.div_ceil(V::LANES);
    let vectors = heads * head_vectors;
    let lens = [heads.saturating_mul(vectors), workers * vectors];
    let bytes = Arena::measure(|arena| lens.map(|len| arena.take::<V>(len)));
    let mut arena = Arena::new(host.scratch.get(bytes, None)?);
    let (weights, buffers) = (arena.take::<V>(lens[0]), arena.share::<V>(lens[1]));
    let padded = &mut *weights;
    padded.fill(V::zero());
    let by_head = dt_weight.split_columns(size);
    vectorized!(V, {
        for (i, part) in padded.chunks_mut(head_vectors).enumerate() {
            addends::span(&by_head, [0, i / heads, i % heads], 0..size, part);
        }
    });

    let (weights, tasks_per_sequence) = (&*weights, tokens.div_ceil(TOKENS_PER_TASK));
    host.threads.for_each(workers, batch * tasks_per_sequence, &|worker, task| {
        // SAFETY: no two tasks that run at once have the same worker.
        let values = unsafe { buffers.chunk(worker, vectors) };
        let (sequence, first) =
            (task / tasks_per_sequence, task % tasks_per_sequence * TOKENS_PER_TASK);
        vectorized!(V, {
            for token in (first..tokens).take(TOKENS_PER_TASK) {
                for (head, values) in values.chunks_mut(head_vectors).enumerate() {
                    rows::widen(v.dtype, v.row([sequence, head, token]), values);
                }
                for (head, weights) in weights.chunks(vectors).enumerate() {
                    let mut products = V::zero();
                    for (&weight, &value) in weights.iter().zip(&*values) {
                        products = weight.mul_add(value, products);
                    }
                    let dt =
                        products.sum() + dt_bias.as_ref().map_or(0.0, |bias| bias.float([head]));
                    let softplus = dt.max(0.0) + (-dt.abs()).exp().ln_1p();
                    let score = (a.float([head]) * softplus).exp();
                    // SAFETY: the token is this task's alone.
                    unsafe { out.row_mut([sequence, head, token]) }
                        .copy_from_slice(&score.to_ne_bytes());
                }
            }
        })
    })
}
