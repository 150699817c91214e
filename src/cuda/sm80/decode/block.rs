//! The size of a decode kernel's block.

use crate::cuda::declaration::{Template, Types};
use crate::cuda::kernel::Kernel;
use crate::cuda::params::{
    BASE_DECODE_WARPS, BlockRows, GRANULE, KEY_METADATA_BYTES, MAX_DECODE_WARPS, Params,
};
use crate::cuda::runtime::device::Device;

/// The most rows that one block takes.
pub const MAX_DECODE_ROWS: usize = 64;
/// The warps that a multiprocessor has registers for.
const RESIDENT_WARPS: usize = 8;
/// The warp schedulers of a multiprocessor.
const SCHEDULERS: usize = 4;
/// The most blocks in a cluster.
pub(super) const MAX_CLUSTER: usize = crate::cuda::params::MAX_CLUSTER as usize;
/// Each tile of the base kernel reads the keys again. Up to this many bytes of each channel in all,
/// its quicker start makes up for that.
const MOST_REREAD_BYTES: usize = 1 << 17;
/// The buffer of a cluster reduction starts with its barrier.
const CLUSTER_BARRIER_BYTES: usize = 16;

/// What a block is sized for.
#[derive(Clone, Copy)]
pub(super) struct Work {
    /// The most that a sequence, or a key list, has.
    pub rows: usize,
    pub keys: usize,
    /// The call's sequences or key lists, each counted for every group of heads.
    pub units: usize,
}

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
    /// `None` if the kernel cannot take the work on this device.
    pub fn new(kernel: Kernel, params: &Params, work: Work, device: &Device) -> Option<Self> {
        match kernel.family.template {
            Template::Sm80BaseDecode { multi_token } => {
                let tiles = work.rows.div_ceil(kernel.tile.rows);
                let all_tiles = tiles * params.all_heads();
                let reads = work.keys.saturating_mul(all_tiles * params.k.element_size());
                let suits = match multi_token {
                    true => tiles == 1 || reads <= MOST_REREAD_BYTES,
                    false => tiles == 1 && params.most_queries() <= 1,
                };
                Self::base(kernel, device).filter(|_| suits)
            }
            Template::Sm80BlockDecode => Self::on_block_formats(kernel, params, work.keys, device),
            _ => Self::largest(kernel, params, work, device),
        }
    }

    /// The base kernel has one tile of rows, in registers, and a pipeline for each warp.
    fn base(kernel: Kernel, device: &Device) -> Option<Self> {
        let (warps, tile) = (BASE_DECODE_WARPS as usize, kernel.tile);
        let [_, k, v] = tile.sm80_row_bytes(kernel.types);
        let scales = if matches!(kernel.types, Types::ByteCache { .. }) {
            2 * KEY_METADATA_BYTES as usize
        } else {
            0
        };
        let pipelines = warps * tile.stages * tile.keys * (k + v + scales);
        let resident = device.resident_blocks(pipelines).min(RESIDENT_WARPS / warps);
        // Split-KV gives blocks equal work, so they must be spread evenly: leave no room for another.
        let shared_bytes =
            pipelines.max((device.shared_bytes / (resident + 1)).next_multiple_of(128));
        let block = Self { kernel, warps, rows: tile.rows, shared_bytes, resident };
        (resident > 0).then_some(block)
    }

    /// One tile of rows, and up to as many warps as fit, each with a pipeline of its own.
    fn on_block_formats(
        kernel: Kernel,
        params: &Params,
        keys: usize,
        device: &Device,
    ) -> Option<Self> {
        let tile = kernel.tile;
        let pitch = |cache, dim| BlockRows::new(cache, dim, &kernel).pitch as usize;
        let key_bytes = pitch(&params.k, params.key_dim) + pitch(&params.v, params.value_dim);
        let warp_bytes = tile.block_metadata_bytes() + tile.stages * tile.keys * key_bytes;
        let most = tile.block_decode_warps(kernel.types).min(device.shared_bytes / warp_bytes);
        // A short sequence is quickest spread over a whole cluster, with a scheduler for each warp.
        let short = keys <= MAX_CLUSTER * SCHEDULERS * tile.keys;
        let warps = if short { most.min(SCHEDULERS) } else { most };
        let shared_bytes = warps * warp_bytes;
        let resident = device.resident_blocks(shared_bytes).min(most.checked_div(warps)?);
        Some(Self { kernel, warps, rows: tile.rows, shared_bytes, resident })
    }

    /// As many teams of warps as fit, and then as many rows.
    fn largest(kernel: Kernel, params: &Params, work: Work, device: &Device) -> Option<Self> {
        let (tile, slices) = (kernel.tile, kernel.slices());
        let block = |teams: usize, rows: usize| {
            let mainloop = kernel.query_bytes(rows)
                + kernel.pipeline_bytes(params, teams * tile.keys)
                + kernel.exchange_bytes(teams * tile.rows);
            // The teams' partial rows take the mainloop's place once it is over.
            let shared_bytes = mainloop.max(kernel.partial_bytes(teams * tile.rows));
            let warps = teams * slices;
            let resident = device.resident_blocks(shared_bytes).min(RESIDENT_WARPS / warps);
            Self { kernel, warps, rows, shared_bytes, resident }
        };
        let rows = work.rows.next_power_of_two().clamp(tile.rows, MAX_DECODE_ROWS);
        // A wide head's Q is as large as the keys of several teams.
        let fewest_rows = if tile.is_wide() { tile.rows } else { rows };
        // Where sequences are many, small blocks work while their neighbours start and finish.
        let most = MAX_DECODE_WARPS as usize / slices;
        let teams = match 2 * work.units / device.sm_count {
            0..3 => most,
            3..5 => most / 2,
            _ => 2,
        };
        let teams = teams.max(rows / tile.rows).min(most);
        let mut blocks = halvings(teams, 1).flat_map(|teams| {
            let most = teams * tile.rows;
            halvings(rows.min(most), fewest_rows.min(most)).map(move |rows| block(teams, rows))
        });
        blocks.find(|block| block.resident > 0)
    }

    pub fn is_base(&self) -> bool {
        matches!(self.kernel.family.template, Template::Sm80BaseDecode { .. })
    }

    pub fn is_base_on_bytes(&self) -> bool {
        self.is_base() && matches!(self.kernel.types, Types::ByteCache { .. })
    }

    /// The granules of keys in one tile of the mainloop.
    pub fn step_granules(&self) -> usize {
        (self.warps / self.kernel.slices() * self.kernel.tile.keys).div_ceil(GRANULE as usize)
    }

    /// The buffer in which one block of a cluster receives every split of the rows that it finishes,
    /// for a sequence of any number of splits up to `splits`.
    pub fn cluster_buffer_bytes(&self, params: &Params, splits: usize) -> usize {
        let rows = params.most_rows().min(self.rows);
        let most = (1..=splits).map(|splits| rows.div_ceil(1 << splits.ilog2()) * splits).max();
        CLUSTER_BARRIER_BYTES + self.kernel.partial_bytes(most.unwrap_or(0))
    }
}

/// Powers of two, from `most` down to `least`.
fn halvings(most: usize, least: usize) -> impl Iterator<Item = usize> {
    (least.ilog2()..=most.ilog2()).rev().map(|log| 1 << log)
}
