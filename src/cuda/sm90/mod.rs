//! Plans and launches the prefill kernels for compute capability 9.0.

mod tile_choice;
mod tma;

mod schedule;

pub use schedule::can_fold;
pub use tma::{can_map_inputs, can_map_mask, input_layouts};

use super::declaration::{Types, WARPGROUP_ROWS};
use super::kernel::Variant;
use super::params::{BYTE_TILE, Call, HOPPER_SHARED_BYTES, Params, Schedule};
use super::prepass::Prepass;
use super::quantize::Quantizer;
use super::runtime::compiled::Function;
use super::runtime::device::Device;
use super::runtime::launch::{Queue, Shape, arg};
use super::runtime::scratch::{Needs, Scratch};
use crate::error::Result;
use schedule::{MAX_COUNT, loads_mask};
use tile_choice::Choice;
use tma::Layout;

pub struct Prefill {
    pub function: Function,
    pub quantizer: Option<Quantizer>,
    shape: Shape,
    tile_keys: usize,
    /// The offset in scratch of the careful queue's links, if a block can take several work tiles.
    careful_links: Option<u64>,
    schedule: Schedule,
    /// The `Call` has this plan's tensor maps, which later launches only point at other memory.
    has_maps: bool,
}

impl Prefill {
    /// `None` if the variant has no tile for the head sizes, or a count is out of the kernels' range.
    pub fn plan(
        variant: Variant,
        params: &Params,
        prepass: &Prepass,
        invariant: bool,
        device: &Device,
        needs: &mut Needs,
    ) -> Option<Self> {
        if !(1..=MAX_COUNT).contains(&params.keys) {
            return None;
        }
        // A block's tile of the mask is one row, or consecutive rows of one head.
        let packable = match params.mask.row == 0 && params.mask.head == 0 {
            false => 1,
            // A block may not straddle two top-k lists, so its tokens are a power of two.
            true if prepass.lists() => 1 << params.group.trailing_zeros(),
            true => params.group as usize,
        };
        let choice = Choice::new(variant, params, packable, device, invariant)?;
        let (function, tile) = (choice.kernel.function, choice.kernel.tile);
        let mut schedule = Schedule::new(params, choice, device)?;
        let work_tiles = schedule.work_tiles as usize;
        let blocks = work_tiles.min(device.sm_count);
        let shape = Shape::new(blocks, tile.sm90_threads(), HOPPER_SHARED_BYTES as usize).ok()?;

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
        needs.counters = needs.counters.max(usize::from(work_tiles > blocks));
        let careful_links =
            (work_tiles > blocks).then(|| needs.reserve(work_tiles * size_of::<u32>()));
        Some(Self {
            function,
            quantizer,
            shape,
            tile_keys: tile.keys,
            careful_links,
            schedule,
            has_maps: false,
        })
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
        call.schedule.tile_counter = scratch.counters;
        call.schedule.careful_links = self.careful_links.map_or(0, |offset| scratch.bytes + offset);
        call.schedule.mask_blocks = prepass.mask_blocks(scratch);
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
            queue.launch(self.function, self.shape, &[arg(call)])
        }
    }
}

impl Call {
    fn make_maps(&mut self, [q, k, v]: [Layout; 3], tile_keys: usize) -> Result<()> {
        let Schedule { pack, block_tokens, piece_keys, .. } = self.schedule;
        let keys = if piece_keys == 0 { tile_keys } else { piece_keys as usize };
        q.with_heads_inside_rows().encode([pack as usize, block_tokens as usize], &mut self.q)?;
        k.encode([keys, 1], &mut self.k)?;
        v.encode([keys, 1], &mut self.v)?;
        if piece_keys != 0 {
            v.encode([1, 1], &mut self.v_row)?;
        }
        if loads_mask(&self.params) {
            let rows = if self.params.mask.row == 0 { 1 } else { WARPGROUP_ROWS };
            tma::mask_layout(&self.params).encode([rows, 1], &mut self.mask)?;
        }
        Ok(())
    }

    /// Points the maps at this call's Q, K and V. A mask at another address gets new maps.
    fn move_maps(&mut self) -> Result<()> {
        let Params { q, k, v, .. } = &self.params;
        tma::point_at(q, &mut self.q)?;
        tma::point_at(k, &mut self.k)?;
        tma::point_at(v, &mut self.v)?;
        if self.schedule.piece_keys == 0 { Ok(()) } else { tma::point_at(v, &mut self.v_row) }
    }
}
