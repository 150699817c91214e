//! Chooses the kernels for an attention call.

use super::driver::Device;
use super::hopper;
use super::launch::{Kernel, Queue};
use super::params::{F32, Params};
use super::portable::{Decode, FEW_ROWS, Prefill, Prepass};
use super::scratch::{Needs, Scratch};
use crate::error::{Result, error};
use crate::problem::AttentionProblem;
use crate::request::Precision;

#[allow(clippy::large_enum_variant, reason = "a call allocates nothing")]
enum Wide {
    Hopper(hopper::Plan),
    Portable(Prefill),
}

/// Sequences with many rows go to a wide kernel, and those with few to the decode kernel. Only a
/// packed batch can need both.
#[derive(Default)]
pub struct Plan {
    pub needs: Needs,
    /// The most queries of a sequence that the decode kernel takes.
    few_queries: i32,
    prepass: Prepass,
    wide: Option<Wide>,
    decode: Option<Decode>,
}

/// A context's last plan. The layers of a model make the same call on other memory.
#[derive(Default)]
pub struct Planner {
    plan: Plan,
    /// What it was made for. The options are `None` until there is one.
    params: Params,
    options: Option<(Precision, bool, Option<usize>)>,
}

impl Planner {
    /// The parameters are those of `problem`.
    pub fn plan(
        &mut self,
        problem: &AttentionProblem,
        params: &mut Params,
        device: &Device,
        use_hopper: bool,
    ) -> Result<&mut Plan> {
        let keep = problem.dynamic_mask.as_ref().map(|mask| mask.keep);
        let options = Some((problem.precision, problem.batch_invariant, keep));
        // Of these addresses, a plan depends only on the alignment that their views record.
        let last = &mut self.params;
        (last.q.data, last.k.data) = (params.q.data, params.k.data);
        (last.v.data, last.out.data) = (params.v.data, params.out.data);
        if self.options != options || last != params {
            (self.options, self.params, self.plan) = (None, *params, Plan::default());
            self.plan.choose(problem, params, device, use_hopper)?;
            self.options = options;
        }
        Ok(&mut self.plan)
    }
}

impl Plan {
    fn choose(
        &mut self,
        problem: &AttentionProblem,
        params: &mut Params,
        device: &Device,
        use_hopper: bool,
    ) -> Result<()> {
        if params.most_rows() > i32::MAX as usize / 2 {
            return Err(error!(
                Unsupported,
                "q has {} rows for each KV head; expected fewer than 2^30 on CUDA",
                params.most_rows()
            ));
        }
        if let Some(mask) = &problem.dynamic_mask {
            self.prepass.select(params, mask.keep, &mut self.needs)?;
        }
        let keys = self.prepass.most_keys(params);
        let use_hopper = use_hopper && device.capability == 90;
        let packed = params.q_offsets.is_present();
        let eight_bit = problem.precision != Precision::Exact;
        self.few_queries = if packed || problem.batch_invariant || eight_bit {
            (FEW_ROWS as i32 / params.group).max(1)
        } else if splitting_pays(params, keys, device, use_hopper) {
            i32::MAX
        } else {
            0
        };

        let has_many = params.queries > self.few_queries;
        // Few rows stay exact: quantising the cache would take longer than reading it.
        let needs_no_kernel = !has_many || params.keys == 0;
        if has_many {
            self.choose_wide(problem, params.with_more_than(self.few_queries), device, use_hopper)?;
        }
        if matches!(problem.precision, Precision::Int8Fp8 | Precision::Fp8) && !use_hopper {
            return Err(error!(
                Unsupported,
                "precision {:?} needs the kernels for compute capability 9.0: no others have fp8 products",
                problem.precision
            ));
        }
        if eight_bit && self.wide.is_none() && !needs_no_kernel {
            return Err(error!(
                Unsupported,
                "precision {:?} on CUDA needs head sizes up to 128, rows of out in aligned multiples \
                 of 16 bytes, and no mask, softcap, pages or key_scores",
                problem.precision
            ));
        }
        if self.wide.is_none() {
            self.few_queries = i32::MAX;
        }
        if self.wide.is_none() || packed {
            let (params, invariant) =
                (params.with_up_to(self.few_queries), problem.batch_invariant);
            self.decode = Some(Decode::plan(params, keys, invariant, device, &mut self.needs)?);
        }
        self.prepass.summarise(params.with_up_to(i32::MAX), &mut self.needs)
    }

    /// The kernel that does most of the work comes first.
    pub fn kernels(&self) -> impl Iterator<Item = Kernel> {
        let (hopper, portable) = match &self.wide {
            Some(Wide::Hopper(plan)) => (Some(plan), None),
            Some(Wide::Portable(plan)) => (None, Some(plan)),
            None => (None, None),
        };
        let wide = hopper
            .into_iter()
            .flat_map(hopper::Plan::kernels)
            .chain(portable.into_iter().flat_map(Prefill::kernels));
        wide.chain(self.decode.iter().map(|plan| plan.kernel)).chain(self.prepass.kernels())
    }

    /// # Safety
    /// [`Planner::plan`] gave this for the parameters, their memory is still valid, and `scratch`
    /// meets [`Self::needs`].
    pub unsafe fn launch(
        &mut self,
        params: &mut Params,
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        let Self { few_queries, prepass, .. } = self;
        // SAFETY: the caller's promise; each plan gets the parameters that it was made for.
        unsafe {
            prepass.launch(params.with_up_to(i32::MAX), queue, scratch)?;
            match &mut self.wide {
                Some(Wide::Hopper(plan)) => plan.launch(
                    params.with_more_than(*few_queries),
                    prepass.mask_blocks(scratch),
                    prepass.selection(scratch),
                    queue,
                    scratch,
                )?,
                Some(Wide::Portable(plan)) => {
                    plan.launch(params.with_more_than(*few_queries), prepass, queue, scratch)?
                }
                None => {}
            }
            let Some(plan) = &self.decode else { return Ok(()) };
            plan.launch(params.with_up_to(*few_queries), prepass, queue, scratch)
        }
    }

    fn choose_wide(
        &mut self,
        problem: &AttentionProblem,
        params: &Params,
        device: &Device,
        use_hopper: bool,
    ) -> Result<()> {
        // Whether keys need selecting depends on the batch, and must not change an invariant call's kernel.
        let may_select = problem.batch_invariant && problem.dynamic_mask.is_some();
        let listed = self.prepass.lists();
        if use_hopper && (listed || !self.prepass.selects()) && !may_select {
            self.wide = hopper::Plan::new(problem, params, listed, device, &mut self.needs)
                .map(Wide::Hopper);
        }
        if self.wide.is_none() {
            self.wide = Prefill::plan(params, problem.precision, device, &mut self.needs)?
                .map(Wide::Portable);
        }
        Ok(())
    }
}

/// The decode kernel fills the chip whatever the shape, but a wide kernel does more in a cycle.
/// Times are in the units that a multiprocessor takes for 16 rows and one key in the decode kernel.
fn splitting_pays(params: &Params, keys: usize, device: &Device, use_hopper: bool) -> bool {
    // A wide tile's time for each key, and what a split call takes longer to start and to merge.
    let (tile_time, merge_time) = match params.out.dtype {
        F32 => (6.0, 600.0),
        dtype if use_hopper && params.k.dtype == dtype => (1.2, 1000.0),
        _ => (3.0, 1000.0),
    };
    let (rows, heads) = (params.most_rows(), params.batch as usize * params.kv_heads as usize);
    let split = (heads * rows.div_ceil(16)) as f32 / device.sm_count as f32;
    let wide = (heads * rows.div_ceil(128)).div_ceil(device.sm_count) as f32 * tile_time;
    rows <= 16 || split * keys as f32 + merge_time < wide * keys as f32
}
