//! The portable prefill kernels that are classes: those for f32 and for short sequences.

use crate::cuda::declaration::{Block, Phase, Template};
use crate::cuda::kernel::{Kernel, Variant};
use crate::cuda::params::{Divisor, Params, TiledCall, Tiling};
use crate::cuda::prepass::Prepass;
use crate::cuda::runtime::compiled::Function;
use crate::cuda::runtime::device::Device;
use crate::cuda::runtime::launch::{Queue, Shape, arg};
use crate::cuda::runtime::scratch::Scratch;
use crate::error::Result;

/// Beyond this, kernels that share K and V through shared memory are faster.
const MAX_SHORT_KEYS: usize = 256;
/// With fewer, a warp's products are mostly padding, and decode's are no worse.
const MIN_SHORT_ROWS: usize = 9;

pub struct ClassPrefill {
    pub function: Function,
    shape: Shape,
    tiling: Tiling,
}

impl ClassPrefill {
    /// `None` if the variant has no tile that suits the call and fits the device.
    pub fn plan(variant: Variant, params: &Params, device: &Device) -> Option<Self> {
        match variant.family.template.phase() {
            Phase::Short => Self::by_warp(variant, params),
            _ => Self::by_block(variant, params, device),
        }
    }

    /// A block for each tile of rows.
    fn by_block(variant: Variant, params: &Params, device: &Device) -> Option<Self> {
        let fits = |kernel: &Kernel| block(kernel).shared_bytes <= device.shared_bytes;
        let kernel = variant.kernels_for(params).find(fits)?;
        let Block { threads, shared_bytes } = block(&kernel);
        let (mut tiling, tiles) = tile(params, &kernel, threads / 32 * kernel.tile.rows);
        let key_bytes = (params.key_dim + params.value_dim) as usize * params.k.element_size();
        let heads_in_l2 = device.l2_bytes * 2 / 3 / (params.typical_keys() * key_bytes).max(1);
        tiling.section = heads_in_l2.clamp(1, heads(params)) as i32;
        let shape = Shape::new(tiles, threads, shared_bytes).ok()?;
        Some(Self { function: kernel.function, shape, tiling })
    }

    /// A warp for each tile of rows.
    fn by_warp(variant: Variant, params: &Params) -> Option<Self> {
        let rows = params.queries as usize * params.group as usize;
        let mask = &params.mask;
        let strided_mask = mask.is_present() && mask.column != mask.element_size() as i64;
        if params.most_keys() > MAX_SHORT_KEYS || rows < MIN_SHORT_ROWS || strided_mask {
            return None;
        }
        let kernel = variant.kernels_for(params).next()?;
        let (tiling, tiles) = tile(params, &kernel, kernel.tile.rows);
        let threads = block(&kernel).threads;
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

fn block(kernel: &Kernel) -> Block {
    match kernel.family.template {
        Template::Class(class) => (class.block)(kernel.types, kernel.tile),
        _ => unreachable!("only classes are planned here"),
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
