//! Copies of the inputs that the kernel cannot read in place: those whose rows do not start at
//! multiples of 16 bytes, and those of another type than `out`.

use crate::cuda::convert::TensorCopy;
use crate::cuda::params::{Params, PortableBackward, View};
use crate::cuda::runtime::launch::Queue;
use crate::cuda::runtime::scratch::{Needs, Scratch};
use crate::error::Result;
use crate::problem::BackwardProblem;

/// Of Q, dO, K and V.
pub struct InputCopies([Option<TensorCopy>; 4]);

impl InputCopies {
    pub fn plan(problem: &BackwardProblem, params: &Params, needs: &mut Needs) -> Result<Self> {
        let forward = &problem.forward;
        let inputs = [&forward.q.values, &problem.grad_out, &forward.k.values, &forward.v.values];
        let mut copies = [const { None }; 4];
        for (copy, input) in copies.iter_mut().zip(inputs).filter(|(_, input)| !input.is_empty()) {
            let View { data, batch, head, row, dtype, .. } = View::new(input);
            if (data as i64 | batch | head | row) % 16 != 0 || dtype != params.out.dtype {
                *copy = Some(TensorCopy::plan(input.shape, params.out.dtype, None, needs)?);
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
        let packed = call.p.k_offsets.is_present();
        let Params { q, k, v, .. } = &mut call.p;
        let views = [(q, false), (&mut call.b.grad_out, false), (k, packed), (v, packed)];
        for ((view, is_packed), copy) in views.into_iter().zip(&self.0) {
            let Some(copy) = copy else { continue };
            let to = scratch.place(copy.view);
            // SAFETY: the caller's promise.
            unsafe { copy.launch(*view, to, queue) }?;
            *view = View { batch: if is_packed { to.row } else { to.batch }, ..to };
        }
        Ok(())
    }
}
