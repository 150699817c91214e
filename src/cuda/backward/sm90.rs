//! Plans and launches the Hopper kernels of the backward pass.

use crate::cuda::declaration::{Template, Tile};
use crate::cuda::kernel::{Kernel, Variant};
use crate::cuda::params::{
    BOOL, Backward, BackwardSchedule, CONVERT_LAUNCH, F16, F32, HopperBackwardCall, MAIN_LAUNCH,
    Params, TERM_ROWS, VALUES_LAUNCH,
};
use crate::cuda::runtime::compiled::Function;
use crate::cuda::runtime::device::Device;
use crate::cuda::runtime::launch::{Queue, Shape, arg};
use crate::cuda::runtime::scratch::{Needs, Scratch};
use crate::cuda::sm90::input_layouts;
use crate::error::Result;

/// The kernels add lengths and positions in 32 bits.
const MAX_COUNT: usize = 1 << 29;
/// The keys whose dK and dV one warp holds.
const WARP_KEYS: usize = 16;
/// Over this sum of the head sizes, dV takes a launch of its own.
const MAX_FUSED_COLUMNS: usize = 256;
/// The most split work tiles for each multiprocessor, which bounds their scratch.
const MAX_SPLIT_WAVES: usize = 8;
/// The steps by which a KV tile should follow the one before it: enough for a turn at dQ to pass,
/// and few enough for Q, dO and dQ to still be in L2.
const LAG: usize = 2;
/// The same where a mask's empty tiles are skipped, so that KV tiles go at different speeds.
const SPARSE_LAG: usize = 4;
/// Under causality a unit's KV tiles end together, so the next ones start together, and each waits
/// for all before it. With more blocks on a unit that wait grows, and with fewer the misses in L2.
const BLOCKS_PER_UNIT: usize = 16;
/// Rotated KV tiles must run side by side, and no partition of the chip has fewer multiprocessors.
const MAX_ROTATED_TILES: usize = 8;

pub struct Plan {
    kernel: Kernel,
    shape: Shape,
    /// Its pointers are offsets in the scratch.
    schedule: BackwardSchedule,
}

impl Plan {
    /// `None`, with `needs` unchanged, if the variant has no tile for the call.
    pub fn new(
        variant: Variant,
        params: &Params,
        backward: &Backward,
        device: &Device,
        needs: &mut Needs,
    ) -> Result<Option<Self>> {
        let (Some(kernel), Template::Class(class)) =
            (variant.kernels_for(params).next(), variant.family.template)
        else {
            return Ok(None);
        };
        if backward.grad_mask.is_present() || !can_modify_scores(params) {
            return Ok(None);
        }
        let Some(schedule) = BackwardSchedule::new(kernel.tile, params, backward, device, needs)
        else {
            return Ok(None);
        };
        let block = (class.block)(kernel.types, kernel.tile);
        let blocks = device.sm_count.min(schedule.work_tiles as usize);
        let shape = Shape::new(blocks, block.threads, block.shared_bytes)?;
        Ok(Some(Self { kernel, shape, schedule }))
    }

    pub fn kernels(&self) -> impl Iterator<Item = Function> {
        [self.kernel.function].into_iter()
    }

    /// # Safety
    /// This plan was made for these parameters, `scratch` meets its needs, and the pre-passes were
    /// launched with it, the one for the row terms last.
    pub unsafe fn launch(
        &self,
        params: &Params,
        backward: &Backward,
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        let Tile { key_dim, value_dim, rows, keys, .. } = *self.kernel.tile;
        let mut call = HopperBackwardCall {
            params: *params,
            backward: *backward,
            schedule: self.schedule.placed(scratch),
            scale_over_cap: params.scale / params.softcap,
            ..HopperBackwardCall::default()
        };
        let [q, k, v] = input_layouts(params);
        let [grad_out, ..] =
            input_layouts(&Params { q: backward.grad_out, key_dim: params.value_dim, ..*params });
        q.encode([rows, 1], &mut call.q)?;
        k.encode([keys, 1], &mut call.k)?;
        v.encode([keys, 1], &mut call.v)?;
        grad_out.encode([rows, 1], &mut call.grad_out)?;
        let launches = [
            (MAIN_LAUNCH, true),
            (CONVERT_LAUNCH, self.schedule.converts_later != 0),
            (VALUES_LAUNCH, key_dim + value_dim > MAX_FUSED_COLUMNS),
        ];
        for (launch, _) in launches.into_iter().filter(|&(_, is_needed)| is_needed) {
            call.launch = launch;
            // SAFETY: the caller's promise.
            unsafe { queue.launch(self.kernel.function, self.shape, &[arg(&call)]) }?;
        }
        Ok(())
    }
}

/// Whether the kernels' ways with a softcap and a mask will do.
fn can_modify_scores(params: &Params) -> bool {
    let Params { mask, softcap, out, .. } = *params;
    // The hardware's tanh is off by up to 1.1e-5 of the logit, which must be lost in P's rounding.
    let largest_softcap = if out.dtype == F16 { 64.0 } else { 512.0 };
    // The mask is added to Q·K before anything else, and a tile's rows are indexed in 32 bits.
    let takes_mask = (mask.dtype == BOOL
        || softcap == 0.0 && [F32, out.dtype].contains(&mask.dtype))
        && mask.row.abs() < i64::from(i32::MAX / TERM_ROWS);
    softcap <= largest_softcap && (!mask.is_present() || takes_mask)
}

impl BackwardSchedule {
    /// `None` if a count is out of the kernels' range.
    fn new(
        tile: &Tile,
        params: &Params,
        backward: &Backward,
        device: &Device,
        needs: &mut Needs,
    ) -> Option<Self> {
        let (keys, batch) = (params.keys as usize, params.batch as usize);
        let (kv_tiles, sequences) = match params.k_offsets.is_present() {
            true => (keys / tile.keys + batch, 1),
            false => (keys.div_ceil(tile.keys), batch),
        };
        let heads = sequences * params.kv_heads as usize;
        let head_rows = backward.terms.tiles as usize * TERM_ROWS as usize;
        let query_heads = params.query_batches() * (params.kv_heads * params.group) as usize;
        let query_tiles = query_heads * head_rows / tile.rows;
        let counts = [keys, head_rows, heads * kv_tiles, query_tiles];
        if !counts.iter().all(|count| (1..MAX_COUNT).contains(count)) {
            return None;
        }

        let steps = Steps::estimate(tile, params);
        let splits = steps.best_splits(heads * kv_tiles, device.sm_count);
        // The tensor cores truncate as they add, which shows in dK and dV after this many rows.
        let max_rows = if params.out.dtype == F16 { 1 << 19 } else { 1 << 22 };
        if steps.longest / splits * tile.rows > max_rows {
            return None;
        }
        let units = heads * splits;
        let rotates = kv_tiles <= MAX_ROTATED_TILES
            && units * kv_tiles <= device.sm_count
            && params.has_left | params.has_right == 0
            && !backward.mask_blocks.is_present();
        // A last turn takes twice as long as another. Without a right bound or a rotation, one KV
        // tile would have them all.
        let converts_later =
            !rotates && params.has_right == 0 && params.typical_keys() > 2 * tile.keys;
        // A work tile is drawn every `mean / sm_count` steps, and the units of a section take turns.
        let lag = if backward.mask_blocks.is_present() { SPARSE_LAG } else { LAG };
        let spaced = (lag * device.sm_count * splits).div_ceil(steps.mean);
        let section_units = match (rotates, steps.mean < steps.longest) {
            (true, _) => 1,
            (false, true) => spaced.max(device.sm_count / BLOCKS_PER_UNIT).min(units),
            (false, false) => spaced.min(units),
        };

        let split_tiles = if splits > 1 { heads * kv_tiles } else { 0 };
        let summed_tiles = if keys > tile.keys { query_tiles } else { 0 };
        let counter = |index: usize| (index * size_of::<u32>()) as u64;
        let mut reserve = |rows: usize, columns| needs.reserve(rows * columns * size_of::<f32>());
        let schedule = Self {
            tile_counter: counter(0),
            turns: counter(1),
            arrivals: counter(1 + summed_tiles),
            grad_q_sums: reserve(summed_tiles * tile.rows, tile.key_dim),
            partials: reserve(split_tiles * splits * tile.keys, tile.key_dim + tile.value_dim),
            work_tiles: (units * kv_tiles) as i32,
            kv_tiles: kv_tiles as i32,
            units: units as i32,
            section_units: section_units as i32,
            sections: (units / section_units) as i32,
            splits: splits as i32,
            rotates: rotates.into(),
            converts_later: converts_later.into(),
            query_tiles: query_tiles as i32,
        };
        needs.counters = needs.counters.max(1 + summed_tiles + split_tiles * tile.keys / WARP_KEYS);
        Some(schedule)
    }

    fn placed(self, scratch: Scratch) -> Self {
        Self {
            tile_counter: scratch.counters + self.tile_counter,
            turns: scratch.counters + self.turns,
            arrivals: scratch.counters + self.arrivals,
            grad_q_sums: scratch.bytes + self.grad_q_sums,
            partials: scratch.bytes + self.partials,
            ..self
        }
    }
}

/// The steps of a KV tile: the query tiles that see it, in all the heads of its group.
struct Steps {
    longest: usize,
    mean: usize,
}

impl Steps {
    fn estimate(tile: &Tile, params: &Params) -> Self {
        let sequences = if params.q_offsets.is_present() { params.batch as usize } else { 1 };
        let queries = (params.queries as usize).div_ceil(sequences);
        let longest = queries.min(params.window_keys().saturating_add(tile.keys));
        let is_triangle = (params.has_left != 0) != (params.has_right != 0);
        let hidden =
            if is_triangle { longest * longest / params.typical_keys().max(longest) } else { 0 };
        let steps = |rows: usize| rows.div_ceil(tile.rows) * params.group as usize;
        Self { longest: steps(longest), mean: steps(longest - hidden / 2) }
    }

    /// Among how many work tiles to share each KV tile's steps, so that they fill the chip.
    fn best_splits(&self, kv_tiles: usize, sm_count: usize) -> usize {
        // In steps: a work tile's first loads and its epilogue, and saving and summing the splits.
        let overhead = |splits: usize| if splits == 1 { 3 } else { 6 + 2 * splits };
        let time = |&splits: &usize| {
            let duration = |steps: usize| steps.div_ceil(splits) + overhead(splits);
            let work_tiles = kv_tiles * splits;
            match self.mean == self.longest {
                true => work_tiles.div_ceil(sm_count) * duration(self.mean),
                false => duration(self.longest).max(work_tiles * duration(self.mean) / sm_count),
            }
        };
        let most = (MAX_SPLIT_WAVES * sm_count / kv_tiles).min(self.longest);
        (1..=most).min_by_key(time).unwrap_or(1)
    }
}
