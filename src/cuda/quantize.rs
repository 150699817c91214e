//! The passes that make the 8-bit modes' copies of Q, K and V.

use super::launch::{Kernel, Module, Queue, Shape, arg};
use super::params::{BF16, FP8, INT8, Params, View};
use super::scratch::{Needs, Scratch};
use crate::error::Result;
use crate::request::Precision;

include!(concat!(env!("OUT_DIR"), "/prepass_params.rs"));

const TILE: usize = BYTE_TILE as usize;
const SURVEY: Kernel = Kernel { module: Module::PrepassQuantize, name: c"kv_statistics" };
const QUANTIZE: Kernel = Kernel { module: Module::PrepassQuantize, name: c"quantize" };

pub struct Quantizer {
    /// Its views hold offsets into the scratch in place of addresses.
    copies: Quantized,
    survey: Option<Shape>,
    quantize: Shape,
}

impl Quantizer {
    /// `None` if the grid would be too large. `may_borrow_v`: the kernel can read V where it is.
    pub fn plan(
        params: &Params,
        precision: Precision,
        may_borrow_v: bool,
        needs: &mut Needs,
    ) -> Option<Self> {
        let key_type = if precision == Precision::Fp8 { FP8 } else { INT8 };
        let value_type = if precision == Precision::Int8 { BF16 } else { FP8 };
        // Rounding again what is already rounded would only add error.
        let keeps_qk = [params.q, params.k].iter().all(|view| view.dtype == key_type)
            && !params.q_zero.is_present()
            && !params.k_zero.is_present()
            && params.k_scale.row == 0;
        let keeps_v = params.v.dtype == FP8 && params.v_scale.row == 0;
        let borrows_v = may_borrow_v && params.v.dtype == BF16 && value_type == BF16;

        let (batch, kv_heads) = (params.batch as usize, params.kv_heads as usize);
        let (query_batches, heads) = (params.query_batches(), kv_heads * params.group as usize);
        let (key_tiles, query_tiles) =
            ((params.keys as usize).div_ceil(TILE), params.tiles(1, TILE));
        let parts = key_tiles.min(MAX_STATISTICS_PARTS as usize);
        let shape = |blocks| Shape::new(blocks, QUANTIZE_THREADS as usize, 0).ok();
        let key_blocks =
            (batch * kv_heads).checked_mul(if borrows_v { key_tiles } else { 2 * key_tiles })?;
        let quantize = shape(key_blocks.checked_add(query_batches * heads * query_tiles)?)?;
        let mut survey = shape(batch * kv_heads * parts)?;
        let surveys_v = value_type == FP8 && !keeps_v;
        survey.grid[1] += u32::from(surveys_v);

        let of_queries = [query_batches, heads, params.queries as usize];
        let of_keys = |rows| [batch, kv_heads, rows];
        let mut copy = |shape, dtype| {
            let size = View { dtype, ..View::default() }.element_size();
            View { dtype, ..needs.reserve_rows(shape, TILE * size) }
        };
        let copies = Quantized {
            q: copy(of_queries, key_type),
            k: copy(of_keys(key_tiles * TILE), key_type),
            v: copy(of_keys(if borrows_v { 0 } else { key_tiles * TILE }), value_type),
            q_metadata: needs.reserve_rows(of_queries, 2 * size_of::<f32>()),
            k_scales: needs.reserve_rows(of_keys(key_tiles), size_of::<f32>()),
            v_scales: needs.reserve_rows(of_keys(1), TILE * size_of::<f32>()),
            statistics: needs.reserve_rows(of_keys(2 * parts), TILE * size_of::<f32>()),
            parts: parts as i32,
            key_tiles: key_tiles as i32,
            query_tiles: query_tiles as i32,
            keeps_qk: keeps_qk.into(),
            keeps_v: keeps_v.into(),
            borrows_v: borrows_v.into(),
        };
        Some(Self { copies, survey: (!keeps_qk || surveys_v).then_some(survey), quantize })
    }

    pub fn kernels(&self) -> impl Iterator<Item = Kernel> {
        self.survey.map(|_| SURVEY).into_iter().chain([QUANTIZE])
    }

    pub fn copies(&self, scratch: Scratch) -> Quantized {
        let mut copies = self.copies;
        let Quantized { q, k, v, q_metadata, k_scales, v_scales, statistics, .. } = &mut copies;
        for view in [q, k, v, q_metadata, k_scales, v_scales, statistics] {
            *view = scratch.place(*view);
        }
        copies
    }

    /// # Safety
    /// This plan was made for `params`, and `copies` lie in scratch that meets its needs.
    pub unsafe fn launch(&self, params: &Params, copies: &Quantized, queue: &Queue) -> Result<()> {
        let passes = self.survey.into_iter().chain([self.quantize]);
        self.kernels().zip(passes).try_for_each(|(kernel, shape)| {
            // SAFETY: the caller's promise.
            unsafe { queue.launch(kernel, shape, &[arg(params), arg(copies)]) }
        })
    }
}
