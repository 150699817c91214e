//! What a backward pass takes beside the forward call's arguments.

use pyo3::prelude::*;

use crate::abi;
use crate::call::Call;

/// The forward pass's results, their gradients, and the arrays that receive the others.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Gradients<'py> {
    out: Bound<'py, PyAny>,
    lse: Bound<'py, PyAny>,
    grad_out: Bound<'py, PyAny>,
    grad_lse: Option<Bound<'py, PyAny>>,
    query: Bound<'py, PyAny>,
    key: Bound<'py, PyAny>,
    value: Bound<'py, PyAny>,
    attn_mask: Option<Bound<'py, PyAny>>,
    sinks: Option<Bound<'py, PyAny>>,
    key_scores: Option<Bound<'py, PyAny>>,
}

impl Gradients<'_> {
    /// How many arrays it describes at most.
    pub const ARRAYS: usize = 10;

    /// Completes the forward call's `args`, and computes the gradients.
    pub fn compute(&self, mut call: Call, mut args: abi::AttentionArgs) -> PyResult<()> {
        let py = self.out.py();
        let (out, grad_out) =
            (call.read("out", &self.out)?, call.read("grad_out", &self.grad_out)?);
        (args.out, args.lse) = (call.rows("out", &out)?, call.input("lse", Some(&self.lse))?);
        let gradients = abi::GradientArgs {
            struct_size: size_of::<abi::GradientArgs>() as u32,
            flags: 0,
            grad_out: call.rows("grad_out", &grad_out)?,
            grad_lse: call.input("grad_lse", self.grad_lse.as_ref())?,
            grad_q: call.output("grad_q", Some(&self.query))?,
            grad_k: call.output("grad_k", Some(&self.key))?,
            grad_v: call.output("grad_v", Some(&self.value))?,
            grad_attn_mask: call.output("grad_attn_mask", self.attn_mask.as_ref())?,
            grad_sinks: call.output("grad_sinks", self.sinks.as_ref())?,
            grad_key_scores: call.output("grad_key_scores", self.key_scores.as_ref())?,
        };
        let backward = abi::library().attention_backward;
        // SAFETY: both structs point to the call's descriptors.
        unsafe { call.run(&call.context(py)?, py, |context| backward(context, &args, &gradients)) }
    }
}
