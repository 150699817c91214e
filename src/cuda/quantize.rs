//! The pre-passes that make the 8-bit precisions' copies of Q, K and V.

use super::declaration::Type;
use super::params::{
    BF16, BYTE_TILE, FP8, MAX_STATISTICS_PARTS, Params, QUANTIZE_THREADS, Quantized, SEEN_KEYS,
    TILE_QUALITY_BYTES, View,
};
use super::runtime::compiled::{Function, KV_STATISTICS, MARK_SEEN_KEYS, QUANTIZE};
use super::runtime::launch::{Queue, Shape, arg};
use super::runtime::scratch::{Needs, Scratch};
use crate::error::Result;

const TILE: usize = BYTE_TILE as usize;

pub struct Quantizer {
    /// Its views hold offsets into the scratch in place of addresses.
    copies: Quantized,
    /// The pass that finds the keys that no row sees, under a mask or key lists.
    marks: Option<Shape>,
    /// The pass that finds K's mean and V's maxima, if either is needed.
    statistics: Option<Shape>,
    quantize: Shape,
}

impl Quantizer {
    /// For products in the types `qk` and `pv`. With `may_borrow_v` the attention kernel can read V
    /// where it is. `None` if the grid would be too large, or the key lists' blocks are no multiples of
    /// half a tile.
    pub fn plan(
        params: &Params,
        qk: Type,
        pv: Type,
        may_borrow_v: bool,
        needs: &mut Needs,
    ) -> Option<Self> {
        let (key_type, value_type) = (qk.code(), pv.code());
        let (mask, lists) = (params.mask, params.key_lists);
        let hides = mask.is_present() || lists.indices.is_present();
        if lists.indices.is_present() && lists.keys % SEEN_KEYS != 0 {
            return None;
        }
        let paged = params.page_size > 0;
        let one_per_head = |scales: View| scales.row == 0 && (!paged || scales.batch == 0);
        // Rounding again what is already rounded would only add error.
        let keeps_qk = [params.q, params.k].iter().all(|view| view.dtype == key_type)
            && !params.q_zero.is_present()
            && !params.k_zero.is_present()
            && one_per_head(params.k_scale);
        let keeps_v = params.v.dtype == FP8 && one_per_head(params.v_scale);
        // Only a copy has zeros for the keys that no row sees.
        let borrows_v =
            may_borrow_v && !hides && !paged && params.v.dtype == BF16 && value_type == BF16;

        let (batch, kv_heads) = (params.batch as usize, params.kv_heads as usize);
        let (query_batches, heads) = (params.query_batches(), kv_heads * params.group as usize);
        // Packed keys have one packed copy, in which each sequence starts a new tile.
        let (keys, packed) = (params.keys as usize, params.k_offsets.is_present());
        let (copy_batches, key_tiles) =
            if packed { (1, keys / TILE + batch) } else { (batch, keys.div_ceil(TILE)) };
        let query_tiles = params.tiles(1, TILE);
        if key_tiles > i32::MAX as usize / TILE {
            return None;
        }
        let parts = key_tiles.min(MAX_STATISTICS_PARTS as usize);
        let shape = |blocks| Shape::new(blocks, QUANTIZE_THREADS as usize, 0).ok();
        let key_blocks = (copy_batches * kv_heads).checked_mul(if borrows_v {
            key_tiles
        } else {
            2 * key_tiles
        })?;
        let quantize = shape(key_blocks.checked_add(query_batches * heads * query_tiles)?)?;
        let mut statistics = shape(batch * kv_heads * parts)?;
        let needs_v_maxima = value_type == FP8 && !keeps_v;
        statistics.grid[1] += u32::from(needs_v_maxima);

        let of_queries = [query_batches, heads, params.queries as usize];
        let of_keys = |rows| [copy_batches, kv_heads, rows];
        let of_heads = |rows| [batch, kv_heads, rows];
        let mut copy = |shape, dtype| {
            let size = View { dtype, ..View::default() }.element_size();
            View { dtype, ..needs.reserve_rows(shape, TILE * size) }
        };
        let mut copies = Quantized {
            q: copy(of_queries, key_type),
            k: copy(of_keys(key_tiles * TILE), key_type),
            v: copy(of_keys(if borrows_v { 0 } else { key_tiles * TILE }), value_type),
            q_metadata: needs.reserve_rows(of_queries, 2 * size_of::<f32>()),
            k_scales: needs.reserve_rows(of_keys(key_tiles), size_of::<f32>()),
            quality: needs.reserve_rows(of_keys(key_tiles), TILE_QUALITY_BYTES as usize),
            v_scales: needs.reserve_rows(of_heads(1), TILE * size_of::<f32>()),
            statistics: needs.reserve_rows(of_heads(2 * parts), TILE * size_of::<f32>()),
            parts: parts as i32,
            key_tiles: key_tiles as i32,
            query_tiles: query_tiles as i32,
            keeps_qk: keeps_qk.into(),
            keeps_v: keeps_v.into(),
            borrows_v: borrows_v.into(),
            ..Quantized::default()
        };
        let mut marks = None;
        if hides {
            let heads = if mask.head == 0 && lists.indices.head == 0 { 1 } else { kv_heads };
            let blocks = keys.div_ceil(SEEN_KEYS as usize);
            let scans_rows = mask.row != 0;
            let threads = if scans_rows { 1024 } else { 128 };
            marks = Some(Shape::new(batch * heads * blocks, threads, 0).ok()?);
            copies.seen = needs.reserve_rows([batch, heads, blocks * SEEN_KEYS as usize], 1);
            copies.counts = needs.reserve_rows(of_heads(parts), size_of::<i32>());
        }
        if packed {
            let Quantized { k, v, k_scales, quality, .. } = &mut copies;
            (k.batch, v.batch) = (TILE as i64 * k.row, TILE as i64 * v.row);
            (k_scales.batch, quality.batch) = (k_scales.row, quality.row);
        }
        Some(Self {
            copies,
            marks,
            statistics: (!keeps_qk || needs_v_maxima).then_some(statistics),
            quantize,
        })
    }

    pub fn kernels(&self) -> impl Iterator<Item = Function> {
        self.passes().map(|(kernel, _)| kernel)
    }

    fn passes(&self) -> impl Iterator<Item = (Function, Shape)> {
        let passes = [
            (MARK_SEEN_KEYS, self.marks),
            (KV_STATISTICS, self.statistics),
            (QUANTIZE, Some(self.quantize)),
        ];
        passes.into_iter().filter_map(|(kernel, shape)| Some((kernel, shape?)))
    }

    pub fn copies(&self, scratch: Scratch) -> Quantized {
        let mut copies = self.copies;
        let Quantized { q, k, v, q_metadata, k_scales, quality, v_scales, statistics, .. } =
            &mut copies;
        for view in [q, k, v, q_metadata, k_scales, quality, v_scales, statistics] {
            *view = scratch.place(*view);
        }
        if self.marks.is_some() {
            (copies.seen, copies.counts) =
                (scratch.place(copies.seen), scratch.place(copies.counts));
        }
        copies
    }

    /// # Safety
    /// This plan was made for `params`, and `copies` lie in scratch that meets its needs.
    pub unsafe fn launch(&self, params: &Params, copies: &Quantized, queue: &Queue) -> Result<()> {
        self.passes().try_for_each(|(kernel, shape)| {
            // SAFETY: the caller's promise.
            unsafe { queue.launch(kernel, shape, &[arg(params), arg(copies)]) }
        })
    }
}
