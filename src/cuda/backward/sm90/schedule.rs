//! Cuts a backward pass into the work tiles of cuda/backward/sm90/params.h.

use crate::cuda::declaration::Tile;
use crate::cuda::kernel::Kernel;
use crate::cuda::params::{Backward, BackwardSchedule, F16, Params, TERM_ROWS};
use crate::cuda::runtime::device::Device;
use crate::cuda::runtime::scratch::{Needs, Scratch};
use crate::feature::Feature;

/// The kernels add lengths and positions in 32 bits.
const MAX_COUNT: usize = 1 << 29;
/// The keys whose dK and dV one warp holds.
const WARP_KEYS: usize = 16;
/// The most split work tiles for each multiprocessor, which bounds their scratch.
const MAX_SPLIT_WAVES: usize = 8;
/// The steps by which a work tile should follow the one before it: enough for a turn at dQ to pass,
/// and few enough for Q, dO and dQ to still be in L2.
const LAG: usize = 2;
/// The same where a mask's empty tiles are skipped, so that work tiles go at different speeds.
const SPARSE_LAG: usize = 4;
/// Rotated work tiles share a unit's steps evenly, and more than this many apart they miss in L2.
const MAX_ROTATED_LAG: usize = 3;
/// Under causality a unit's work tiles end together, so the next ones start together, and each
/// waits for all before it. With more blocks on a unit that wait grows, and with fewer the misses
/// in L2. Partners wait half as long, so long work tiles can have twice as many.
const BLOCKS_PER_UNIT: usize = 16;
/// With fewer KV tiles, a sequence's odd one would leave too large a share of the blocks idle.
const MIN_ODD_TILES: usize = 11;
/// Under a narrower window, partners would have too few steps in common.
const MIN_WINDOW_TILES: usize = 4;
/// A single wave of so few KV tiles loses more to starting clusters than it gains.
const MAX_BRIEF_TILES: usize = 8;

impl BackwardSchedule {
    /// `None` if a count is out of the kernels' range.
    pub(super) fn new(
        kernel: Kernel,
        params: &Params,
        backward: &Backward,
        device: &Device,
        needs: &mut Needs,
    ) -> Option<Self> {
        let tile = kernel.tile;
        let head_rows = backward.terms.tiles as usize * TERM_ROWS as usize;
        let query_heads = params.query_batches() * (params.kv_heads * params.group) as usize;
        let query_tiles = query_heads * head_rows / tile.rows;
        let counts = [params.keys as usize, head_rows, query_tiles];
        if !counts.iter().all(|count| (1..MAX_COUNT).contains(count)) {
            return None;
        }

        let steps = Steps::estimate(tile, params);
        let cut = |partners| Cut::new(tile, params, &steps, device.sm_count, partners);
        let alone = cut(0);
        let skips = backward.mask_blocks.is_present();
        let is_one_wave = alone.work_tiles() <= device.sm_count;
        let is_brief = is_one_wave && alone.unit_tiles <= MAX_BRIEF_TILES;
        let stays_in_l2 = steps.longest / alone.splits <= MAX_ROTATED_LAG * alone.unit_tiles;
        let is_unbounded = params.has_left | params.has_right == 0 && !skips;
        let rotates = is_unbounded && (is_brief || is_one_wave && stays_in_l2);
        let cut =
            if !rotates && !is_brief && takes_partner(kernel, params) { cut(1) } else { alone };
        let Cut { partners, clusters, heads, unit_tiles, splits } = cut;
        // The tensor cores truncate as they add, which shows in dK and dV after this many rows.
        let max_rows = if params.out.dtype == F16 { 1 << 19 } else { 1 << 22 };
        if steps.longest / splits * tile.rows > max_rows || cut.work_tiles() >= MAX_COUNT {
            return None;
        }
        // Without a right bound or a rotation, one work tile has all the last turns. They take
        // twice as long as others, for which only partners on narrow heads have time.
        let has_time = partners > 0 && tile.key_dim == 64;
        let converts_later =
            !rotates && params.has_right == 0 && params.typical_keys() > 2 * tile.keys && !has_time;
        // A work tile is drawn every `mean / clusters` steps, and a section's units take turns.
        let units = heads * splits;
        let lag = if skips { SPARSE_LAG } else { LAG };
        let spaced = (lag * clusters * splits).div_ceil(steps.mean);
        let unit_blocks = (steps.mean / 4).clamp(BLOCKS_PER_UNIT, BLOCKS_PER_UNIT << partners);
        let section_units = match (rotates, steps.mean < steps.longest) {
            (true, _) => 1,
            (false, true) => spaced.max(device.sm_count / unit_blocks).min(units),
            (false, false) => spaced.min(units),
        };

        let split_tiles = if splits > 1 { (heads * unit_tiles) << partners } else { 0 };
        let summed_tiles = if params.keys as usize > tile.keys { query_tiles } else { 0 };
        let counter = |index: usize| (index * size_of::<u32>()) as u64;
        let mut reserve = |rows: usize, columns| needs.reserve(rows * columns * size_of::<f32>());
        let schedule = Self {
            tile_counter: counter(0),
            turns: counter(1),
            arrivals: counter(1 + summed_tiles),
            grad_q_sums: reserve(summed_tiles * tile.rows, tile.key_dim),
            partials: reserve(split_tiles * splits * tile.keys, tile.key_dim + tile.value_dim),
            work_tiles: cut.work_tiles() as i32,
            unit_tiles: unit_tiles as i32,
            units: units as i32,
            section_units: section_units as i32,
            sections: (units / section_units) as i32,
            splits: splits as i32,
            partners: partners as i32,
            rotates: rotates.into(),
            converts_later: converts_later.into(),
            query_tiles: query_tiles as i32,
        };
        needs.counters = needs.counters.max(1 + summed_tiles + split_tiles * tile.keys / WARP_KEYS);
        Some(schedule)
    }

    pub(super) fn placed(self, scratch: Scratch) -> Self {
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

/// Whether blocks should come in clusters of two, which add up their dQ before it goes to L2.
fn takes_partner(kernel: Kernel, params: &Params) -> bool {
    let Tile { key_dim, keys, .. } = *kernel.tile;
    // The widest tiles have no room for what a partner sends, and masks skip steps.
    let is_able = key_dim < 256 && !kernel.family.supports.contains(Feature::Mask);
    let tiles = params.typical_keys().div_ceil(keys);
    let is_ragged = params.kv_lens.is_present() || params.k_offsets.is_present();
    let are_busy = tiles.is_multiple_of(2) && !is_ragged || tiles >= MIN_ODD_TILES;
    is_able && are_busy && params.window_keys() / keys >= MIN_WINDOW_TILES
}

/// The work tiles of a call, for clusters of one size.
#[derive(Clone, Copy)]
struct Cut {
    partners: usize,
    clusters: usize,
    /// KV heads, counted through the batch unless the keys are packed.
    heads: usize,
    unit_tiles: usize,
    splits: usize,
}

impl Cut {
    fn new(tile: &Tile, params: &Params, steps: &Steps, sm_count: usize, partners: usize) -> Self {
        let (keys, batch) = (params.keys as usize, params.batch as usize);
        let (cluster_keys, clusters) = (tile.keys << partners, sm_count >> partners);
        let (unit_tiles, sequences) = match params.k_offsets.is_present() {
            true => (keys / cluster_keys + batch, 1),
            false => (keys.div_ceil(cluster_keys), batch),
        };
        let heads = sequences * params.kv_heads as usize;
        let splits = steps.best_splits(heads * unit_tiles, clusters);
        Self { partners, clusters, heads, unit_tiles, splits }
    }

    fn work_tiles(&self) -> usize {
        self.heads * self.splits * self.unit_tiles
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
    fn best_splits(&self, tiles: usize, clusters: usize) -> usize {
        // In steps: a work tile's first loads and its epilogue, and saving and summing the splits.
        let overhead = |splits: usize| if splits == 1 { 3 } else { 6 + 2 * splits };
        let time = |&splits: &usize| {
            let duration = |steps: usize| steps.div_ceil(splits) + overhead(splits);
            let work_tiles = tiles * splits;
            match self.mean == self.longest {
                true => work_tiles.div_ceil(clusters) * duration(self.mean),
                false => duration(self.longest).max(work_tiles * duration(self.mean) / clusters),
            }
        };
        let most = (MAX_SPLIT_WAVES * clusters / tiles).min(self.longest);
        (1..=most).min_by_key(time).unwrap_or(1)
    }
}
