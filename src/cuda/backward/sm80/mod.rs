//! Plans and launches the portable kernels of the backward pass.

mod inputs;
mod schedule;

use super::prepass::clear;
use super::sums::Shaped;
use crate::cuda::catalogue::portable_backward_block;
use crate::cuda::kernel::{Kernel, Variant};
use crate::cuda::params::{
    Backward, EVERY_ROW, FINISH_THREADS, GRAD_Q_COLUMNS, KEY_SUM_SLOTS, KeySchedule,
    MOST_FINISH_THREADS, Params, PortableBackward, RENORMALIZE_ROWS, RENORMALIZE_WARP_BYTES,
    RENORMALIZE_WARPS, SLICE_COLUMNS, TERM_ROWS, TOP_K_THREADS, View,
};
use crate::cuda::runtime::compiled::{
    COMPLETE_THRESHOLDS, CONVERT_TENSOR, FINISH_GRAD_Q, FINISH_KEYS, Function, LIST_SEGMENT_KEYS,
    RENORMALIZE_TERMS,
};
use crate::cuda::runtime::device::Device;
use crate::cuda::runtime::launch::{Queue, Shape, arg};
use crate::cuda::runtime::scratch::{Needs, Scratch};
use crate::error::Result;
use crate::problem::BackwardProblem;
use inputs::InputCopies;
use schedule::{Schedule, Workload};

/// What a multiprocessor's registers hold of the kernel.
const RESIDENT_THREADS: usize = 256;
/// What the driver keeps of shared memory for each thread block.
const RESERVED_BYTES: usize = 1024;
/// The `KeyList` ahead of each list's keys.
const LIST_HEADER_BYTES: usize = 16;

pub struct Plan {
    function: Function,
    shape: Shape,
    schedule: Schedule,
    copies: InputCopies,
    sums: Sums,
    /// The tiles of the row terms, over all heads.
    term_tiles: usize,
    /// The forward pass's top-k lists, over all heads.
    topk_lists: usize,
    sm_count: usize,
}

/// What the kernel sums in scratch. Addresses are offsets into that.
struct Sums {
    grad_q: u64,
    lists: Option<View>,
    partials: Option<u64>,
    /// The key sums, and their totals over the segments.
    keys: Option<(u64, Shaped)>,
    /// Each chain's copy of the mask's gradient, if several would add to it at once.
    mask_copies: Option<Shaped>,
}

/// The mask's gradient, if the kernel has to add to it element by element.
fn full_mask(problem: &BackwardProblem) -> Option<Shaped> {
    problem
        .grad_mask
        .as_ref()
        .map(Shaped::new)
        .filter(|mask| mask.shape[2] > 1 && mask.shape[3] > 1)
}

/// The mask's gradient, if it is the key sums' total.
fn key_mask(problem: &BackwardProblem) -> Option<Shaped> {
    problem
        .grad_mask
        .as_ref()
        .map(Shaped::new)
        .filter(|mask| mask.shape[2] == 1 && mask.shape[3] > 1)
}

/// Whether the kernel can write a gradient itself.
fn is_direct(gradient: &View, params: &Params) -> bool {
    gradient.vectorizable != 0 && gradient.dtype == params.out.dtype
}

impl Plan {
    /// `None` if the variant has no tile for the head sizes that fits the device. With `is_redo`
    /// the kernels take only the heads that have a marked tile.
    pub fn new(
        variant: Variant,
        problem: &BackwardProblem,
        (params, backward): (&Params, &Backward),
        is_redo: bool,
        device: &Device,
        needs: &mut Needs,
    ) -> Result<Option<Self>> {
        let mut blocks = variant.kernels_for(params).flat_map(|kernel| {
            let Kernel { types, tile, .. } = kernel;
            [(tile.keys, 2), (tile.keys, 1), (tile.keys / 2, 1)].map(|(keys, stages)| {
                (kernel, keys, stages, portable_backward_block(types, tile, keys, stages))
            })
        });
        let Some((Kernel { tile, function, .. }, tile_keys, stages, block)) =
            blocks.find(|(.., block)| block.shared_bytes <= device.shared_bytes)
        else {
            return Ok(None);
        };
        let fitting =
            (device.shared_bytes + RESERVED_BYTES) / (block.shared_bytes + RESERVED_BYTES);
        let resident = device.sm_count * fitting.min(RESIDENT_THREADS / block.threads);

        let mask = full_mask(problem);
        let lists = backward.topk.list_queries > 0 && mask.is_none();
        let work = Workload {
            tile_rows: tile.rows,
            tile_keys,
            resident,
            surely_resident: device.fewest_sms,
            listed_keep: lists.then_some(backward.topk.keep as usize),
            shares_mask: [0, 1].map(|dim| mask.is_some_and(|mask| mask.shape[dim] == 1)),
            // A redo is rare, and not worth the scratch that segments take.
            is_invariant: is_redo || problem.forward.batch_invariant,
            may_finish: !backward.mask_blocks.is_present() && is_direct(&backward.grad_q, params),
        };
        let mut schedule = Schedule::new(params, &work)?;
        let heads = (params.kv_heads * params.group) as usize;
        let sums_by_head = key_mask(problem).is_some_and(|mask| mask.shape[1] > 1);
        schedule.fields = KeySchedule {
            stages: stages as i32,
            is_redo: is_redo.into(),
            grad_q_columns: (params.key_dim as u32).next_multiple_of(GRAD_Q_COLUMNS as u32) as i32,
            heads_per_sum: if sums_by_head { params.group } else { 1 },
            heads_share_mask: work.shares_mask[1].into(),
            ..schedule.fields
        };
        let term_tiles = params.query_batches() * heads * backward.terms.tiles as usize;
        let rows = term_tiles * TERM_ROWS as usize;
        needs.counters = needs.counters.max(1 + rows / tile.rows);
        let items = (schedule.fields.chains * schedule.fields.key_tiles) as usize;
        Ok(Some(Self {
            function,
            shape: Shape::new(items.min(resident), block.threads, block.shared_bytes)?,
            copies: InputCopies::plan(problem, params, needs)?,
            sums: Sums::plan(problem, (params, backward), &schedule, rows, needs),
            schedule,
            term_tiles,
            topk_lists: match backward.topk.list_queries as usize {
                0 => 0,
                run => params.query_batches() * params.tiles(1, run) * params.kv_heads as usize,
            },
            sm_count: device.sm_count,
        }))
    }

    pub fn kernels(&self) -> impl Iterator<Item = Function> {
        let rest = [
            self.copies.any().then_some(CONVERT_TENSOR),
            (self.topk_lists > 0).then_some(COMPLETE_THRESHOLDS),
            self.sums.lists.map(|_| LIST_SEGMENT_KEYS),
        ];
        [self.function, RENORMALIZE_TERMS, FINISH_GRAD_Q, FINISH_KEYS]
            .into_iter()
            .chain(rest.into_iter().flatten())
    }

    /// # Safety
    /// This plan was made for these arguments, `scratch` meets its needs, and the pre-passes were
    /// launched with it.
    pub unsafe fn launch(
        &self,
        problem: &BackwardProblem,
        (params, backward): (&Params, &Backward),
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        let Self { sums, term_tiles, sm_count, .. } = self;
        let mut call =
            PortableBackward { p: *params, b: *backward, s: self.placed(problem, scratch) };
        let (tiles, is_redo) = (*term_tiles as i32, call.s.is_redo != 0);
        let mask_copies = sums.mask_copies.map(|copies| copies.placed(scratch));
        // SAFETY: the caller's promise.
        unsafe {
            self.copies.launch(&mut call, queue, scratch)?;
            if self.topk_lists > 0 {
                let shape = Shape::new(self.topk_lists, TOP_K_THREADS as usize, 0)?;
                queue.launch(COMPLETE_THRESHOLDS, shape, &[arg(params), arg(&backward.topk)])?;
            }
            let (warps, parts) =
                (RENORMALIZE_WARPS as usize, (TERM_ROWS / RENORMALIZE_ROWS) as usize);
            let blocks = (term_tiles * parts).min(2 * sm_count);
            let shape = Shape::new(blocks, 32 * warps, warps * RENORMALIZE_WARP_BYTES as usize)?;
            queue.launch(RENORMALIZE_TERMS, shape, &[arg(&call), arg(&tiles)])?;
            if sums.lists.is_some() {
                let blocks = self.schedule.runs * params.kv_heads as usize;
                let shape = Shape::new(blocks, TOP_K_THREADS as usize, 0)?;
                queue.launch(LIST_SEGMENT_KEYS, shape, &[arg(&call)])?;
            }
            mask_copies.iter().try_for_each(|copies| clear(copies, EVERY_ROW, params, queue))?;

            queue.launch(self.function, self.shape, &[arg(&call)])?;

            if call.s.finishes == 0 {
                let blocks = if is_redo { *term_tiles.min(sm_count) } else { *term_tiles };
                // With a multiprocessor to itself, a block is quickest if no thread has to loop.
                let is_alone = !is_redo && blocks <= *sm_count;
                let threads = if is_alone { MOST_FINISH_THREADS } else { FINISH_THREADS };
                let shape = Shape::new(blocks, threads as usize, 0)?;
                queue.launch(FINISH_GRAD_Q, shape, &[arg(&call), arg(&tiles)])?;
            }
            if let (Some(copies), Some(mask)) = (mask_copies, full_mask(problem)) {
                copies.sum_into(&mask, queue)?;
            }
            self.finish_keys(problem, &call, queue, scratch)
        }
    }

    /// # Safety
    /// The kernel was launched with `call` and `scratch`.
    unsafe fn finish_keys(
        &self,
        problem: &BackwardProblem,
        call: &PortableBackward,
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        if self.sums.partials.is_none() && self.sums.keys.is_none() {
            return Ok(());
        }
        let (heads, threads) = ((call.p.batch * call.p.kv_heads) as usize, FINISH_THREADS as usize);
        let most = (64 * self.sm_count).div_ceil(heads);
        let parts = (call.p.keys as usize).div_ceil(threads / 32).clamp(1, most);
        let shape = Shape::new(heads * parts, threads, 0)?;
        // SAFETY: the caller's promise.
        unsafe {
            queue.launch(FINISH_KEYS, shape, &[arg(call), arg(&(parts as i32))])?;
            let Some((_, totals)) = self.sums.keys else { return Ok(()) };
            let totals = totals.placed(scratch);
            if let Some(scores) = problem.grad_key_scores {
                totals.sum_into(&Shaped::new(&scores.permuted([0, 1, 3, 2])), queue)?;
            }
            let Some(mask) = key_mask(problem) else { return Ok(()) };
            let [batch, kv_heads, group, keys] = totals.shape;
            let view = View { head: 4 * keys as i64, row: 0, ..totals.view };
            Shaped { view, shape: [batch, kv_heads * group, 1, keys] }.sum_into(&mask, queue)
        }
    }

    fn placed(&self, problem: &BackwardProblem, scratch: Scratch) -> KeySchedule {
        let Sums { grad_q, lists, partials, keys, mask_copies } = self.sums;
        let address = |offset: Option<u64>| offset.map_or(0, |offset| scratch.bytes + offset);
        let view = |view: Option<View>| view.map(|view| scratch.place(view));
        let mask = view(mask_copies.map(|copies| copies.view))
            .or(full_mask(problem).map(|mask| mask.view));
        let KeySchedule { chains, key_tiles, finishes, .. } = self.schedule.fields;
        let is_short = finishes != 0 && (chains * key_tiles) as u32 == self.shape.grid[0];
        KeySchedule {
            tickets: if is_short { 0 } else { scratch.counters },
            turns: scratch.counters + size_of::<u32>() as u64,
            grad_q_sums: scratch.bytes + grad_q,
            lists: view(lists).unwrap_or_default(),
            partials: address(partials),
            key_sums: address(keys.map(|keys| keys.0)),
            key_totals: view(keys.map(|keys| keys.1.view)).unwrap_or_default(),
            mask_sums: mask.unwrap_or_default(),
            ..self.schedule.fields
        }
    }
}

impl Sums {
    fn plan(
        problem: &BackwardProblem,
        (params, backward): (&Params, &Backward),
        schedule: &Schedule,
        rows: usize,
        needs: &mut Needs,
    ) -> Self {
        let fields = &schedule.fields;
        let [batch, kv_heads, keys] =
            [params.batch, params.kv_heads, params.keys].map(|count| count as usize);
        let places = kv_heads * fields.places as usize;
        let grad_q = needs.reserve(4 * rows * fields.grad_q_columns as usize);
        let lists = schedule.has_lists.then(|| {
            let bytes = LIST_HEADER_BYTES + 4 * (fields.key_tiles * fields.tile_keys) as usize;
            needs.reserve_rows([schedule.runs, kv_heads, 1], bytes)
        });

        let writes_keys =
            is_direct(&backward.grad_k, params) && is_direct(&backward.grad_v, params);
        let partials = (schedule.has_lists || fields.segments > 1 || !writes_keys).then(|| {
            let floats = |dim| (dim as usize).next_multiple_of(SLICE_COLUMNS as usize);
            needs.reserve(4 * places * (floats(params.key_dim) + floats(params.value_dim)))
        });

        let wants_key_sums = problem.grad_key_scores.is_some() || key_mask(problem).is_some();
        let keys = wants_key_sums.then(|| {
            let heads = fields.heads_per_sum as usize;
            let sums = needs.reserve(4 * places * heads * KEY_SUM_SLOTS as usize);
            (sums, Shaped::reserve(needs, [batch, kv_heads, heads, keys]))
        });

        let mask_copies = full_mask(problem).and_then(|Shaped { shape, .. }| {
            let mut copies = shape;
            if shape[0] == 1 && !params.q_offsets.is_present() {
                copies[0] = fields.batch_step as usize;
            }
            if shape[1] == 1 {
                copies[1] = fields.head_step as usize;
            }
            (copies != shape).then(|| Shaped::reserve(needs, copies))
        });
        Self { grad_q, lists, partials, keys, mask_copies }
    }
}
