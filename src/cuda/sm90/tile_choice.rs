//! The cost model that chooses a tile, and how many heads of a group to pack into its rows.

use crate::cuda::kernel::{Kernel, Variant};
use crate::cuda::params::Params;
use crate::cuda::runtime::device::Device;

/// What a work tile's prologue and epilogue add to its mainloop.
const WORK_TILE_CYCLES: usize = 1000;
/// More heads in a block would gain nothing, and leave too few tokens for each.
const MAX_PACK: usize = 16;

#[derive(Clone, Copy)]
pub struct Choice {
    pub kernel: Kernel,
    /// The query heads of a group that share a block's rows (GQA packing).
    pub pack: usize,
    /// The packs of heads in the whole batch. Each has a work tile for each block of queries.
    pub units: usize,
}

impl Choice {
    /// The quickest of the variant's tiles, with a pack that divides `packable`. For batch-invariant
    /// results it is the quickest on an endless problem, which depends on no length.
    pub fn new(
        variant: Variant,
        params: &Params,
        packable: usize,
        device: &Device,
        invariant: bool,
    ) -> Option<Self> {
        let heads = params.query_batches() * params.kv_heads as usize * params.group as usize;
        let workload = Workload::new(params, device);
        let kernels = variant.kernels_for(params);
        // A tile that is half padding is never the quickest.
        let too_large = 2 * kernels.clone().next()?.tile.value_dim;
        let mut best: Option<(usize, Self)> = None;
        for kernel in kernels.take_while(|kernel| kernel.tile.value_dim < too_large) {
            let tile = kernel.tile;
            for pack in
                (1..packable.min(MAX_PACK) + 1).filter(|&pack| packable.is_multiple_of(pack))
            {
                let choice = Self { kernel, pack, units: heads / pack };
                let cycles = if invariant {
                    (tile.cycles << 20) / (tile.rows * tile.keys)
                } else {
                    workload.cycles(&choice)
                };
                // Of equals, the larger pack reads K and V fewer times.
                let beats = |(least, other): (usize, Self)| (cycles, other.pack) < (least, pack);
                if best.is_none_or(beats) {
                    best = Some((cycles, choice));
                }
            }
        }
        best.map(|(_, choice)| choice)
    }

    pub fn block_tokens(&self) -> usize {
        self.kernel.tile.rows / self.pack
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
    fn cycles(&self, choice: &Choice) -> usize {
        let (params, tile, tokens) = (self.params, choice.kernel.tile, choice.block_tokens());
        let window = params.left.saturating_add(params.right).saturating_add(tokens as i64);
        let longest = self.keys.min(window as usize);
        let triangle = params.has_right != 0 && longest == self.keys;
        let shortest =
            if triangle { longest.saturating_sub(self.queries) + tokens } else { longest };

        let cycles = |keys: usize| keys.div_ceil(tile.keys) * tile.cycles + WORK_TILE_CYCLES;
        let average = (cycles(longest) + cycles(shortest.min(longest))) / 2;
        let work_tiles = choice.units.saturating_mul(params.tiles(1, tokens));
        cycles(longest).max(work_tiles.div_ceil(self.sm_count).saturating_mul(average))
    }
}
