//! Few rows: the keys are split among blocks.

mod block;
mod split;

pub use block::FEW_ROWS;

use super::{Divisor, GRANULE, Prepass, Split, Tiling};
use crate::cuda::driver::Device;
use crate::cuda::launch::{Kernel, Queue, Shape, arg};
use crate::cuda::params::Params;
use crate::cuda::scratch::{Needs, Scratch};
use crate::error::{Result, error};
use block::Block;

pub struct Decode {
    pub kernel: Kernel,
    shape: Shape,
    tiling: Tiling,
    /// With an offset in place of the address of the partial rows.
    split: Split,
}

impl Decode {
    /// No sequence walks more than `keys` keys.
    pub fn plan(
        params: &Params,
        keys: usize,
        invariant: bool,
        device: &Device,
        needs: &mut Needs,
    ) -> Result<Self> {
        let rows = params.most_rows();
        let block = match invariant {
            true => Block::general(params, FEW_ROWS, device),
            false => Block::plain(params, device).or_else(|| Block::general(params, rows, device)),
        };
        let block = block.ok_or_else(|| {
            error!(
                Unsupported,
                "head size {} needs more shared memory than this device's {} bytes",
                params.key_dim.max(params.value_dim),
                device.shared_bytes
            )
        })?;
        let tiling = Tiling::new(params, &block.variant, block.rows, block.element_size);
        let blocks_per_partition = params.kv_heads as usize
            * tiling.row_tiles.value as usize
            * tiling.value_slices.value as usize;
        let granules = keys.div_ceil(GRANULE as usize).max(1);
        let mut split = if invariant {
            split::invariant(params, granules)
        } else {
            split::quickest(params, granules, &block, blocks_per_partition, device)
        };
        split.blocks_per_partition = Divisor::new(blocks_per_partition);
        let blocks = split.partitions as usize * blocks_per_partition;
        let mut shape = Shape::new(blocks, 32 * block.warps, block.shared_bytes)?;

        if split.cluster_buffer != 0 {
            shape.cluster = split.splits_per_sequence.value as u32;
            shape.shared_bytes += block.inbox_bytes(params, shape.cluster as usize) as u32;
        } else if split.splits_per_sequence.value != 1 {
            split.partial_rows = rows.min(block.rows) as i32;
            split.partials = needs
                .reserve(block.variant.partial_bytes(2 * blocks * split.partial_rows as usize));
            needs.counters = needs.counters.max(blocks);
        }
        Ok(Self { kernel: block.variant.kernel, shape, tiling, split })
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
        let tiling = prepass.attach(self.tiling, scratch);
        let split = Split {
            arrivals: scratch.counters,
            partials: scratch.bytes + self.split.partials,
            ..self.split
        };
        // SAFETY: the caller's promise.
        unsafe { queue.launch(self.kernel, self.shape, &[arg(params), arg(&tiling), arg(&split)]) }
    }
}
