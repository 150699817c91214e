//! Which decode kernel takes a call, and with what size of block.

use crate::cuda::driver::Device;
use crate::cuda::params::{F32, FP8, INT8, Params};
use crate::cuda::portable::{
    BASE_DECODE_WARPS, GRANULE, Variant, resident_blocks, variants, variants_16_bit,
};

/// The most rows that one block takes.
pub const FEW_ROWS: usize = 64;
/// The warps that a multiprocessor has registers for.
const RESIDENT_WARPS: usize = 8;
/// An inbox starts with its barrier.
const INBOX_HEADER_BYTES: usize = 16;

#[derive(Clone, Copy)]
pub(super) struct Block {
    pub variant: Variant,
    /// Of K and V in shared memory.
    pub element_size: usize,
    pub warps: usize,
    pub rows: usize,
    /// Without an inbox.
    pub shared_bytes: usize,
    /// On one multiprocessor.
    pub resident: usize,
}

impl Block {
    /// `None` unless the plain kernel takes the call.
    pub fn plain(params: &Params, device: &Device) -> Option<Self> {
        let variants = variants_16_bit!(params, Sm80DecodeF16, "plain_decode_f16", Sm80DecodeBf16, "plain_decode_bf16":
        (64, 16, 32, 2), (128, 16, 16, 2));
        let variant = Variant::choose(variants, params)?;
        let (warps, rows) = (BASE_DECODE_WARPS as usize, variant.warp_rows);
        let rings = warps * variant.stages * variant.warp_keys * 4 * variant.dim;
        let resident = resident_blocks(device, rings).min(RESIDENT_WARPS / warps);
        // If one more block fitted, they could be dealt out unevenly, and equal shares would not be.
        let shared_bytes = rings.max((device.shared_bytes / (resident + 1)).next_multiple_of(128));
        let takes = params.inputs_copy_as_16_bit()
            && [params.key_dim, params.value_dim] == [variant.dim as i32; 2]
            && params.page_size % GRANULE == 0
            && params.most_rows() <= rows
            && !(params.mask.is_present()
                || params.key_scores.is_present()
                || params.softcap != 0.0)
            && resident > 0;
        takes.then_some(Self { variant, element_size: 2, warps, rows, shared_bytes, resident })
    }

    /// The largest block that fits.
    pub fn general(params: &Params, rows: usize, device: &Device) -> Option<Self> {
        let (variant, element_size) = variant(params)?;
        let mut blocks = [8, 4, 2, 1].into_iter().map(|warps| {
            let rows = rows
                .next_power_of_two()
                .clamp(variant.warp_rows, FEW_ROWS.min(warps * variant.warp_rows));
            let walking = variant.ring_bytes(warps * variant.warp_keys, element_size);
            let merging = variant.partial_bytes(warps * variant.warp_rows);
            let shared_bytes = variant.query_bytes(rows, params) + walking.max(merging);
            let resident = resident_blocks(device, shared_bytes).min(RESIDENT_WARPS / warps);
            Self { variant, element_size, warps, rows, shared_bytes, resident }
        });
        blocks.find(|block| block.resident > 0)
    }

    /// Room for all the parts of the rows that one block finishes, however few of `parts` a sequence has.
    pub fn inbox_bytes(&self, params: &Params, parts: usize) -> usize {
        let rows = params.most_rows().min(self.rows);
        let most = (1..=parts).map(|parts| rows.div_ceil(1 << parts.ilog2()) * parts).max();
        INBOX_HEADER_BYTES + self.variant.partial_bytes(most.unwrap_or(0))
    }
}

/// The variant, and the size of an element of K or V in its shared memory.
fn variant(params: &Params) -> Option<(Variant, usize)> {
    if params.out.dtype == F32 {
        let variants = variants!(Sm80DecodeF32, "decode_f32":
            (64, 16, 16, 2), (128, 16, 16, 1), (256, 16, 16, 1), (512, 16, 16, 1));
        return Some((Variant::choose(variants, params)?, 4));
    }
    macro_rules! of_bytes {
        ($f16:literal, $bf16:literal) => {
            variants_16_bit!(params, Sm80DecodeF16, $f16, Sm80DecodeBf16, $bf16:
                (64, 16, 32, 2), (128, 16, 32, 2), (256, 16, 16, 2))
        };
    }
    let of_bytes: &[Variant] = match (params.k.dtype, params.v.dtype) {
        (INT8, INT8) => of_bytes!("decode_f16_int8", "decode_bf16_int8"),
        (FP8, FP8) => of_bytes!("decode_f16_fp8", "decode_bf16_fp8"),
        _ => &[],
    };
    let of_halves = variants_16_bit!(params, Sm80DecodeF16, "decode_f16", Sm80DecodeBf16, "decode_bf16":
        (64, 16, 32, 2), (128, 16, 16, 2), (256, 16, 16, 2), (512, 16, 16, 2));
    match Variant::choose(of_bytes, params) {
        Some(variant) => Some((variant, 1)),
        None => Some((Variant::choose(of_halves, params)?, 2)),
    }
}
