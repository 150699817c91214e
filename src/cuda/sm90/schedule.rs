//! How a call is cut into work tiles, for the kernels' persistent tile scheduler.

use super::tile_choice::{Choice, Split, block_keys};
use super::tma::ALIGNMENT;
use crate::cuda::declaration::{Sm90Family, Types, WARPGROUP_ROWS};
use crate::cuda::params::{
    APPROXIMATE_SOFTCAP, BOOL, Divisor, F16, FP8, INT8, Params, Schedule, SplitKv, SplitRecord,
    View,
};
use crate::cuda::runtime::device::Device;
use crate::cuda::runtime::scratch::{Needs, Scratch};

/// Leaves room for a tile past the last key, and for the tile counter to pass the last work tile.
pub const MAX_COUNT: i32 = i32::MAX - 1024;
/// The most keys in one TMA copy from a page.
const MAX_PIECE: i32 = 32;

impl Schedule {
    /// `None` if there are too many work tiles to count.
    pub(super) fn new(
        params: &Params,
        family: Sm90Family,
        choice: Choice,
        device: &Device,
    ) -> Option<Self> {
        let masked = loads_mask(params, family);
        let (units, pack) = (choice.units, choice.pack as i32);
        let blocks = params.tiles(1, choice.block_tokens);
        let work_tiles = units.checked_mul(blocks).filter(|&count| count <= MAX_COUNT as usize)?;

        // Work tiles of unequal length are sorted over as many heads as L2 can hold beside Q and
        // the output. Equal ones gain nothing from that.
        let head_bytes = params.typical_keys() * (params.key_dim + params.value_dim) as usize * 2;
        let cached = if params.has_right != 0 || params.mask.row != 0 {
            device.l2_bytes / 4 / head_bytes.max(1)
        } else {
            1
        };
        let section_units = (cached.max(1) * (params.group / pack) as usize).min(units);

        // The 8-bit copies are dense, and padded to whole tiles.
        let on_copies = matches!(choice.kernel.types, Types::Quantized { .. });
        let in_blocks = family == Sm90Family::Blocks;
        let loads_rows = in_blocks || (params.page_size % 8 != 0 && !on_copies);
        // An aligned tile can overhang the valid length, which only a copy in pieces can check.
        let has_lists = params.has_key_lists();
        let has_lengths = params.kv_lens.is_present() || params.k_offsets.is_present();
        let piece_keys = match params.page_size {
            _ if loads_rows || on_copies => 0,
            0 if (masked || has_lists) && has_lengths => MAX_PIECE,
            0 if !(params.key_lists.keys as usize).is_multiple_of(choice.kernel.tile.keys) => {
                MAX_PIECE
            }
            0 => 0,
            size => MAX_PIECE.min(1 << size.trailing_zeros()),
        };
        // A warpgroup's rows may begin and end within a token.
        let mask_rows = match params.mask.row {
            0 => 1,
            _ => (WARPGROUP_ROWS.div_ceil(choice.pack) + 1).min(WARPGROUP_ROWS),
        };
        let factor = if params.softcap == 0.0 { params.scale } else { params.softcap };
        let kv_head_tiles = (params.group / pack) as usize * blocks;
        let side_by_side = choice.split.map_or(1, |split| split.partition_blocks);
        Some(Self {
            work_tiles: work_tiles as i32,
            blocks: blocks as i32,
            is_one_wave: choice
                .split
                .map_or(work_tiles <= device.sm_count, |split| split.is_even)
                .into(),
            sections: (units / section_units) as i32,
            section_tiles: Divisor::new(section_units * blocks),
            section_units: Divisor::new(section_units),
            last_section_units: Divisor::new(section_units + units % section_units),
            sequence_units: Divisor::new(units / params.query_batches()),
            group: Divisor::new(params.group as usize),
            pack,
            pack_inverse: 65536_u32.div_ceil(pack as u32) as i32,
            block_tokens: choice.block_tokens as i32,
            piece_keys,
            // A tile of the mask starts where TMA can.
            key_alignment: piece_keys.max(if masked { ALIGNMENT } else { 1 }),
            scale_over_cap: params.scale / params.softcap,
            unfolded: (masked || !can_fold(factor)).into(),
            mask_rows: if masked { mask_rows as i32 } else { 0 },
            loads_rows: loads_rows.into(),
            k_scales_by_key: (in_blocks || params.scales_vary(&params.k_scale)).into(),
            v_scales_by_key: params.scales_vary(&params.v_scale).into(),
            half_dtype: if on_copies { params.out.dtype } else { value_dtype(params) },
            reads_once: (kv_head_tiles <= side_by_side).into(),
            ..Self::default()
        })
    }
}

impl SplitKv {
    /// It holds offsets into the scratch until [`Self::placed`].
    pub(super) fn new(
        params: &Params,
        choice: Choice,
        Split { partitions, partition_blocks, .. }: Split,
        needs: &mut Needs,
    ) -> Self {
        let slots = 2 * partitions * partition_blocks;
        let (slot_rows, row_pieces) =
            (choice.kernel.tile.rows, (params.value_dim as usize).next_multiple_of(16) / 4);
        Self {
            partitions: Divisor::new(partitions),
            partition_blocks: Divisor::new(partition_blocks),
            packs: Divisor::new(params.group as usize / choice.pack),
            block_tokens: Divisor::new(choice.block_tokens),
            most_keys: block_keys(params, params.most_keys(), choice.block_tokens).max(1) as i32,
            records: needs.reserve(slots * size_of::<SplitRecord>()),
            partials: needs.reserve(slots * slot_rows * row_pieces * size_of::<[f32; 4]>()),
            states: needs.reserve(slots * slot_rows * size_of::<[f32; 2]>()),
            slots: slots as i32,
            slot_rows: slot_rows as i32,
            row_pieces: row_pieces as i32,
        }
    }

    pub(super) fn placed(self, scratch: Scratch) -> Self {
        let [records, partials, states] =
            [self.records, self.partials, self.states].map(|offset| scratch.bytes + offset);
        Self { records, partials, states, ..self }
    }
}

/// Whether the row loader can copy K and V in pieces of 16 bytes, to which it has 32-bit offsets
/// unless they are in block formats.
pub fn can_load_rows(params: &Params, family: Sm90Family) -> bool {
    if family == Sm90Family::Blocks {
        let is_aligned = |view: &View| view.data.is_multiple_of(ALIGNMENT as u64);
        return params.q.vectorizable != 0 && is_aligned(&params.k) && is_aligned(&params.v);
    }
    let slots = if params.page_size == 0 { params.keys } else { params.page_size };
    [&params.k, &params.v].into_iter().all(|view| {
        let extents =
            [(view.batch, params.pool_pages), (view.head, params.kv_heads), (view.row, slots)];
        let last = extents.map(|(stride, size)| i128::from(stride) * i128::from(size - 1));
        last.iter().sum::<i128>() / 16 < i128::from(u32::MAX)
    })
}

/// The type in which the exact kernels multiply V. Unless an 8-bit V has to be multiplied by its
/// scales, f16 holds it exactly.
pub fn value_dtype(params: &Params) -> i32 {
    let in_bytes = [INT8, FP8].contains(&params.v.dtype);
    if in_bytes && !params.scales_vary(&params.v_scale) { F16 } else { params.out.dtype }
}

/// Whether TMA loads tiles of a mask. Otherwise it is read as bits, or as a key bias.
pub fn loads_mask(params: &Params, family: Sm90Family) -> bool {
    params.mask.is_present() && params.mask.dtype != BOOL && family == Sm90Family::General
}

/// Whether the softmax can take scores before they are multiplied by `factor`.
pub fn can_fold(factor: f32) -> bool {
    (1e-30..1e30).contains(&factor)
}

/// Whether the family takes this size of softcap. Only the general one has a precise tanh, and a
/// softmax on finished logits.
pub fn can_cap(params: &Params, family: Sm90Family) -> bool {
    let is_ordinary = (1.0..=APPROXIMATE_SOFTCAP as f32).contains(&params.softcap);
    params.softcap == 0.0 || is_ordinary || family == Sm90Family::General
}
