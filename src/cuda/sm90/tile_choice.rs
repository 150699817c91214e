//! The cost model that chooses a tile, how many heads of a group to pack into its rows, and whether
//! to split the keys.

use crate::cuda::kernel::{Kernel, Variant};
use crate::cuda::params::Params;
use crate::cuda::runtime::device::Device;

/// What a work tile's prologue and epilogue add to its mainloop.
const WORK_TILE_CYCLES: usize = 1000;
/// What stream-K's scheduler and the combine add to a call.
const SPLIT_CYCLES: usize = 6000;
/// What they add for each row of a tile, which goes through scratch.
const SPLIT_ROW_CYCLES: usize = 150;
/// More heads in a block would gain nothing, unless there are too few queries to fill it.
const MAX_PACK: usize = 16;
/// With this many blocks on the same keys, memory is no longer the limit.
const MAX_PARTITION_BLOCKS: usize = 4;

#[derive(Clone, Copy)]
pub struct Choice {
    pub kernel: Kernel,
    /// The query heads of a group that share a block's rows (GQA packing).
    pub pack: usize,
    /// The packs of heads in the whole batch. Each has a work tile for each block of queries.
    pub units: usize,
    pub block_tokens: usize,
    /// Under stream-K, the thread blocks of a partition.
    pub partition_blocks: Option<usize>,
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
        let mut best: Option<(usize, Self)> = None;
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
                let mut choice = Self {
                    kernel,
                    pack,
                    units: heads / pack,
                    block_tokens,
                    partition_blocks: None,
                };
                let mut cycles = if limits.invariant {
                    let rows = if has_lists { block_tokens * pack } else { tile.rows };
                    (tile.cycles << 20) / (rows * tile.keys)
                } else {
                    workload.whole_cycles(&choice)
                };
                if limits.splits
                    && !limits.invariant
                    && let Some((split, blocks)) = workload.split_cycles(&choice)
                    && split < cycles
                {
                    (cycles, choice.partition_blocks) = (split, Some(blocks));
                }
                // Of equals, the larger pack reads K and V fewer times.
                let beats = |(least, other): (usize, Self)| (cycles, other.pack) < (least, pack);
                if best.is_none_or(beats) {
                    best = Some((cycles, choice));
                }
            }
        }
        best.map(|(_, choice)| choice)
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
        // Lengths that only the device knows may leave a long work tile to finish alone.
        let uneven = params.is_ragged() && params.batch > 1 && work_tiles > 1;
        even.saturating_add(if uneven { cycles(longest) / 4 } else { 0 })
    }

    /// Under stream-K, with the blocks of a partition. `None` if its line is too long to count.
    fn split_cycles(&self, choice: &Choice) -> Option<(usize, usize)> {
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
            let mainloop = (rounds * tiles).div_ceil(partitions) * step;
            (
                mainloop
                    + rounds.div_ceil(partitions) * WORK_TILE_CYCLES
                    + SPLIT_CYCLES
                    + tile.rows * SPLIT_ROW_CYCLES,
                blocks,
            )
        })
    }
}
