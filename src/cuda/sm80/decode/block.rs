//! The size of a decode kernel's block.

use crate::cuda::declaration::{MAX_DECODE_WARPS, Template};
use crate::cuda::kernel::Kernel;
use crate::cuda::params::{BASE_DECODE_WARPS, BLOCK_VALUES, Params};
use crate::cuda::runtime::device::Device;

/// The most rows that one block takes.
pub const MAX_DECODE_ROWS: usize = 64;
/// The warps that a multiprocessor has registers for.
const RESIDENT_WARPS: usize = 8;
/// The buffer of a cluster reduction starts with its barrier.
const CLUSTER_BARRIER_BYTES: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub kernel: Kernel,
    pub warps: usize,
    pub rows: usize,
    /// Without the buffer of a cluster reduction.
    pub shared_bytes: usize,
    /// How many such blocks a multiprocessor holds.
    pub resident: usize,
}

impl Block {
    /// For sequences of up to `rows` rows. `None` if the kernel cannot take them on this device.
    pub fn new(kernel: Kernel, params: &Params, rows: usize, device: &Device) -> Option<Self> {
        match kernel.family.template {
            Template::Sm80BaseDecode { multi_token: false } if params.most_queries() > 1 => None,
            Template::Sm80BaseDecode { .. } => Self::base(kernel, rows, device),
            Template::Sm80BlockDecode => Self::on_block_formats(kernel, params, device),
            _ => Self::largest(kernel, rows, device),
        }
    }

    /// The base kernel has one tile of rows, in registers, and a pipeline for each warp.
    fn base(kernel: Kernel, rows: usize, device: &Device) -> Option<Self> {
        let (warps, tile) = (BASE_DECODE_WARPS as usize, kernel.tile);
        let [_, k, v] = tile.sm80_row_bytes(kernel.types);
        let pipelines = warps * tile.stages * tile.keys * (k + v);
        let resident = device.resident_blocks(pipelines).min(RESIDENT_WARPS / warps);
        // Split-KV gives blocks equal work, so they must be spread evenly: leave no room for another.
        let shared_bytes =
            pipelines.max((device.shared_bytes / (resident + 1)).next_multiple_of(128));
        let block = Self { kernel, warps, rows: tile.rows, shared_bytes, resident };
        (rows <= tile.rows && resident > 0).then_some(block)
    }

    /// One tile of rows, and as many warps as fit, each with a pipeline of rows as they are stored.
    fn on_block_formats(kernel: Kernel, params: &Params, device: &Device) -> Option<Self> {
        let tile = kernel.tile;
        let blocks = tile.key_dim / BLOCK_VALUES as usize;
        let key_bytes = blocks * (params.k.block_bytes()? + params.v.block_bytes()?);
        let warp_bytes = tile.block_metadata_bytes() + tile.stages * tile.keys * key_bytes;
        let warps = tile.block_decode_warps(kernel.types).min(device.shared_bytes / warp_bytes);
        let shared_bytes = warps * warp_bytes;
        (warps > 0).then_some(Self { kernel, warps, rows: tile.rows, shared_bytes, resident: 1 })
    }

    fn largest(kernel: Kernel, rows: usize, device: &Device) -> Option<Self> {
        let tile = kernel.tile;
        let mut blocks = (0..=MAX_DECODE_WARPS.ilog2()).rev().map(|log_warps| {
            let warps = 1 << log_warps;
            let rows =
                rows.next_power_of_two().clamp(tile.rows, MAX_DECODE_ROWS.min(warps * tile.rows));
            // The warps' partial rows take the pipeline's place once the mainloop is over.
            let pipeline = kernel.pipeline_bytes(warps * tile.keys);
            let partials = kernel.partial_bytes(warps * tile.rows);
            let shared_bytes = kernel.query_bytes(rows) + pipeline.max(partials);
            let resident = device.resident_blocks(shared_bytes).min(RESIDENT_WARPS / warps);
            Self { kernel, warps, rows, shared_bytes, resident }
        });
        blocks.find(|block| block.resident > 0)
    }

    /// The buffer in which one block of a cluster receives every split of the rows that it finishes,
    /// for a sequence of any number of splits up to `splits`.
    pub fn cluster_buffer_bytes(&self, params: &Params, splits: usize) -> usize {
        let rows = params.most_rows().min(self.rows);
        let most = (1..=splits).map(|splits| rows.div_ceil(1 << splits.ilog2()) * splits).max();
        CLUSTER_BARRIER_BYTES + self.kernel.partial_bytes(most.unwrap_or(0))
    }
}
