//! Plans and launches the prefill kernels for compute capability 9.0.

mod decode;
mod schedule;
mod tile_choice;
mod tma;

pub use decode::Decode;
pub use schedule::{can_fold, value_dtype};
pub use tma::{can_map_inputs, can_map_mask, input_layouts};

use super::declaration::{Sm90Family, Types};
use super::kernel::Variant;
use super::params::{
    BOOL, BYTE_TILE, COMBINE_THREADS, Call, HOPPER_SHARED_BYTES, Params, Schedule, SplitKv,
};
use super::prepass::Prepass;
use super::quantize::Quantizer;
use super::runtime::compiled::{COMBINE_SPLITS, Function};
use super::runtime::device::Device;
use super::runtime::launch::{Queue, Shape, arg};
use super::runtime::scratch::{Needs, Scratch};
use crate::error::Result;
use schedule::{MAX_COUNT, can_cap, can_load_rows, loads_mask};
use tile_choice::{Choice, Limits};
use tma::Layout;

/// With more rows for a KV head, a cache in block formats is sooner decoded once, into a copy.
const MAX_BLOCK_ROWS: usize = 256;

pub struct Prefill {
    pub function: Function,
    pub quantizer: Option<Quantizer>,
    /// The kernel reads its bool mask as the bits that the summary packs.
    pub reads_mask_bits: bool,
    shape: Shape,
    /// The combine's, if the keys are split.
    combine: Option<Shape>,
    tile_keys: usize,
    /// The offset in scratch of the careful queue's links, if a block can take several work tiles.
    careful_links: Option<u64>,
    schedule: Schedule,
    /// The `Call` has this plan's tensor maps, which later launches only point at other memory.
    has_maps: bool,
}

impl Prefill {
    /// `None` if the variant has no tile for the call, or a count is out of the kernels' range.
    pub fn plan(
        variant: Variant,
        family: Sm90Family,
        params: &Params,
        prepass: &Prepass,
        invariant: bool,
        device: &Device,
        needs: &mut Needs,
    ) -> Option<Self> {
        if !(1..=MAX_COUNT).contains(&params.keys) || !can_cap(params, family) {
            return None;
        }
        let on_copies = matches!(variant.types, Types::Quantized { .. });
        let reads_mask_bits = params.mask.is_present()
            && !matches!(family, Sm90Family::KeyBias | Sm90Family::Gather)
            && !loads_mask(params, family);
        if loads_mask(params, family) && !can_map_mask(params) {
            return None;
        }
        let lists = &params.key_lists;
        if reads_mask_bits && (params.mask.dtype != BOOL || params.has_key_lists()) {
            return None;
        }
        let packable = match params.group as usize {
            _ if params.has_key_lists() && lists.heads_per_list == 1 => 1,
            // A block's tile of the mask has consecutive rows of one head.
            _ if params.mask.head != 0 && !reads_mask_bits => 1,
            // A block may not straddle two top-k lists, so its tokens are a power of two.
            group if prepass.lists() => 1 << group.trailing_zeros(),
            group => group,
        };
        let splits = !matches!(family, Sm90Family::Base | Sm90Family::KeyBias | Sm90Family::Gather);
        let limits = Limits { packable, splits, invariant };
        let choice = Choice::new(variant, params, limits, device)?;
        if family == Sm90Family::Base && choice.loses_to_split(params, limits, device) {
            return None;
        }
        if family == Sm90Family::Blocks
            && params.most_rows()
                > MAX_BLOCK_ROWS
                    * if params.q_offsets.is_present() { params.batch as usize } else { 1 }
        {
            return None;
        }
        let (function, tile) = (choice.kernel.function, choice.kernel.tile);
        // Where a list's rows leave more of a tile empty, the 16-bit kernels are faster.
        let fills_tile = 8 * choice.block_tokens * choice.pack >= 7 * tile.rows;
        if on_copies && params.has_key_lists() && !fills_tile && params.q.element_size() > 1 {
            return None;
        }
        let mut schedule = Schedule::new(params, family, choice, device)?;
        let listed = lists.places as usize * lists.keys as usize;
        // A tile of the 8-bit copies has one scale, so its halves cannot come from two blocks.
        if !(lists.keys as usize).is_multiple_of(if on_copies { tile.keys } else { tile.keys / 2 })
            || listed > MAX_COUNT as usize
            || (schedule.loads_rows != 0
                && (tile.key_dim != tile.value_dim || !can_load_rows(params, family)))
        {
            return None;
        }
        let work_tiles = schedule.work_tiles as usize;
        let (mut blocks, mut combine) = (work_tiles.min(device.sm_count), None);
        if let Some(split) = choice.split {
            schedule.split = SplitKv::new(params, choice, split, needs);
            blocks = split.partitions * split.partition_blocks;
            combine = Shape::new(2 * blocks, COMBINE_THREADS as usize, 0).ok();
        }
        let shape =
            Shape::new(blocks, tile.sm90_threads(family), HOPPER_SHARED_BYTES as usize).ok()?;

        let mut quantizer = None;
        if let Types::Quantized { qk, pv } = variant.types {
            // Whole tiles are read, and TMA pads only past the end of the cache.
            let may_borrow_v = !params.kv_lens.is_present()
                && !params.k_offsets.is_present()
                && params.v.vectorizable != 0
                && tma::input_layouts(params)[2].can_map();
            quantizer = Some(Quantizer::plan(params, qk, pv, may_borrow_v, needs)?);
            schedule.key_alignment = BYTE_TILE;
        }
        let counts = work_tiles > blocks && combine.is_none();
        needs.counters = needs.counters.max(usize::from(counts));
        let careful_links = counts.then(|| needs.reserve(work_tiles * size_of::<u32>()));
        Some(Self {
            function,
            quantizer,
            reads_mask_bits,
            shape,
            combine,
            tile_keys: tile.keys,
            careful_links,
            schedule,
            has_maps: false,
        })
    }

    pub fn combine_kernel(&self) -> Option<Function> {
        self.combine.map(|_| COMBINE_SPLITS)
    }

    /// # Safety
    /// This plan and `prepass` were made for `params`, `scratch` meets their needs, and `prepass`
    /// was launched with it. `call` is as this plan's last launch left it, if there was one.
    pub unsafe fn launch(
        &mut self,
        call: &mut Call,
        params: &Params,
        prepass: &Prepass,
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        // A copy of the mask moves with the scratch.
        self.has_maps &= call.params.mask.data == params.mask.data;
        (call.params, call.schedule, call.topk) = (*params, self.schedule, prepass.topk(scratch));
        call.page_inverse = u32::MAX / params.page_size.max(1) as u32;
        call.schedule.tile_counter = scratch.counters;
        call.schedule.careful_links = self.careful_links.map_or(0, |offset| scratch.bytes + offset);
        call.schedule.mask_blocks = prepass.mask_blocks(scratch);
        call.schedule.mask_bits = prepass.mask_bits(scratch);
        call.schedule.split = self.schedule.split.placed(scratch);
        match &self.quantizer {
            Some(quantizer) => {
                call.quantized = quantizer.copies(scratch);
                call.make_maps(call.quantized.layouts(params), self.tile_keys)?;
            }
            None if self.has_maps => call.move_maps()?,
            None => call.make_maps(tma::input_layouts(params), self.tile_keys)?,
        }
        self.has_maps = true;
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(quantizer) = &self.quantizer {
                quantizer.launch(params, &call.quantized, queue)?;
            }
            queue.launch(self.function, self.shape, &[arg(call)])?;
            let Some(shape) = self.combine else { return Ok(()) };
            queue.launch(COMBINE_SPLITS, shape, &[arg(params), arg(&call.schedule)])
        }
    }
}

impl Call {
    fn make_maps(&mut self, [q, k, v]: [Layout; 3], tile_keys: usize) -> Result<()> {
        let Schedule { pack, block_tokens, piece_keys, mask_rows, loads_rows, .. } = self.schedule;
        let keys = if piece_keys == 0 { tile_keys } else { piece_keys as usize };
        q.with_heads_inside_rows().encode([pack as usize, block_tokens as usize], &mut self.q)?;
        if loads_rows != 0 {
            return Ok(());
        }
        k.encode([keys, 1], &mut self.k)?;
        v.encode([keys, 1], &mut self.v)?;
        if piece_keys != 0 {
            v.encode([1, 1], &mut self.v_row)?;
        }
        if mask_rows != 0 {
            tma::mask_layout(&self.params).encode([mask_rows as usize, 1], &mut self.mask)?;
        }
        Ok(())
    }

    /// Points the maps at this call's Q, K and V. A mask at another address gets new maps.
    fn move_maps(&mut self) -> Result<()> {
        let Params { q, k, v, .. } = &self.params;
        tma::point_at(q, &mut self.q)?;
        if self.schedule.loads_rows != 0 {
            return Ok(());
        }
        tma::point_at(k, &mut self.k)?;
        tma::point_at(v, &mut self.v)?;
        if self.schedule.piece_keys == 0 { Ok(()) } else { tma::point_at(v, &mut self.v_row) }
    }
}
