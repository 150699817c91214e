//! The portable prefill kernels that are classes: those for f32 and for short sequences.

use crate::cuda::crossover;
use crate::cuda::declaration::{Block, Phase};
use crate::cuda::kernel::{Kernel, Variant};
use crate::cuda::params::{Divisor, Params, TiledCall, Tiling};
use crate::cuda::prepass::Prepass;
use crate::cuda::runtime::compiled::Function;
use crate::cuda::runtime::device::Device;
use crate::cuda::runtime::launch::{Queue, Shape, arg};
use crate::cuda::runtime::scratch::Scratch;
use crate::error::Result;

pub struct ClassPrefill {
    pub function: Function,
    shape: Shape,
    tiling: Tiling,
}

impl ClassPrefill {
    /// `None` if the variant has no tile that suits the call and fits the device.
    pub fn plan(variant: Variant, params: &Params, device: &Device) -> Option<Self> {
        match variant.family.template.phase() {
            Phase::Short => Self::by_warp(variant, params, device),
            _ => Self::by_block(variant, params, device),
        }
    }

    /// A block for each tile of rows.
    fn by_block(variant: Variant, params: &Params, device: &Device) -> Option<Self> {
        let kernel = variant.kernels_for(params).next()?;
        let Block { threads, shared_bytes } = kernel.block();
        // Where shared memory is short, some warps get no rows and only help to load K and V.
        let (warps, warp_bytes) = (threads / 32, kernel.query_bytes(kernel.tile.rows));
        let idle = shared_bytes.saturating_sub(device.shared_bytes).div_ceil(warp_bytes);
        if idle >= warps {
            return None;
        }
        let (mut tiling, tiles) = tile(params, &kernel, (warps - idle) * kernel.tile.rows);
        let key_bytes = params.key_bytes();
        let heads_in_l2 = device.l2_bytes * 2 / 3 / (params.typical_keys() * key_bytes).max(1);
        tiling.section = heads_in_l2.clamp(1, heads(params)) as i32;
        let shape = Shape::new(tiles, threads, shared_bytes - idle * warp_bytes).ok()?;
        Some(Self { function: kernel.function, shape, tiling })
    }

    /// A warp for each tile of rows.
    fn by_warp(variant: Variant, params: &Params, device: &Device) -> Option<Self> {
        let kernel = variant.kernels_for(params).next()?;
        let Params { k, v, mask, .. } = params;
        let strided_mask = mask.is_present() && mask.column != mask.element_size() as i64;
        let far_apart = [k, v].iter().any(|view| i32::try_from(view.row).is_err());
        if !crossover::suits_short(params, kernel.tile.key_dim, device) || strided_mask || far_apart
        {
            return None;
        }
        let (tiling, tiles) = tile(params, &kernel, kernel.tile.rows);
        let threads = kernel.block().threads;
        let shape = Shape::new(tiles.div_ceil(threads / 32), threads, 0).ok()?;
        (tiles < 1 << 30).then_some(Self { function: kernel.function, shape, tiling })
    }

    /// # Safety
    /// This plan and `prepass` were made for `params`, and `prepass` was launched with `scratch`.
    pub unsafe fn launch(
        &self,
        params: &Params,
        prepass: &Prepass,
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        let tiling = self.tiling.with_results_of(prepass, scratch);
        let call = TiledCall { params: *params, tiling };
        // SAFETY: the caller's promise.
        unsafe { queue.launch(self.function, self.shape, &[arg(&call)]) }
    }
}

fn heads(params: &Params) -> usize {
    params.query_batches() * params.kv_heads as usize
}

/// Cuts the call into tiles of `rows`, and counts them.
fn tile(params: &Params, kernel: &Kernel, rows: usize) -> (Tiling, usize) {
    let row_tiles = params.tiles(params.group as usize, rows);
    let tiling = Tiling { row_tiles: Divisor::new(row_tiles), ..Tiling::new(params, kernel, rows) };
    (tiling, heads(params) * row_tiles)
}
