//! Merges finished results by their log-sum-exp.

use super::softmax::SoftmaxState;
use super::workers_for;
use crate::arena::Arena;
use crate::error::Result;
use crate::host::Host;
use crate::problem::MergeProblem;
use crate::simd::{Vector, rows, vectorized};

pub fn merge<V: Vector>(host: &mut Host, problem: &MergeProblem) -> Result<()> {
    let [batch, heads, tokens, size] = problem.out.shape;
    let work = (batch * heads * tokens * size).saturating_mul(8 * problem.parts().len());
    let (workers, vectors) = (workers_for(work, host.threads.count()), size.div_ceil(V::LANES));
    let bytes = Arena::measure(|arena| arena.take::<V>(workers * 2 * vectors));
    let buffers = Arena::new(host.scratch.get(bytes, None)?).share::<V>(workers * 2 * vectors);

    let unit = SoftmaxState::unit_for(problem.parts().len(), 1.0);
    host.threads.for_each(workers, batch * heads, &|worker, task| {
        // SAFETY: no two tasks that run at once have the same worker.
        let (values, part_values) =
            unsafe { buffers.chunk(worker, 2 * vectors) }.split_at_mut(vectors);
        vectorized!(V, {
            for token in 0..tokens {
                let at = [task / heads, task % heads, token];
                let mut state = SoftmaxState { unit, ..SoftmaxState::NONE };
                for (part, lse) in problem.parts() {
                    rows::widen(part.dtype, part.row(at), part_values);
                    state.absorb(values, SoftmaxState::of_logit(lse.float(at)), part_values);
                }
                // SAFETY: the head is this task's alone.
                unsafe { state.finish(values, &problem.out, problem.lse.as_ref(), at) };
            }
        })
    })
}
