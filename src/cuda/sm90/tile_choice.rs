//! The cost model that chooses a tile, how many heads of a group to pack into its rows, and whether
//! to split the keys.

use crate::cuda::declaration::{Sm90Family, Template};
use crate::cuda::kernel::{Kernel, Variant};
use crate::cuda::params::{COMBINE_TILES, CUT_TILES, MIN_PARTITION_TILES, Params};
use crate::cuda::runtime::device::Device;

/// What a work tile's prologue and epilogue add to its mainloop.
const WORK_TILE_CYCLES: usize = 1000;
/// What stream-K's scheduler adds to a call.
const STREAM_K_CYCLES: usize = 2000;
/// What it adds where a block has to end one work tile and begin another.
const CUT_CYCLES: usize = 5000;
/// How much later than a base kernel a paged one starts, which a dense call needs for a split.
const PAGED_START_CYCLES: usize = 3500;
/// What the combine adds.
const COMBINE_CYCLES: usize = 3500;
/// What it adds for each row of a tile and 128 columns, if all multiprocessors have one to pass
/// through scratch.
const SPLIT_ROW_CYCLES: usize = 50;
/// No split reads the cache faster.
const MEMORY_BYTES_PER_CYCLE: f32 = 2500.0;
/// More heads in a block would gain nothing, unless there are too few queries to fill it.
const MAX_PACK: usize = 16;
/// With this many blocks on the same keys, memory is no longer the limit.
const MAX_PARTITION_BLOCKS: usize = 4;
/// Of more parts the combine reads less than a sector at a time. A call long enough to need them
/// can afford stream-K.
const MAX_EVEN_PARTS: usize = 64;

#[derive(Clone, Copy)]
pub struct Choice {
    pub kernel: Kernel,
    /// The query heads of a group that share a block's rows (GQA packing).
    pub pack: usize,
    /// The packs of heads in the whole batch. Each has a work tile for each block of queries.
    pub units: usize,
    pub block_tokens: usize,
    pub split: Option<Split>,
    /// The model's estimate.
    cycles: usize,
}

/// How the keys are split among thread blocks.
#[derive(Clone, Copy)]
pub struct Split {
    pub partitions: usize,
    pub partition_blocks: usize,
    /// A partition has a block for each work tile. Otherwise the schedule is stream-K.
    pub is_even: bool,
}

/// What the kernels and the caller allow.
#[derive(Clone, Copy)]
pub struct Limits {
    /// A pack divides this.
    pub packable: usize,
    pub splits: bool,
    /// The choice may depend on no length.
    pub invariant: bool,
}

impl Choice {
    /// The quickest of the variant's tiles. For batch-invariant results it is the quickest on an
    /// endless problem.
    pub fn new(variant: Variant, params: &Params, limits: Limits, device: &Device) -> Option<Self> {
        let heads = params.query_batches() * params.kv_heads as usize * params.group as usize;
        let workload = Workload::new(params, device);
        let kernels = variant.kernels_for(params);
        // A tile that is half padding is never the quickest.
        let too_large = 2 * kernels.clone().next()?.tile.value_dim;
        let mut best: Option<Self> = None;
        for kernel in kernels.take_while(|kernel| kernel.tile.value_dim < too_large) {
            let tile = kernel.tile;
            let has_lists = params.has_key_lists();
            let few_tokens = has_lists || (!limits.invariant && workload.queries < tile.rows);
            let most = limits.packable.min(if few_tokens { tile.rows } else { MAX_PACK });
            for pack in (1..most + 1).filter(|&pack| limits.packable.is_multiple_of(pack)) {
                // A block's tokens share a key list.
                let fits =
                    |tokens: &usize| (params.key_lists.rows as usize).is_multiple_of(*tokens);
                let block_tokens = (1..tile.rows / pack + 1).rfind(fits)?;
                let units = heads / pack;
                let mut choice = Self { kernel, pack, units, block_tokens, split: None, cycles: 0 };
                choice.cycles = if limits.invariant {
                    let rows = if has_lists { block_tokens * pack } else { tile.rows };
                    (tile.cycles << 20) / (rows * tile.keys)
                } else {
                    workload.whole_cycles(&choice)
                };
                if limits.splits && !limits.invariant {
                    let splits = [workload.even_split(&choice), workload.stream_k(&choice)];
                    for (mainloop, split) in splits.into_iter().flatten() {
                        let cycles = mainloop + workload.combine_cycles(&choice, split);
                        if cycles < choice.cycles {
                            (choice.cycles, choice.split) = (cycles, Some(split));
                        }
                    }
                }
                // Of equals, the larger pack reads K and V fewer times.
                if best.is_none_or(|best| (choice.cycles, best.pack) < (best.cycles, pack)) {
                    best = Some(choice);
                }
            }
        }
        best
    }

    /// Whether the paged family, whose tiles differ, would be quicker than this choice of the base
    /// family by splitting the keys.
    pub fn loses_to_split(&self, params: &Params, limits: Limits, device: &Device) -> bool {
        let paged = Variant::of_families(|family| {
            matches!(family.template, Template::Sm90Prefill(Sm90Family::Paged))
        });
        let limits = Limits { splits: true, ..limits };
        let least = (params.cache_bytes() / MEMORY_BYTES_PER_CYCLE) as usize + COMBINE_CYCLES;
        paged
            .filter(|variant| variant.types == self.kernel.types)
            .filter_map(|variant| Self::new(variant, params, limits, device))
            .filter(|paged| paged.split.is_some())
            .any(|paged| PAGED_START_CYCLES + paged.cycles.max(least) < self.cycles)
    }
}

/// The most keys that a block of this many tokens visits.
pub fn block_keys(params: &Params, keys: usize, tokens: usize) -> usize {
    let lists = &params.key_lists;
    match params.has_key_lists() {
        true => lists.places as usize * lists.keys as usize,
        false => keys.min(params.window_keys().saturating_add(tokens - 1)),
    }
}

/// What the cost of a call depends on, whatever the tile.
struct Workload<'a> {
    params: &'a Params,
    sm_count: usize,
    keys: usize,
    /// Of an average sequence.
    queries: usize,
}

impl<'a> Workload<'a> {
    fn new(params: &'a Params, device: &Device) -> Self {
        let queries = params.queries as usize * params.query_batches() / params.batch as usize;
        Self { params, sm_count: device.sm_count, keys: params.typical_keys(), queries }
    }

    /// The call takes as long as its longest work tile, or as its waves of average ones.
    fn whole_cycles(&self, choice: &Choice) -> usize {
        let (params, tile, tokens) = (self.params, choice.kernel.tile, choice.block_tokens);
        let longest = block_keys(params, self.keys, tokens);
        let triangle = params.has_right != 0 && longest == self.keys;
        let shortest =
            if triangle { longest.saturating_sub(self.queries) + tokens } else { longest };

        let cycles = |keys: usize| keys.div_ceil(tile.keys) * tile.cycles + WORK_TILE_CYCLES;
        let average = (cycles(longest) + cycles(shortest.min(longest))) / 2;
        let work_tiles = choice.units.saturating_mul(params.tiles(1, tokens));
        let even = cycles(longest).max(work_tiles.div_ceil(self.sm_count).saturating_mul(average));
        even.saturating_add(if work_tiles > 1 { self.imbalance(cycles(longest)) } else { 0 })
    }

    /// Lengths that only the device knows may leave a block with this much work to finish alone.
    fn imbalance(&self, cycles: usize) -> usize {
        if self.params.is_uneven() { cycles / 4 } else { 0 }
    }

    fn combine_cycles(&self, choice: &Choice, split: Split) -> usize {
        let rows = choice.block_tokens.min(self.queries) * choice.pack;
        let blocks = split.partitions * split.partition_blocks;
        COMBINE_CYCLES
            + SPLIT_ROW_CYCLES * rows * choice.kernel.tile.value_dim.div_ceil(128) * blocks
                / self.sm_count
    }

    /// `None` if there are too many work tiles to split each.
    fn even_split(&self, choice: &Choice) -> Option<(usize, Split)> {
        let (params, tile, tokens) = (self.params, choice.kernel.tile, choice.block_tokens);
        let work_tiles = choice.units.checked_mul(params.tiles(1, tokens))?;
        let tiles = |keys| block_keys(params, keys, tokens).div_ceil(tile.keys).max(1);
        let partitions = self
            .sm_count
            .checked_div(work_tiles)?
            .min(tiles(params.most_keys()))
            .min(MAX_EVEN_PARTS);
        (partitions > 1).then(|| {
            let step = tile.cycles + tile.cycles / 16;
            let mainloop = tiles(params.most_keys()).div_ceil(partitions) * step;
            let cycles = mainloop + self.imbalance(mainloop) + WORK_TILE_CYCLES;
            (cycles, Split { partitions, partition_blocks: work_tiles, is_even: true })
        })
    }

    /// `None` if its line is too long to count.
    fn stream_k(&self, choice: &Choice) -> Option<(usize, Split)> {
        let (params, tile, tokens) = (self.params, choice.kernel.tile, choice.block_tokens);
        let packs = params.group as usize / choice.pack;
        // Of a packed batch only the total is known. Each block then takes sequences of its own.
        let packed = params.q_offsets.is_present();
        let of_kv_head = packs * (params.queries as usize).div_ceil(tokens);
        let most = if packed { packs } else { of_kv_head };
        // Blocks that a round leaves over stand idle.
        let blocks = (1..MAX_PARTITION_BLOCKS.min(self.sm_count) + 1)
            .rfind(|&blocks| 16 * (most.next_multiple_of(blocks) - most) <= most)?;

        let tiles = |keys| block_keys(params, keys, tokens).div_ceil(tile.keys).max(1);
        let all_work_tiles = choice.units.checked_mul(params.tiles(1, tokens))?;
        let longest_line = all_work_tiles.checked_mul(tiles(params.most_keys()))?;
        let rounds =
            params.query_batches() * params.kv_heads as usize * of_kv_head.div_ceil(blocks);
        let (tiles, partitions) = (tiles(self.keys), self.sm_count / blocks);
        // The base kernels' step is a little shorter, and blocks that share no keys wait for memory.
        let step = tile.cycles + tile.cycles / if packed { 4 } else { 16 };
        (longest_line <= i32::MAX as usize / 2).then(|| {
            let share = |tiles: usize| tiles.max(MIN_PARTITION_TILES as usize);
            // As the device decides, in `StreamK::cut`.
            let (padded, saved) = match partitions / rounds.max(1) {
                0 | 1 => (share(tiles * rounds.div_ceil(partitions)), CUT_TILES + COMBINE_TILES),
                parts => (share(tiles.div_ceil(parts)), CUT_TILES),
            };
            let cut = share((rounds * tiles).div_ceil(partitions));
            let mainloop = match padded <= cut + saved as usize {
                true => padded * step,
                false => cut * step + CUT_CYCLES,
            };
            let cycles =
                mainloop + rounds.div_ceil(partitions) * WORK_TILE_CYCLES + STREAM_K_CYCLES;
            (cycles, Split { partitions, partition_blocks: blocks, is_even: false })
        })
    }
}
