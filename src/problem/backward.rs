//! A validated backward pass.

use super::Validated;
use super::attention::AttentionProblem;
use super::check::Arg;
use super::overlap::require_apart;
use crate::dtype::DType;
use crate::error::{Result, error};
use crate::feature::{Feature, Features};
use crate::request::{Attention, Gradients, Precision};
use crate::tensor::{Device, Tensor, TensorMut};
use crate::view::View;

/// What has no gradient on any device.
const NOT_DIFFERENTIABLE: Features = Features::NONE.with(&[
    Feature::Pages,
    Feature::KeyLists,
    Feature::QuantizedQueries,
    Feature::QuantizedCache,
    Feature::BlockCache,
    Feature::ZeroPoints,
]);

/// Each gradient is indexed as the tensor that it is named for, and has contiguous rows if that has.
#[derive(Debug)]
pub struct BackwardProblem<'a> {
    /// Exact, on float tensors without pages. Its `out` and `lse` are only read.
    pub forward: Validated<AttentionProblem<'a>>,
    pub lse: View<'a>,
    pub grad_out: View<'a>,
    pub grad_lse: Option<View<'a>>,
    pub grad_q: View<'a>,
    pub grad_k: View<'a>,
    pub grad_v: View<'a>,
    /// These three are f32, and the mask's rows are contiguous.
    pub grad_mask: Option<View<'a>>,
    pub grad_sinks: Option<View<'a>>,
    pub grad_key_scores: Option<View<'a>>,
    _validated: (),
}

impl<'a> BackwardProblem<'a> {
    pub fn new(
        request: &'a Attention,
        gradients: &'a Gradients,
        device: Device,
    ) -> Result<Validated<Self>> {
        let forward = AttentionProblem::new(request, device)?;
        require_differentiable(&forward)?;
        let Some(lse) = forward.lse else {
            return Err(error!(InvalidArgument, "lse is null; expected the forward pass's"));
        };
        let operand = |name, gradient: &Tensor<'a>, of: &View| -> Result<View<'a>> {
            Ok(Arg::new(name, gradient, device)?.rows()?.dtype(&[of.dtype])?.shape(&of.shape)?.view)
        };
        let floats = |name, gradient: &Tensor<'a>, shape: &[usize]| {
            Arg::new(name, gradient, device)?.dtype(&[DType::F32])?.shape(shape)
        };
        let optional = |name: &'static str, gradient: &'a Option<TensorMut>, of: Option<Tensor>| {
            let Some(gradient) = gradient else { return Ok(None) };
            match of.filter(|of| of.dtype() != DType::Bool) {
                Some(of) => floats(name, gradient.described(), of.shape()).map(Some),
                None => Err(error!(
                    InvalidArgument,
                    "{name} is given; expected it only beside {} of a float type",
                    &name["grad_".len()..]
                )),
            }
        };
        let [batch, heads, tokens, _] = forward.out.shape;
        let scores = [batch, heads, tokens, forward.batch.slots];
        let grad_lse = gradients.grad_lse.map(|given| floats("grad_lse", &given, &scores[..3]));
        let grad_mask = optional("grad_attn_mask", &gradients.grad_attn_mask, request.attn_mask)?
            .map(|mask| mask.broadcast_from_right(scores)?.rows());
        let grad_sinks = optional("grad_sinks", &gradients.grad_sinks, request.sinks)?;
        let grad_key_scores =
            optional("grad_key_scores", &gradients.grad_key_scores, request.key_scores)?;
        let problem = Self {
            lse,
            grad_out: operand("grad_out", &gradients.grad_out, &forward.out)?,
            grad_lse: grad_lse.transpose()?.map(|arg| arg.view),
            grad_q: operand("grad_q", gradients.grad_q.described(), &forward.q.values)?,
            grad_k: operand("grad_k", gradients.grad_k.described(), &forward.k.values)?,
            grad_v: operand("grad_v", gradients.grad_v.described(), &forward.v.values)?,
            grad_mask: grad_mask.transpose()?.map(|arg| arg.view),
            grad_sinks: grad_sinks.map(|arg| arg.view),
            grad_key_scores: grad_key_scores.map(|arg| arg.view),
            forward,
            _validated: (),
        };
        problem.check_overlap()?;
        Ok(Validated(problem))
    }

    /// There is nothing to write. Without rows there may still be zeros, for the keys.
    pub fn is_empty(&self) -> bool {
        self.outputs().iter().all(|(_, view)| view.is_none_or(|view| view.is_empty()))
    }

    fn outputs(&self) -> [(&'static str, Option<&View<'a>>); 6] {
        [
            ("grad_q", Some(&self.grad_q)),
            ("grad_k", Some(&self.grad_k)),
            ("grad_v", Some(&self.grad_v)),
            ("grad_attn_mask", self.grad_mask.as_ref()),
            ("grad_sinks", self.grad_sinks.as_ref()),
            ("grad_key_scores", self.grad_key_scores.as_ref()),
        ]
    }

    fn check_overlap(&self) -> Result<()> {
        let given = [("grad_out", Some(&self.grad_out)), ("grad_lse", self.grad_lse.as_ref())];
        let [out, lse, workspace] = self.forward.outputs();
        require_apart(&[workspace], &given)?;
        require_apart(&self.outputs(), &[given[0], given[1], out, lse, workspace])?;
        require_apart(&self.outputs(), &self.forward.inputs())
    }
}

fn require_differentiable(forward: &AttentionProblem) -> Result<()> {
    let features = forward.features();
    let refused = features.outside(features.outside(NOT_DIFFERENTIABLE));
    if refused != Features::NONE {
        return Err(error!(Unsupported, "there is no backward pass for {refused}"));
    }
    match forward.precision {
        Precision::Exact => Ok(()),
        other => Err(error!(Unsupported, "there is no backward pass for precision {other:?}")),
    }
}
