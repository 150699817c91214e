//! The launches of one backward pass: the pre-passes, and the kernels for the gradients.

mod prepass;
mod sm80;
mod sm90;
mod sums;
#[cfg(test)]
mod tests;

use super::declaration::{Architecture, Phase};
use super::params::{Backward, Dropout, Params, View};
use super::prepass::Prepass;
use super::runtime::compiled::{
    CLEAR_GRADIENT, FIND_ROW_SHARES, FIND_ROW_TERMS, Function, SUM_BROADCAST,
};
use super::runtime::device::Device;
use super::runtime::launch::Queue;
use super::runtime::scratch::{Needs, Scratch};
use super::selection::{Demand, needed_features};
use crate::error::{Result, error};
use crate::feature::{Feature, Features};
use crate::problem::BackwardProblem;
use prepass::Terms;
use sums::RowSums;

pub struct Plan<'a> {
    pub needs: Needs,
    problem: &'a BackwardProblem<'a>,
    params: Params,
    /// `None` if the call has no rows, and so only zeros to write.
    work: Option<Work>,
}

struct Work {
    prepass: Prepass,
    terms: Terms,
    sm90: Option<sm90::Plan>,
    /// After a Hopper kernel, it takes only the heads that have a marked tile.
    sm80: sm80::Plan,
    row_sums: RowSums,
}

impl<'a> Plan<'a> {
    pub fn new(problem: &'a BackwardProblem<'a>, device: &Device) -> Result<Self> {
        let (params, mut needs) = (Params::new(&problem.forward), Needs::default());
        let has_rows = !problem.forward.is_empty();
        let work = has_rows.then(|| Work::new(problem, &params, device, &mut needs)).transpose()?;
        Ok(Self { needs, problem, params, work })
    }

    /// The kernel that does most of the work comes first.
    pub fn kernels(&self) -> impl Iterator<Item = Function> {
        self.work.iter().flat_map(Work::kernels).chain([CLEAR_GRADIENT])
    }

    /// # Safety
    /// The problem's memory is still valid, and `scratch` meets [`Self::needs`].
    pub unsafe fn launch(&self, queue: &Queue, scratch: Scratch) -> Result<()> {
        let Self { problem, params, work, .. } = self;
        // SAFETY: the caller's promise; each plan gets the parameters that it was made for.
        unsafe {
            prepass::clear_unwritten(problem, params, work.is_some(), queue)?;
            let Some(Work { prepass, terms, sm90, sm80, row_sums }) = work else { return Ok(()) };
            let backward = &arguments(problem, prepass, terms, scratch);
            prepass.launch(params, queue, scratch)?;
            terms.launch(params, backward, queue)?;
            sm90.iter().try_for_each(|plan| plan.launch(params, backward, queue, scratch))?;
            sm80.launch(problem, (params, backward), queue, scratch)?;
            row_sums.launch(params, backward, queue, scratch)
        }
    }
}

impl Work {
    fn new(
        problem: &BackwardProblem,
        params: &Params,
        device: &Device,
        needs: &mut Needs,
    ) -> Result<Self> {
        let mut prepass = Prepass::default();
        if let Some(mask) = &problem.forward.dynamic_mask {
            prepass.select(params, mask.keep, needs)?;
        }
        prepass.summarize(params, needs)?;
        let terms = Terms::plan(params, device, needs)?;
        let backward = &arguments(problem, &prepass, &terms, Scratch::PLANNED);
        let features = needed_features(&problem.forward, params, &prepass)
            .union(features_of_gradients(params, backward));
        let precision = problem.forward.precision;
        let demand = Demand { phase: Phase::Backward, precision, features, params, device };
        let row_sums = RowSums::plan(problem, needs);
        // The two kernels run one after the other, so they share their scratch.
        let (mut sm90, mut sm90_needs, mut sm80) = (None, *needs, None);
        demand.try_cheapest(|variant| {
            match variant.family.template.architecture() {
                Architecture::Sm90 if sm90.is_some() => {}
                Architecture::Sm90 => {
                    sm90 = sm90::Plan::new(variant, params, backward, device, &mut sm90_needs)?;
                }
                Architecture::Sm80 => {
                    let (arguments, is_redo) = ((params, backward), sm90.is_some());
                    sm80 = sm80::Plan::new(variant, problem, arguments, is_redo, device, needs)?;
                }
            }
            Ok(sm80.is_some())
        })?;
        needs.reserve(sm90_needs.bytes().saturating_sub(needs.bytes()));
        needs.counters = needs.counters.max(sm90_needs.counters);
        let sm80 = sm80.ok_or_else(|| {
            let refusal = demand.refusal();
            error!(Unsupported, "there is no backward pass for this call: {}", refusal.message())
        })?;
        Ok(Self { prepass, terms, sm90, sm80, row_sums })
    }

    fn kernels(&self) -> impl Iterator<Item = Function> {
        let sm90 = self.sm90.iter().flat_map(sm90::Plan::kernels);
        let shared = [FIND_ROW_TERMS, FIND_ROW_SHARES, SUM_BROADCAST];
        sm90.chain(self.sm80.kernels()).chain(self.prepass.kernels()).chain(shared)
    }
}

fn arguments(
    problem: &BackwardProblem,
    prepass: &Prepass,
    terms: &Terms,
    scratch: Scratch,
) -> Backward {
    // As with K and V, a packed sequence's first offset is its batch index.
    let as_keys = |view: View| match problem.forward.batch.k_offsets {
        Some(_) => View { batch: view.row, ..view },
        None => view,
    };
    let sinks = View::optional(problem.grad_sinks.as_ref());
    Backward {
        grad_out: View::new(&problem.grad_out),
        grad_lse: View::optional(problem.grad_lse.as_ref()),
        grad_q: View::new(&problem.grad_q),
        grad_k: as_keys(View::new(&problem.grad_k)),
        grad_v: as_keys(View::new(&problem.grad_v)),
        grad_mask: View::optional(problem.grad_mask.as_ref()),
        grad_sinks: View { batch: 0, head: sinks.batch, ..sinks },
        grad_key_scores: View::optional(problem.grad_key_scores.as_ref()),
        terms: terms.placed(scratch),
        mask_blocks: prepass.mask_blocks(scratch),
        topk: prepass.topk(scratch),
        dropout: Dropout::new(&problem.forward),
    }
}

/// dO counts as an input, and dQ, dK and dV as outputs.
fn features_of_gradients(params: &Params, backward: &Backward) -> Features {
    let Backward { grad_out, grad_q, grad_k, grad_v, .. } = backward;
    let unaligned = |view: &View| view.vectorizable == 0;
    let maps_grad_out = super::sm90::can_map_inputs(&Params { q: *grad_out, ..*params });
    Features::NONE
        .with_if(Feature::UnalignedInputs, unaligned(grad_out))
        .with_if(Feature::UnalignedOutput, [grad_q, grad_k, grad_v].into_iter().any(unaligned))
        .with_if(Feature::BroadcastInputs, !maps_grad_out)
}
