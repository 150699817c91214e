//! The launches of one attention call: its pre-passes, then prefill, decode or both.

use super::convert::{CacheCopy, OperandCopies};
use super::declaration::{Phase, Template};
use super::params::{Call, Dropout, Params};
use super::prepass::Prepass;
use super::runtime::compiled::Function;
use super::runtime::device::Device;
use super::runtime::launch::Queue;
use super::runtime::scratch::{Needs, Scratch};
use super::selection::{Demand, needed_features};
use super::sm80::{Decode, MAX_DECODE_ROWS};
use super::{crossover, latent, sm80, sm90};
use crate::error::{Result, error};
use crate::feature::{Feature, Features};
use crate::problem::AttentionProblem;
use crate::request::Precision;

/// The launches of a call, once they are planned.
pub trait Launches {
    fn needs(&self) -> Needs;

    /// The kernel that does most of the work.
    fn main_kernel(&self) -> Option<Function>;

    /// Loads all the kernels, so that a call which cannot run them fails before it launches any.
    fn load(&mut self, queue: &Queue) -> Result<()>;

    /// # Safety
    /// This was planned for the parameters, their memory is still valid, and `scratch` meets
    /// [`Self::needs`].
    unsafe fn launch(&mut self, params: &mut Params, queue: &Queue, scratch: Scratch)
    -> Result<()>;
}

#[allow(clippy::large_enum_variant, reason = "planning must not allocate: boxing could abort")]
enum Prefill {
    Sm90(sm90::Prefill),
    Sm80(sm80::Prefill),
    Class(sm80::ClassPrefill),
    /// It takes the short sequences too.
    Latent(latent::Plan),
    /// So does this.
    Step(sm90::Decode),
}

/// Sequences with many rows go to a prefill kernel, and those with few to a decode kernel. Only a
/// packed batch can need both.
#[derive(Default)]
pub struct Plan {
    pub needs: Needs,
    /// What the call needs of its prefill kernel and of its decode kernel, after any copies.
    pub features: [Features; 2],
    /// The most queries of a sequence that the decode kernel takes.
    decode_queries: i32,
    operands: OperandCopies,
    /// Prefill reads this if there is one, and decode only if no family takes the cache in place.
    cache_copy: Option<CacheCopy>,
    decodes_copy: bool,
    prepass: Prepass,
    prefill: Option<Prefill>,
    decode: Option<Decode>,
    /// Of the latest call: its seed is no part of the plan.
    dropout: Dropout,
    is_loaded: bool,
    /// The Hopper kernels' argument. It is 2 KiB, so one plan leaves it to the next.
    sm90_call: Call,
}

/// Keeps a context's last plan, since the layers of a model make the same call on other memory.
#[derive(Default)]
pub struct Planner {
    /// Most sequences will have no keys, which the Hopper decode kernels are slow to pass over.
    pub expects_no_keys: bool,
    plan: Plan,
    /// The parameters that the plan was made for.
    params: Params,
    /// The problem's fields that no kernel is given. `None` while there is no plan.
    options: Option<(Precision, bool, Option<usize>, bool)>,
}

impl Planner {
    /// `params` are those of `problem`.
    pub fn plan(
        &mut self,
        problem: &AttentionProblem,
        params: &Params,
        device: &Device,
    ) -> Result<&mut Plan> {
        let keep = problem.dynamic_mask.as_ref().map(|mask| mask.keep);
        let drops = problem.dropout.is_some();
        let options = Some((problem.precision, problem.batch_invariant, keep, drops));
        // Of these addresses, a plan depends only on their alignment, and on
        // whether V lies in K.
        let last = &mut self.params;
        let placement = |p: &Params| (p.value_is_in_key(), p.k.data % 16, p.v.data % 16);
        let last_placement = placement(last);
        (last.q.data, last.k.data) = (params.q.data, params.k.data);
        (last.v.data, last.out.data) = (params.v.data, params.out.data);
        if self.options != options || last != params || last_placement != placement(params) {
            (self.options, self.params) = (None, *params);
            self.plan.choose(problem, *params, self.expects_no_keys, device)?;
            self.options = options;
        }
        self.plan.dropout = Dropout::new(problem);
        Ok(&mut self.plan)
    }
}

impl Plan {
    fn choose(
        &mut self,
        problem: &AttentionProblem,
        mut params: Params,
        expects_no_keys: bool,
        device: &Device,
    ) -> Result<()> {
        let params = &mut params;
        // A plan is large, and a decode loop makes one at every step, so it is cleared in place.
        let Self { needs, prepass, prefill, decode, is_loaded, .. } = self;
        (*needs, *prepass, *is_loaded) = Default::default();
        (*prefill, *decode, self.cache_copy, self.decodes_copy) = (None, None, None, false);
        if params.most_rows() > i32::MAX as usize / 2 {
            return Err(error!(
                Unsupported,
                "q has {} rows for each KV head; expected fewer than 2^30 on CUDA",
                params.most_rows()
            ));
        }
        if let Some(keys) = params.listed_keys().filter(|&keys| keys > i32::MAX as usize / 2) {
            return Err(error!(
                Unsupported,
                "each list of key_indices stands for {keys} keys; expected fewer than 2^30 on CUDA"
            ));
        }
        self.operands = OperandCopies::plan(params, &mut self.needs)?;
        self.operands.substitute(params, Scratch::PLANNED);
        if let Some(mask) = &problem.dynamic_mask {
            self.prepass.select(params, mask.keep, &mut self.needs)?;
        }
        let features = needed_features(problem, params, &self.prepass);
        self.features = [features; 2];
        let keys = params.listed_keys().unwrap_or_else(|| self.prepass.most_keys(params));
        let (precision, invariant) = (problem.precision, problem.batch_invariant);
        let (packed, exact) = (params.q_offsets.is_present(), precision == Precision::Exact);
        let demand = Demand { phase: Phase::Whole, precision, features, params, device };
        if self.choose_prefill(&demand, invariant)? {
            self.decode_queries = -1;
            return self.prepass.summarize(params, &mut self.needs);
        }
        let short = Demand { phase: Phase::Short, ..demand };
        if self.choose_prefill(&short, invariant)? {
            self.decode_queries = -1;
            return Ok(());
        }
        let few_queries = crossover::few_queries(params);
        self.decode_queries = if packed { few_queries } else { 0 };
        let splits = exact && !invariant && problem.dynamic_mask.is_none();
        let step = Demand { phase: Phase::Step, ..demand };
        if splits && !expects_no_keys && self.choose_prefill(&step, invariant)? {
            self.decode_queries = -1;
            return Ok(());
        }
        let decode = Demand { phase: Phase::Decode, ..demand };
        let is_small = splits
            && !packed
            && (crossover::suits_base_decode(&decode, keys)?
                || crossover::leaves_widening_idle(params, keys, device));
        if splits
            && device.has_sm90_kernels
            && !is_small
            && crossover::suits_hopper(params, keys, device)
        {
            params.with_more_than(self.decode_queries);
            self.choose_hopper(problem, params, device)?;
        }
        let features = self.features[1];
        self.decode_queries = if self.prefill.is_some() {
            self.decode_queries
        } else if problem.dropout.is_some() {
            // Only prefill has dropout.
            0
        } else if is_small || params.has_few_rows_per_list() {
            i32::MAX
        } else if packed || invariant || !exact {
            (MAX_DECODE_ROWS as i32 / params.group).max(1)
        } else if crossover::split_kv_pays(params, keys, device) {
            i32::MAX
        } else {
            0
        };

        // Under an 8-bit precision decode stays exact: quantising a cache takes longer than reading it.
        let has_prefill = params.queries > self.decode_queries && (exact || params.keys > 0);
        if has_prefill && self.prefill.is_none() {
            let params = params.with_more_than(self.decode_queries);
            let copied = self.copy_cache(problem, params, Phase::Prefill)?;
            let (params, features) = (copied.as_ref().unwrap_or(params), self.features[0]);
            let demand = Demand { phase: Phase::Prefill, precision, features, params, device };
            if !self.choose_prefill(&demand, invariant)? && !exact {
                // A mask or key lists that the 8-bit families decline stay exact, which is within
                // the mode's bound.
                if !demand.is_supported() {
                    return Err(demand.refusal());
                }
                self.choose_prefill(&Demand { precision: Precision::Exact, ..demand }, invariant)?;
            }
        } else if !exact {
            // A precision that the device lacks is refused whatever the number of rows.
            let demand = Demand { phase: Phase::Prefill, precision, features, params, device };
            if !demand.has_kernels() {
                return Err(demand.refusal());
            }
        }
        if self.prefill.is_none() {
            self.decode_queries = i32::MAX;
        }
        if self.prefill.is_none() || (packed && self.decode_queries > 0) {
            let (params, precision) = (params.with_up_to(self.decode_queries), Precision::Exact);
            let demand = Demand { phase: Phase::Decode, precision, features, params, device };
            if !self.choose_decode(&demand, keys, invariant)? {
                let copied = self.copy_cache(problem, params, Phase::Decode)?;
                let (params, features) = (copied.as_ref().unwrap_or(params), self.features[1]);
                let demand = Demand { params, features, ..demand };
                self.decodes_copy = copied.is_some();
                if !self.decodes_copy || !self.choose_decode(&demand, keys, invariant)? {
                    return Err(demand.refusal());
                }
            }
        }
        self.prepass.summarize(params.with_up_to(i32::MAX), &mut self.needs)
    }

    /// Looks for a Hopper kernel. If one takes the call only with a copy of its mask, points `params`
    /// at that.
    fn choose_hopper(
        &mut self,
        problem: &AttentionProblem,
        params: &mut Params,
        device: &Device,
    ) -> Result<()> {
        let is_hopper = |template| matches!(template, Template::Sm90Prefill(_));
        let (phase, precision, features) = (Phase::Prefill, Precision::Exact, self.features[0]);
        let demand = Demand { phase, precision, features, params, device };
        if self.choose_prefill_among(&demand, false, is_hopper)?
            || !features.contains(Feature::UnalignedMask)
        {
            return Ok(());
        }
        let needs = self.needs;
        if let Some(operands) = self.operands.with_aligned_mask(params, &mut self.needs)? {
            let mut aligned = *params;
            operands.substitute(&mut aligned, Scratch::PLANNED);
            let features = needed_features(problem, &aligned, &self.prepass);
            let demand = Demand { features, params: &aligned, ..demand };
            if self.choose_prefill_among(&demand, false, is_hopper)? {
                (*params, self.operands, self.features) = (aligned, operands, [features; 2]);
                return Ok(());
            }
        }
        self.needs = needs;
        Ok(())
    }

    /// If the cache is of a type that needs it, plans its copy for `phase` to read, and returns
    /// `params` pointed at that.
    fn copy_cache(
        &mut self,
        problem: &AttentionProblem,
        params: &Params,
        phase: Phase,
    ) -> Result<Option<Params>> {
        if self.cache_copy.is_none() {
            let quantizes = phase == Phase::Prefill && problem.precision != Precision::Exact;
            self.cache_copy = CacheCopy::plan(params, quantizes, &mut self.needs)?;
        }
        let Some(copy) = &self.cache_copy else { return Ok(None) };
        let params = copy.substituted(params, Scratch::PLANNED);
        self.features[phase as usize] = needed_features(problem, &params, &self.prepass);
        Ok(Some(params))
    }

    fn choose_decode(&mut self, demand: &Demand, keys: usize, invariant: bool) -> Result<bool> {
        let Demand { params, device, .. } = *demand;
        demand.try_cheapest(|variant| {
            self.decode = Decode::plan(variant, params, keys, invariant, device, &mut self.needs)?;
            Ok(self.decode.is_some())
        })
    }

    fn choose_prefill(&mut self, demand: &Demand, invariant: bool) -> Result<bool> {
        self.choose_prefill_among(demand, invariant, |_| true)
    }

    fn choose_prefill_among(
        &mut self,
        demand: &Demand,
        invariant: bool,
        wanted: impl Fn(Template) -> bool,
    ) -> Result<bool> {
        let Demand { params, device, .. } = *demand;
        let Self { prepass, needs, prefill, .. } = self;
        demand.try_cheapest(|variant| {
            let template = variant.family.template;
            *prefill = match template {
                _ if !wanted(template) => None,
                _ if template.phase() == Phase::Whole => {
                    latent::Plan::new(variant, params, device, needs).map(Prefill::Latent)
                }
                _ if template.phase() == Phase::Step => {
                    sm90::Decode::plan(variant, params, device, needs).map(Prefill::Step)
                }
                Template::Class(_) => {
                    sm80::ClassPrefill::plan(variant, params, device).map(Prefill::Class)
                }
                Template::Sm90Prefill(family) => {
                    let plan = sm90::Prefill::plan(
                        variant, family, params, prepass, invariant, device, needs,
                    );
                    prepass.packs_bits = plan.as_ref().is_some_and(|plan| plan.reads_mask_bits);
                    plan.map(Prefill::Sm90)
                }
                _ => sm80::Prefill::plan(variant, params, device, needs)?.map(Prefill::Sm80),
            };
            Ok(prefill.is_some())
        })
    }

    /// The kernel that does most of the work comes first.
    pub fn kernels(&self) -> impl Iterator<Item = Function> {
        let (prefill, quantizer) = match &self.prefill {
            Some(Prefill::Sm90(plan)) => (Some(plan.function), plan.quantizer.as_ref()),
            Some(Prefill::Sm80(plan)) => (Some(plan.function), plan.quantizer.as_ref()),
            Some(Prefill::Class(plan)) => (Some(plan.function), None),
            Some(Prefill::Latent(plan)) => (Some(plan.function), None),
            Some(Prefill::Step(plan)) => (Some(plan.function), None),
            None => (None, None),
        };
        let combine = match &self.prefill {
            Some(Prefill::Latent(plan)) => plan.combine(),
            Some(Prefill::Step(plan)) => plan.combine_kernel(),
            _ => None,
        };
        let attention = prefill
            .into_iter()
            .chain(combine)
            .chain(self.decode.as_ref().map(|plan| plan.function));
        let quantizing = quantizer.into_iter().flat_map(|quantizer| quantizer.kernels());
        let converting = self.cache_copy.iter().flat_map(CacheCopy::kernels);
        let converting = converting.chain(self.operands.kernel());
        let combining = match &self.prefill {
            Some(Prefill::Sm90(plan)) => plan.combine_kernel(),
            _ => None,
        };
        attention.chain(combining).chain(quantizing).chain(converting).chain(self.prepass.kernels())
    }
}

impl Launches for Plan {
    fn needs(&self) -> Needs {
        self.needs
    }

    fn main_kernel(&self) -> Option<Function> {
        self.kernels().next()
    }

    fn load(&mut self, queue: &Queue) -> Result<()> {
        if !self.is_loaded {
            self.kernels().try_for_each(|kernel| queue.prepare(kernel))?;
            self.is_loaded = true;
        }
        Ok(())
    }

    unsafe fn launch(
        &mut self,
        params: &mut Params,
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        let Self { decode_queries, operands, cache_copy, prepass, sm90_call, .. } = self;
        let out = params.out;
        // SAFETY: the caller's promise; each plan gets the parameters that it was made for.
        unsafe {
            operands.copy_in(params, queue, scratch)?;
            operands.substitute(params, scratch);
            prepass.launch(params.with_up_to(i32::MAX), queue, scratch)?;
            let mut copied = None;
            if let Some(copy) = cache_copy {
                let in_place = if self.decodes_copy { 0 } else { *decode_queries };
                if in_place < params.queries {
                    copy.launch(params.with_more_than(in_place), queue, scratch)?;
                }
                copied = Some(copy.substituted(params, scratch));
            }
            if let Some(prefill) = &mut self.prefill {
                let params = copied.as_mut().unwrap_or(params).with_more_than(*decode_queries);
                match prefill {
                    Prefill::Sm90(plan) => {
                        plan.launch(sm90_call, params, prepass, queue, scratch)?
                    }
                    Prefill::Sm80(plan) => {
                        plan.launch(params, prepass, self.dropout, queue, scratch)?
                    }
                    Prefill::Class(plan) => plan.launch(params, prepass, queue, scratch)?,
                    Prefill::Latent(plan) => plan.launch(params, queue, scratch)?,
                    Prefill::Step(plan) => plan.launch(params, queue, scratch)?,
                }
            }
            if let Some(plan) = &self.decode {
                let params = copied.as_mut().filter(|_| self.decodes_copy).unwrap_or(params);
                plan.launch(params.with_up_to(*decode_queries), prepass, queue, scratch)?;
            }
            operands.copy_out(out, queue, scratch)
        }
    }
}
