//! Decode: few rows, whose keys are split among blocks (split-KV).

mod block;
mod split_kv;

pub use block::MAX_DECODE_ROWS;

use crate::cuda::kernel::Variant;
use crate::cuda::params::{Divisor, GRANULE, Params, Split, Tiling};
use crate::cuda::prepass::Prepass;
use crate::cuda::runtime::compiled::Function;
use crate::cuda::runtime::device::Device;
use crate::cuda::runtime::launch::{Queue, Shape, arg};
use crate::cuda::runtime::scratch::{Needs, Scratch};
use crate::error::Result;
use block::{Block, Work};

pub struct Decode {
    pub function: Function,
    shape: Shape,
    tiling: Tiling,
    /// Its `partials` is an offset into the scratch, not yet an address.
    split: Split,
}

impl Decode {
    /// No sequence visits more than `keys` keys. `None` if the variant has no block for the call.
    pub fn plan(
        variant: Variant,
        params: &Params,
        keys: usize,
        invariant: bool,
        device: &Device,
        needs: &mut Needs,
    ) -> Result<Option<Self>> {
        let list_rows = params.list_rows().unwrap_or(usize::MAX);
        let rows = params.most_rows().min(list_rows);
        let work = match invariant {
            true => Work { rows: MAX_DECODE_ROWS.min(list_rows), keys: usize::MAX, units: 0 },
            false => Work {
                rows,
                keys,
                units: params.list_count().max(params.batch as usize * params.tile_groups()),
            },
        };
        let kernel = variant.kernels_for(params).next();
        let Some(block) = kernel.and_then(|kernel| Block::new(kernel, params, work, device)) else {
            return Ok(None);
        };
        let tiling = Tiling::new(params, &block.kernel, block.rows);
        let blocks_per_partition = params.tile_groups() * tiling.row_tiles.value as usize;
        let granules = keys.div_ceil(GRANULE as usize).max(1);
        let mut split = if invariant {
            split_kv::invariant(params, granules)
        } else {
            split_kv::Grid { params, granules, block: &block, blocks_per_partition, device }
                .quickest()
        };
        split.blocks_per_partition = Divisor::new(blocks_per_partition);
        let blocks = split.partitions as usize * blocks_per_partition;
        let mut shape = Shape::new(blocks, 32 * block.warps, block.shared_bytes)?;

        if split.cluster_buffer != 0 {
            shape.cluster = split.splits_per_sequence.value as u32;
            shape.shared_bytes += block.cluster_buffer_bytes(params, shape.cluster as usize) as u32;
        } else if split.splits_per_sequence.value != 1 && split.partitions > 1 {
            split.partial_rows = rows.min(block.rows) as i32;
            let partial_rows = 2 * blocks * split.partial_rows as usize;
            split.partials = needs.reserve(block.kernel.partial_bytes(partial_rows));
            needs.counters = needs.counters.max(blocks);
        }
        Ok(Some(Self { function: block.kernel.function, shape, tiling, split }))
    }

    /// # Safety
    /// This plan and `prepass` were made for `params`, `scratch` meets their needs, and `prepass`
    /// was launched with it.
    pub unsafe fn launch(
        &self,
        params: &Params,
        prepass: &Prepass,
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        let tiling = self.tiling.with_results_of(prepass, scratch);
        let split = Split {
            arrivals: scratch.counters,
            partials: scratch.bytes + self.split.partials,
            ..self.split
        };
        // SAFETY: the caller's promise.
        unsafe {
            queue.launch(self.function, self.shape, &[arg(params), arg(&tiling), arg(&split)])
        }
    }
}
