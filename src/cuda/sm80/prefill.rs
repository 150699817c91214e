//! Portable prefill: a block for each tile of rows.

use crate::cuda::declaration::{Template, Types};
use crate::cuda::kernel::{Kernel, Variant};
use crate::cuda::params::{Divisor, Dropout, KEY_METADATA_BYTES, PREFILL_WARPS, Params, Tiling};
use crate::cuda::prepass::Prepass;
use crate::cuda::quantize::Quantizer;
use crate::cuda::runtime::compiled::Function;
use crate::cuda::runtime::device::Device;
use crate::cuda::runtime::launch::{Queue, Shape, arg};
use crate::cuda::runtime::scratch::{Needs, Scratch};
use crate::error::Result;

const WARPS: usize = PREFILL_WARPS as usize;

pub struct Prefill {
    pub function: Function,
    pub quantizer: Option<Quantizer>,
    shape: Shape,
    tiling: Tiling,
}

impl Prefill {
    /// `None` if the variant has no tile for the head sizes that fits the device.
    pub fn plan(
        variant: Variant,
        params: &Params,
        device: &Device,
        needs: &mut Needs,
    ) -> Result<Option<Self>> {
        let Some(kernel) = variant.kernels_for(params).next() else { return Ok(None) };
        let Some((rows, shared_bytes)) = block(&kernel, params, device) else { return Ok(None) };
        let mut quantizer = None;
        if let Types::Quantized { qk, pv } = kernel.types {
            // What the Hopper 8-bit kernels decline is faster on the exact ones there.
            if device.has_sm90_kernels {
                return Ok(None);
            }
            let Some(plan) = Quantizer::plan(params, qk, pv, false, needs) else { return Ok(None) };
            quantizer = Some(plan);
        }
        let mut tiling = Tiling::new(params, &kernel, rows);
        let heads = params.query_batches() * params.tile_groups();
        let row_tiles = match (params.has_key_lists(), params.q_offsets.is_present()) {
            (false, _) => params.tiles(params.group as usize, rows),
            (true, false) => tiling.row_tiles.value as usize,
            (true, true) => params.tiles(tiling.lists.tiles.value as usize, 1),
        };
        let threads = 32 * WARPS * kernel.slices();
        let shape = Shape::new(heads * row_tiles, threads, shared_bytes)?;
        let key_bytes = params.key_bytes();
        let heads_in_l2 = device.l2_bytes * 2 / 3 / (params.typical_keys() * key_bytes).max(1);
        tiling.row_tiles = Divisor::new(row_tiles);
        tiling.section =
            (heads_in_l2 * tiling.groups_per_kv_head.value as usize).clamp(1, heads) as i32;
        Ok(Some(Self { function: kernel.function, quantizer, shape, tiling }))
    }

    /// # Safety
    /// This plan and `prepass` were made for `params`, and `prepass` was launched with `scratch`.
    pub unsafe fn launch(
        &self,
        params: &Params,
        prepass: &Prepass,
        dropout: Dropout,
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        let tiling = Tiling { dropout, ..self.tiling.with_results_of(prepass, scratch) };
        // SAFETY: the caller's promise.
        unsafe {
            let Some(quantizer) = &self.quantizer else {
                return queue.launch(self.function, self.shape, &[arg(params), arg(&tiling)]);
            };
            let copies = quantizer.copies(scratch);
            quantizer.launch(params, &copies, queue)?;
            queue.launch(self.function, self.shape, &[arg(params), arg(&tiling), arg(&copies)])
        }
    }
}

/// The rows of a block and its shared memory, if the device has that much.
fn block(kernel: &Kernel, params: &Params, device: &Device) -> Option<(usize, usize)> {
    let (rows, keys) = (WARPS * kernel.tile.rows, kernel.tile.keys);
    let fits = |&(_, bytes): &(usize, usize)| bytes <= device.shared_bytes;
    if matches!(kernel.family.template, Template::Sm80BasePrefill) {
        // One tile each of K and V, and Q with each row's visible keys.
        let [q, k, v] = kernel.tile.sm80_row_bytes(kernel.types);
        return Some((rows, keys * (k + v) + rows * (q + KEY_METADATA_BYTES as usize)))
            .filter(fits);
    }
    // Where shared memory is short, some warps get no rows and only help to load K and V.
    let pipeline = kernel.pipeline_bytes(params, keys);
    let with_bytes =
        |rows| (rows, kernel.query_bytes(rows) + pipeline + kernel.exchange_bytes(rows));
    [rows, rows / 2, rows / 4].into_iter().map(with_bytes).find(fits)
}
