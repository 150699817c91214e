//! Many rows: a block for each row tile.

use super::{
    Divisor, KEY_METADATA_BYTES, PREFILL_WARPS, Prepass, Tiling, Variant, variants, variants_16_bit,
};
use crate::cuda::driver::Device;
use crate::cuda::launch::{Kernel, Queue, Shape, arg};
use crate::cuda::params::{F32, Params};
use crate::cuda::quantize::{BYTE_TILE, Quantizer};
use crate::cuda::scratch::{Needs, Scratch};
use crate::error::Result;
use crate::request::Precision;

const WARPS: usize = PREFILL_WARPS as usize;

pub struct Prefill {
    kernel: Kernel,
    shape: Shape,
    tiling: Tiling,
    quantizer: Option<Quantizer>,
}

struct Block {
    variant: Variant,
    rows: usize,
    shared_bytes: usize,
}

impl Prefill {
    /// `None` if the heads are too wide, or if no kernel has this precision for the call.
    pub fn plan(
        params: &Params,
        precision: Precision,
        device: &Device,
        needs: &mut Needs,
    ) -> Result<Option<Self>> {
        let (block, quantizer) = match (precision, int8(params)) {
            (Precision::Exact, _) => (plain(params).or_else(|| general(params, device)), None),
            (Precision::Int8, Some(block)) => {
                let quantizer = Quantizer::plan(params, precision, false, needs);
                (quantizer.is_some().then_some(block), quantizer)
            }
            _ => (None, None),
        };
        let Some(Block { variant, rows, shared_bytes }) = block else {
            return Ok(None);
        };
        let mut tiling = Tiling::new(params, &variant, rows, params.out.element_size());
        let heads = params.query_batches() * params.kv_heads as usize;
        let row_tiles = params.tiles(params.group as usize, rows);
        let shape = Shape::new(
            heads * row_tiles * tiling.value_slices.value as usize,
            32 * WARPS,
            shared_bytes,
        )?;
        let key_bytes = (params.key_dim + params.value_dim) as usize * params.k.element_size();
        let heads_in_l2 = device.l2_bytes * 2 / 3 / (params.most_keys() * key_bytes).max(1);
        tiling.row_tiles = Divisor::new(row_tiles);
        tiling.section = heads_in_l2.clamp(1, heads) as i32;
        Ok(Some(Self { kernel: variant.kernel, shape, tiling, quantizer }))
    }

    /// The attention kernel comes first.
    pub fn kernels(&self) -> impl Iterator<Item = Kernel> {
        [self.kernel].into_iter().chain(self.quantizer.iter().flat_map(Quantizer::kernels))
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
        let tiling = prepass.attach(self.tiling, scratch);
        // SAFETY: the caller's promise.
        unsafe {
            let Some(quantizer) = &self.quantizer else {
                return queue.launch(self.kernel, self.shape, &[arg(params), arg(&tiling)]);
            };
            let copies = quantizer.copies(scratch);
            quantizer.launch(params, &copies, queue)?;
            queue.launch(self.kernel, self.shape, &[arg(params), arg(&tiling), arg(&copies)])
        }
    }
}

fn plain(params: &Params) -> Option<Block> {
    if !params.inputs_copy_as_16_bit() || !(1e-30..1e30).contains(&params.scale) {
        return None;
    }
    let variants = variants_16_bit!(params, Sm80PlainF16, "plain_f16", Sm80PlainBf16, "plain_bf16":
        (64, 32, 128, 1), (128, 32, 64, 1), (256, 16, 64, 1));
    plain_block(variants, params, 2)
}

fn int8(params: &Params) -> Option<Block> {
    const _: () = assert!(BYTE_TILE == 128);
    let variants = variants!(Sm80PlainInt8, "plain_int8": (128, 32, 64, 1));
    plain_block(variants, params, 1).filter(|_| params.keys > 0)
}

/// Q and K have elements of `key_size` bytes.
fn plain_block(variants: &[Variant], params: &Params, key_size: usize) -> Option<Block> {
    let featured = params.softcap != 0.0
        || params.page_size != 0
        || params.mask.is_present()
        || params.key_scores.is_present();
    let variant =
        Variant::choose(variants, params).filter(|_| !featured && params.out.vectorizable != 0)?;
    let (rows, keys) = (WARPS * variant.warp_rows, variant.warp_keys);
    let tile_bytes = ((rows + keys) * key_size + keys * 2) * variant.dim;
    Some(Block { variant, rows, shared_bytes: tile_bytes + rows * KEY_METADATA_BYTES as usize })
}

/// Where shared memory is short, some warps get no rows and only help to fetch.
fn general(params: &Params, device: &Device) -> Option<Block> {
    let variants: &[Variant] = if params.out.dtype == F32 {
        variants!(Sm80PrefillF32, "prefill_f32":
            (64, 32, 32, 2), (128, 32, 32, 1), (256, 16, 32, 1))
    } else {
        variants_16_bit!(params, Sm80PrefillF16, "prefill_f16", Sm80PrefillBf16, "prefill_bf16":
            (64, 32, 64, 2), (128, 32, 32, 2), (256, 16, 32, 2), (512, 16, 32, 1))
    };
    let variant = Variant::choose(variants, params)?;
    let ring_bytes = variant.ring_bytes(variant.warp_keys, params.out.element_size());
    [WARPS, WARPS / 2]
        .into_iter()
        .map(|warps| {
            let rows = warps * variant.warp_rows;
            Block { variant, rows, shared_bytes: variant.query_bytes(rows, params) + ring_bytes }
        })
        .find(|block| block.shared_bytes <= device.shared_bytes)
}
