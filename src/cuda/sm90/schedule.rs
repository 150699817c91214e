//! How a call is cut into work tiles, for the kernels' persistent tile scheduler.

use super::tile_choice::Choice;
use super::tma::ALIGNMENT;
use crate::cuda::params::{Params, Schedule};
use crate::cuda::runtime::device::Device;

/// Leaves room for a tile past the last key, and for the tile counter to pass the last work tile.
pub const MAX_COUNT: i32 = i32::MAX - 1024;
/// The most keys in one TMA copy from a page.
const MAX_PIECE: i32 = 32;

impl Schedule {
    /// `None` if there are too many work tiles to count.
    pub(super) fn new(params: &Params, choice: Choice, device: &Device) -> Option<Self> {
        let masked = loads_mask(params);
        let (units, pack) = (choice.units, choice.pack as i32);
        let blocks = params.tiles(1, choice.block_tokens());
        let work_tiles = units.checked_mul(blocks).filter(|&count| count <= MAX_COUNT as usize)?;

        // Work tiles of unequal length are sorted over as many heads as L2 can hold beside Q and
        // the output. Equal ones gain nothing from that.
        let head_bytes = params.typical_keys() * (params.key_dim + params.value_dim) as usize * 2;
        let cached =
            if params.has_right != 0 { device.l2_bytes / 4 / head_bytes.max(1) } else { 1 };
        let section_units = (cached.max(1) * (params.group / pack) as usize).min(units);

        // An aligned tile can overhang the valid length, which only a copy in pieces can check.
        let piece_keys = match params.page_size {
            0 if masked && params.kv_lens.is_present() => MAX_PIECE,
            0 => 0,
            size => MAX_PIECE.min(1 << size.trailing_zeros()),
        };
        let factor = if params.softcap == 0.0 { params.scale } else { params.softcap };
        Some(Self {
            work_tiles: work_tiles as i32,
            blocks: blocks as i32,
            units: units as i32,
            section_units: section_units as i32,
            sections: (units / section_units) as i32,
            sequence_units: (units / params.query_batches()) as i32,
            pack,
            pack_inverse: 65536_u32.div_ceil(pack as u32) as i32,
            block_tokens: choice.block_tokens() as i32,
            piece_keys,
            // A bool mask has a byte for each key, so its tiles start where TMA can.
            key_alignment: piece_keys.max(if masked { ALIGNMENT } else { 1 }),
            scale_over_cap: params.scale / params.softcap,
            unfolded: (masked || !can_fold(factor)).into(),
            ..Self::default()
        })
    }
}

/// Whether TMA loads tiles of a mask. Beside key scores, a mask becomes part of the key bias.
pub fn loads_mask(params: &Params) -> bool {
    params.mask.is_present() && !params.key_scores.is_present()
}

/// Whether the softmax can take scores before they are multiplied by `factor`.
pub fn can_fold(factor: f32) -> bool {
    (1e-30..1e30).contains(&factor)
}
