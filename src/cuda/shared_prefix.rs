//! Reads a shared prefix once for the whole batch, in three ordinary attention passes:
//!
//! 1. all sequences' rows, as the queries of one, against sequence 0's prefix
//! 2. each sequence against its keys after the prefix, with which the first result is merged
//! 3. the call as it was made, with no keys but for the sequences that cannot merge. Lengths and
//!    positions are in device memory, so only the device knows whether every row sees the prefix.

use super::params::{F32, INT64, PREFIX_THREADS, Params, Prefix, UNBOUNDED, View};
use super::plan::{Launches, Plan, Planner};
use super::runtime::compiled::{CHECK_PREFIX, Function, MERGE_PREFIX, SPLIT_AT_PREFIX};
use super::runtime::device::Device;
use super::runtime::launch::{Queue, Shape, arg};
use super::runtime::scratch::{Needs, Scratch};
use crate::error::Result;
use crate::feature::Feature::*;
use crate::feature::Features;
use crate::problem::AttentionProblem;
use crate::request::Precision;

/// Reading fewer elements of K and V than this takes no longer than the further launches.
const MIN_SAVED_ELEMENTS: usize = 1 << 25;
/// A sequence with this many rows for each KV head fills the tensor cores' tiles alone.
const MAX_ROWS: usize = 128;
/// With these a row's view of the prefix depends on its sequence, or its bits must not on others.
const PER_SEQUENCE: Features = Features::NONE.with(&[
    Mask,
    KeyScores,
    KeyLists,
    Dropout,
    PackedKeys,
    QuantizedQueries,
    BatchInvariant,
]);

#[derive(Default)]
pub struct SharedPrefix([Planner; 3]);

pub struct Passes<'a> {
    plans: [&'a mut Plan; 3],
    /// Its views hold offsets into the scratch in place of addresses.
    prefix: Prefix,
    /// The offset of the scratch that the passes use in turn.
    of_passes: u64,
    needs: Needs,
}

impl SharedPrefix {
    /// `None` if the call is better made as if it had no prefix.
    pub fn plan(
        &mut self,
        problem: &AttentionProblem,
        params: &Params,
        device: &Device,
    ) -> Result<Option<Passes<'_>>> {
        if problem.shared_prefix == 0 {
            return Ok(None);
        }
        // The suffix starts a page, and has a slot.
        let keys = problem.shared_prefix.min((params.keys as usize).saturating_sub(1));
        let keys = keys - keys % params.page_size.max(1) as usize;
        let (batch, tokens) =
            (params.batch as usize, params.query_batches() * params.queries as usize);
        let key_elements = params.kv_heads as usize * (params.key_dim + params.value_dim) as usize;
        if (batch - 1).saturating_mul(keys).saturating_mul(key_elements) < MIN_SAVED_ELEMENTS
            || tokens * params.group as usize >= MAX_ROWS * batch
            || tokens * params.group as usize > i32::MAX as usize / 2
            || params.left < keys as i64
            || problem.features().outside(PER_SEQUENCE) != problem.features()
            || problem.precision != Precision::Exact
        {
            return Ok(None);
        }

        let mut needs = Needs::default();
        let prefix = Prefix::new(params, keys, &mut needs);
        let [first, second, third] = &mut self.0;
        third.expects_no_keys = true;
        let passes = prefix.placed(Scratch::PLANNED).passes(params);
        let plans = [
            first.plan(problem, &passes[0], device)?,
            second.plan(problem, &passes[1], device)?,
            third.plan(problem, &passes[2], device)?,
        ];
        let most =
            |of: fn(&Needs) -> usize| plans.iter().fold(0, |most, it| of(&it.needs).max(most));
        needs.counters = most(|needs| needs.counters);
        let of_passes = needs.reserve(most(Needs::bytes));
        Ok(Some(Passes { plans, prefix, of_passes, needs }))
    }
}

impl Launches for Passes<'_> {
    fn needs(&self) -> Needs {
        self.needs
    }

    fn main_kernel(&self) -> Option<Function> {
        self.plans[0].main_kernel()
    }

    fn load(&mut self, queue: &Queue) -> Result<()> {
        [SPLIT_AT_PREFIX, CHECK_PREFIX, MERGE_PREFIX]
            .into_iter()
            .try_for_each(|it| queue.prepare(it))?;
        self.plans.iter_mut().try_for_each(|plan| plan.load(queue))
    }

    unsafe fn launch(
        &mut self,
        params: &mut Params,
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        let prefix = self.prefix.placed(scratch);
        let [mut first, mut second, mut third] = prefix.passes(params);
        let scratch = Scratch { bytes: scratch.bytes + self.of_passes, ..scratch };
        let shape = |parts| Shape::new(params.batch as usize * parts, PREFIX_THREADS as usize, 0);
        let (by_sequence, by_rows) = (shape(1)?, shape(prefix.parts as usize)?);
        let arguments = [arg(params), arg(&prefix)];
        // SAFETY: the caller's promise; each plan gets the parameters that it was made for.
        unsafe {
            queue.launch(SPLIT_AT_PREFIX, by_rows, &arguments)?;
            self.plans[0].launch(&mut first, queue, scratch)?;
            self.plans[1].launch(&mut second, queue, scratch)?;
            queue.launch(CHECK_PREFIX, by_sequence, &arguments)?;
            self.plans[2].launch(&mut third, queue, scratch)?;
            queue.launch(MERGE_PREFIX, by_rows, &arguments)
        }
    }
}

impl Prefix {
    fn new(params: &Params, keys: usize, needs: &mut Needs) -> Self {
        let (batch, heads) = (params.batch as usize, (params.kv_heads * params.group) as usize);
        let tokens = params.query_batches() * params.queries as usize;
        let mut rows = |columns: i32, dtype| {
            let view = needs.reserve_tensor([1, heads, tokens], columns as usize, dtype);
            View { batch: view.row * i64::from(params.queries), ..view }
        };
        let q = rows(params.key_dim, params.q.dtype);
        let [prefix_out, suffix_out] = [(); 2].map(|()| rows(params.value_dim, params.out.dtype));
        let [prefix_lse, suffix_lse] = [(); 2].map(|()| rows(1, F32));
        let [merges, suffix_lens, suffix_starts, whole_lens] = [(); 4]
            .map(|()| View { dtype: INT64, ..needs.reserve_rows([batch, 1, 1], size_of::<i64>()) });
        // A warp takes a row at a time.
        let parts = (heads * tokens).div_ceil(batch * PREFIX_THREADS as usize / 32);
        Self {
            keys: keys as i32,
            parts: parts as i32,
            q,
            prefix_out,
            prefix_lse,
            suffix_out,
            suffix_lse,
            merges,
            suffix_lens,
            suffix_starts,
            whole_lens,
        }
    }

    fn placed(mut self, scratch: Scratch) -> Self {
        let Self {
            keys: _,
            parts: _,
            q,
            prefix_out,
            prefix_lse,
            suffix_out,
            suffix_lse,
            merges,
            suffix_lens,
            suffix_starts,
            whole_lens,
        } = &mut self;
        let rows = [q, prefix_out, prefix_lse, suffix_out, suffix_lse];
        for view in rows.into_iter().chain([merges, suffix_lens, suffix_starts, whole_lens]) {
            *view = scratch.place(*view);
        }
        self
    }

    fn passes(&self, params: &Params) -> [Params; 3] {
        let absent = View::default();
        let prefix = Params {
            q: self.q,
            out: self.prefix_out,
            lse: self.prefix_lse,
            batch: 1,
            queries: params.query_batches() as i32 * params.queries,
            keys: self.keys,
            has_left: 0,
            has_right: 0,
            left: UNBOUNDED,
            right: UNBOUNDED,
            kv_lens: absent,
            start_positions: absent,
            q_offsets: absent,
            sinks: absent,
            ..*params
        };

        let mut suffix = Params {
            out: self.suffix_out,
            lse: self.suffix_lse,
            keys: params.keys - self.keys,
            kv_lens: self.suffix_lens,
            start_pos: params.start_pos.saturating_sub(self.keys.into()),
            sinks: absent,
            ..*params
        };
        if params.start_positions.is_present() {
            suffix.start_positions = self.suffix_starts;
        }
        let Params { k, v, k_scale, k_zero, v_scale, v_zero, page_table, .. } = &mut suffix;
        match params.page_size {
            0 => {
                for view in [k, v, k_scale, k_zero, v_scale, v_zero] {
                    view.data += view.row as u64 * self.keys as u64;
                }
            }
            size => page_table.data += page_table.column as u64 * (self.keys / size) as u64,
        }
        [prefix, suffix, Params { kv_lens: self.whole_lens, ..*params }]
    }
}
