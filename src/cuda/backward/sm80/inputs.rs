//! Copies of the inputs that the kernel cannot read in place: those whose rows are not whole,
//! aligned pieces of 16 bytes, and those of another type than `out`.

use crate::cuda::backward::prepass::clear;
use crate::cuda::backward::sums::Shaped;
use crate::cuda::convert::TensorCopy;
use crate::cuda::params::{EVERY_ROW, Params, PortableBackward, View};
use crate::cuda::runtime::launch::Queue;
use crate::cuda::runtime::scratch::{Needs, Scratch};
use crate::error::Result;
use crate::problem::BackwardProblem;

/// Of Q, dO, K and V, each with its shape.
pub struct InputCopies([Option<(TensorCopy, [usize; 4])>; 4]);

impl InputCopies {
    pub fn plan(problem: &BackwardProblem, params: &Params, needs: &mut Needs) -> Result<Self> {
        let (forward, dtype) = (&problem.forward, params.out.dtype);
        let inputs = [&forward.q.values, &problem.grad_out, &forward.k.values, &forward.v.values];
        let mut copies = [const { None }; 4];
        for (copy, input) in copies.iter_mut().zip(inputs).filter(|(_, input)| !input.is_empty()) {
            let view = View::new(input);
            if view.vectorizable == 0 || view.dtype != dtype {
                *copy = Some((TensorCopy::plan(input.shape, dtype, None, needs)?, input.shape));
            }
        }
        Ok(Self(copies))
    }

    pub fn any(&self) -> bool {
        self.0.iter().any(Option::is_some)
    }

    /// Makes the copies, and points `call` at them.
    ///
    /// # Safety
    /// This plan was made for `call`, and `scratch` meets its needs.
    pub unsafe fn launch(
        &self,
        call: &mut PortableBackward,
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        let (params, packed) = (call.p, call.p.k_offsets.is_present());
        let Params { q, k, v, .. } = &mut call.p;
        let views = [(q, false), (&mut call.b.grad_out, false), (k, packed), (v, packed)];
        for ((view, is_packed), copy) in views.into_iter().zip(&self.0) {
            let Some((copy, mut shape)) = copy.as_ref().map(|(copy, shape)| (copy, *shape)) else {
                continue;
            };
            let to = scratch.place(copy.view);
            // SAFETY: the caller's promise; the copy's rows are padded to whole pieces.
            unsafe {
                if to.vectorizable == 0 {
                    shape[3] = shape[3].next_multiple_of(16 / to.element_size());
                    let padded = Shaped { view: View { vectorizable: 1, ..to }, shape };
                    clear(&padded, EVERY_ROW, &params, queue)?;
                }
                copy.launch(*view, to, queue)?;
            }
            *view = View { batch: if is_packed { to.row } else { to.batch }, ..to };
        }
        Ok(())
    }
}
