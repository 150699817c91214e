//! The prefill kernels for compute capability 9.0.

mod maps;

mod tiles;

use cudarc::driver::sys::CUtensorMap;

use super::driver::Device;
use super::launch::{Kernel, Queue, Shape, arg};
use super::params::{INT8, Params, TopK, View};
use super::quantize::{BYTE_TILE, Quantized, Quantizer};
use super::scratch::{Needs, Scratch};
use crate::error::Result;
use crate::problem::AttentionProblem;
use maps::Layout;

use tiles::Choice;

include!(concat!(env!("OUT_DIR"), "/sm90_params.rs"));

/// Leaves room for a tile past the last key, and for the tile_counter drawn past the last work.
const MAX_COUNT: i32 = i32::MAX - 1024;
/// A copy from a page takes between these numbers of keys.
const MIN_PIECE: i32 = 8;
const MAX_PIECE: i32 = 32;
/// The copy engine starts only at multiples of this many bytes, and so of keys in a bool mask.
const MASK_ALIGNMENT: i32 = 16;
/// The rows of one consumer warpgroup.
const GROUP_ROWS: usize = 64;

/// The kernels' argument, as in cuda/hopper/work.cuh.
#[repr(C, align(128))]
struct Call {
    /// Q, K, V, V by single keys, and the mask.
    maps: [CUtensorMap; 5],
    params: Params,
    schedule: Schedule,
    quantized: Quantized,
    topk: TopK,
}

pub struct Plan {
    kernel: Kernel,
    shape: Shape,
    tile_keys: usize,
    quantizer: Option<Quantizer>,
    /// Kept between launches, which then only point its maps at other memory.
    call: Call,
    has_maps: bool,
}

impl Plan {
    /// `None` leaves the call to the portable kernels. `listed`: the dynamic mask drops keys, and
    /// has listed those to gather.
    pub fn new(
        problem: &AttentionProblem,
        params: &Params,
        listed: bool,
        device: &Device,
        needs: &mut Needs,
    ) -> Option<Self> {
        let (mask, scored) = (&params.mask, params.key_scores.is_present());
        let featured = mask.is_present() || params.softcap != 0.0 || params.page_size != 0;
        let eight_bit = tiles::eight_bit(problem.precision);
        let tiles = match eight_bit {
            Some(tiles) => (!featured && !scored).then_some(tiles)?,
            None if !can_copy(params) => return None,
            None if scored && (featured || !can_fold(params.scale)) => return None,
            None if listed => tiles::LISTED,
            None if scored => tiles::SCORED,
            None if mask.is_present() && !can_copy_mask(params) => return None,
            None if featured || !can_fold(params.scale) => tiles::GENERAL,
            None => tiles::PLAIN,
        };
        if params.out.vectorizable == 0 || !(1..=MAX_COUNT).contains(&params.keys) {
            return None;
        }
        // A block's mask is one row, or consecutive rows of one head.
        let packable = match mask.row == 0 && mask.head == 0 {
            false => 1,
            // Nor may a block straddle two lists, so its tokens are a power of two.
            true if listed => 1 << params.group.trailing_zeros(),
            true => params.group as usize,
        };
        let choice = Choice::new(tiles, params, packable, device, problem.batch_invariant)?;
        let mut schedule = Schedule::new(params, choice, device)?;
        let works = schedule.work_tiles as usize;
        let threads = (choice.tile.rows / GROUP_ROWS + 1) * 128;
        let shape =
            Shape::new(works.min(device.sm_count), threads, HOPPER_SHARED_BYTES as usize).ok()?;

        let mut quantizer = None;
        if eight_bit.is_some() {
            // Whole tiles are read, and the copy engine pads only past the end of the cache.
            let may_borrow_v = !params.kv_lens.is_present()
                && params.v.vectorizable != 0
                && layouts(params)[2].can_map();
            quantizer = Some(Quantizer::plan(params, problem.precision, may_borrow_v, needs)?);
            schedule.key_alignment = BYTE_TILE;
        }
        needs.counters = needs.counters.max(usize::from(works > device.sm_count));
        let (kernel, tile_keys) = (choice.kernel(params), choice.tile.keys);
        // SAFETY: it holds only numbers.
        let call = Call { schedule, ..unsafe { std::mem::zeroed() } };
        Some(Self { kernel, shape, tile_keys, quantizer, call, has_maps: false })
    }

    /// The attention kernel comes first.
    pub fn kernels(&self) -> impl Iterator<Item = Kernel> {
        [self.kernel].into_iter().chain(self.quantizer.iter().flat_map(Quantizer::kernels))
    }

    /// # Safety
    /// This plan was made for the parameters, and the scratch meets its needs. `mask_blocks` is
    /// absent, or the summary of their mask, and `topk` is that of their keys.
    pub unsafe fn launch(
        &mut self,
        params: &Params,
        mask_blocks: View,
        topk: TopK,
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        let call = &mut self.call;
        (call.params, call.topk) = (*params, topk);
        (call.schedule.tile_counter, call.schedule.mask_blocks) = (scratch.counters, mask_blocks);
        match &self.quantizer {
            Some(quantizer) => {
                call.quantized = quantizer.copies(scratch);
                call.make_maps(call.quantized.layouts(params), self.tile_keys)?;
            }
            None if self.has_maps => call.move_maps()?,
            None => call.make_maps(layouts(params), self.tile_keys)?,
        }
        self.has_maps = true;
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(quantizer) = &self.quantizer {
                quantizer.launch(params, &call.quantized, queue)?;
            }
            queue.launch(self.kernel, self.shape, &[arg(call)])
        }
    }
}

impl Call {
    fn make_maps(&mut self, [q, k, v]: [Layout; 3], tile_keys: usize) -> Result<()> {
        let Schedule { pack, block_tokens, piece_keys, .. } = self.schedule;
        let keys = if piece_keys == 0 { tile_keys } else { piece_keys as usize };
        let [q_map, k_map, v_map, v_row_map, mask_map] = &mut self.maps;
        q.with_heads_inside_rows().encode([pack as usize, block_tokens as usize], q_map)?;
        k.encode([keys, 1], k_map)?;
        v.encode([keys, 1], v_map)?;
        if piece_keys != 0 {
            v.encode([1, 1], v_row_map)?;
        }
        if self.params.mask.is_present() {
            let rows = if self.params.mask.row == 0 { 1 } else { GROUP_ROWS };
            mask_layout(&self.params).encode([rows, 1], mask_map)?;
        }
        Ok(())
    }

    /// A plan is for one mask, which stays where it is.
    fn move_maps(&mut self) -> Result<()> {
        let Params { q, k, v, .. } = &self.params;
        let used = if self.schedule.piece_keys == 0 { 3 } else { 4 };
        let mut maps = self.maps[..used].iter_mut().zip([q, k, v, v]);
        maps.try_for_each(|(map, view)| maps::point_at(view, map))
    }
}

impl Schedule {
    /// `None` if there are too many works to count.
    fn new(params: &Params, choice: Choice, device: &Device) -> Option<Self> {
        let masked = params.mask.is_present();
        let (units, pack) = (choice.units, choice.pack as i32);
        let blocks = params.tiles(1, choice.block_tokens());
        let works = units.checked_mul(blocks).filter(|&works| works <= MAX_COUNT as usize)?;

        // Works of unequal length are sorted over as many heads as the cache can hold beside Q and
        // the output. Equal ones gain nothing from that.
        let head_bytes = params.most_keys() * (params.key_dim + params.value_dim) as usize * 2;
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
            work_tiles: works as i32,
            blocks: blocks as i32,
            units: units as i32,
            section_units: section_units as i32,
            sections: (units / section_units) as i32,
            sequence_units: (units / params.query_batches()) as i32,
            pack,
            pack_inverse: 65536_u32.div_ceil(pack as u32) as i32,
            block_tokens: choice.block_tokens() as i32,
            piece_keys,
            key_alignment: piece_keys.max(if masked { MASK_ALIGNMENT } else { 1 }),
            scale_over_cap: params.scale / params.softcap,
            unfolded: (masked || !can_fold(factor)).into(),
            ..Self::default()
        })
    }
}

/// Whether the copy engine can fetch the mask.
fn can_copy_mask(params: &Params) -> bool {
    let mask = &params.mask;
    (mask.data as i64 | mask.batch | mask.head | mask.row) % i64::from(MASK_ALIGNMENT) == 0
        && mask.column == mask.element_size() as i64
        && params.keys <= MAX_COUNT / 4
        && mask_layout(params).can_map()
}

/// In bytes, and without the dimensions in which it is broadcast.
fn mask_layout(p: &Params) -> Layout {
    let mask = &p.mask;
    let size = |stride, size| if stride == 0 { 1 } else { size };
    let sizes = [
        size(mask.batch, p.query_batches() as i32),
        size(mask.head, p.kv_heads * p.group),
        size(mask.row, p.queries),
        p.keys * mask.column as i32,
    ];
    Layout::new(&View { dtype: INT8, ..*mask }, sizes)
}

/// Whether the softmax can take scores before they are multiplied by `factor`.
fn can_fold(factor: f32) -> bool {
    (1e-30..1e30).contains(&factor)
}

/// Whether the copy engine can fetch Q, K and V as they are.
fn can_copy(params: &Params) -> bool {
    params.inputs_copy_as_16_bit()
        && params.page_size % MIN_PIECE == 0
        && layouts(params).iter().all(Layout::can_map)
}

/// Of Q, K and V.
fn layouts(p: &Params) -> [Layout; 3] {
    let (blocks, keys) =
        if p.page_size == 0 { (p.batch, p.keys) } else { (p.pool_pages, p.page_size) };
    [
        Layout::new(&p.q, [p.query_batches() as i32, p.kv_heads * p.group, p.queries, p.key_dim]),
        Layout::new(&p.k, [blocks, p.kv_heads, keys, p.key_dim]),
        Layout::new(&p.v, [blocks, p.kv_heads, keys, p.value_dim]),
    ]
}

impl Quantized {
    /// Of Q, K and V.
    fn layouts(&self, p: &Params) -> [Layout; 3] {
        let of_queries = [p.query_batches() as i32, p.kv_heads * p.group, p.queries, BYTE_TILE];
        let of_keys = [p.batch, p.kv_heads, self.key_tiles * BYTE_TILE, BYTE_TILE];
        [
            Layout::new(&self.q, of_queries),
            Layout::new(&self.k, of_keys),
            if self.borrows_v != 0 { layouts(p)[2] } else { Layout::new(&self.v, of_keys) },
        ]
    }
}
