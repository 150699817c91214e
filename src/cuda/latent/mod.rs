//! Plans and launches the kernels for latent attention and head size 512. They cut a call into work
//! tiles themselves, so the host only sizes the grid and the scratch.

mod tiling;

use super::kernel::Variant;
use super::params::{
    BF16, COMBINE_THREADS, Divisor, LATENT_COLUMNS, LATENT_TILES_PER_FLUSH, LATENT_TOTALS,
    LatentCall, LatentSplit, Params, TensorMap,
};
use super::runtime::compiled::{Function, LATENT_COMBINE_BF16, LATENT_COMBINE_F16};
use super::runtime::device::Device;
use super::runtime::launch::{Queue, Shape, arg};
use super::runtime::scratch::{Needs, Scratch};
use super::sm90::input_layouts;
use crate::error::Result;
use tiling::Tiling;

/// The kernels of cuda/sm90 take heads up to this size.
const SMALL_HEAD: i32 = 256;

pub struct Plan {
    pub function: Function,
    shape: Shape,
    tiling: Tiling,
    partials: Option<Partials>,
    /// The offset in scratch of the totals, if a row can be long enough to need them.
    totals: Option<u64>,
}

/// Split-KV's partial results: the kernel that joins them, and their offsets in scratch.
struct Partials {
    combine: Function,
    rows: usize,
    splits: u64,
    states: u64,
    outputs: u64,
}

impl Partials {
    fn reserve(params: &Params, blocks: usize, block_rows: usize, needs: &mut Needs) -> Self {
        let (slots, rows) = (2 * blocks, params.most_rows().min(block_rows));
        Self {
            combine: if params.out.dtype == BF16 {
                LATENT_COMBINE_BF16
            } else {
                LATENT_COMBINE_F16
            },
            rows,
            splits: needs.reserve(slots * size_of::<LatentSplit>()),
            states: needs.reserve(slots * rows * size_of::<[f32; 2]>()),
            outputs: needs.reserve(slots * rows * LATENT_COLUMNS as usize * size_of::<u16>()),
        }
    }
}

impl Plan {
    /// `None` if the variant has no tile for the call, or other kernels suit it better.
    pub fn new(
        variant: Variant,
        params: &Params,
        device: &Device,
        needs: &mut Needs,
    ) -> Option<Self> {
        if params.key_dim.max(params.value_dim) <= SMALL_HEAD || params.k.dtype != params.v.dtype {
            return None;
        }
        let kernel = variant.kernels_for(params).next()?;
        let tiling = Tiling::new(params, kernel.tile, device)?;
        let Tiling { cluster, clusters, .. } = tiling;
        let (blocks, block) = (clusters * cluster, kernel.block());
        let shape = Shape::new(blocks, block.threads, block.shared_bytes).ok()?;
        needs.counters = needs.counters.max(usize::from(tiling.units > clusters));
        // Keys that start within a KV tile reach into one more.
        let flushes =
            tiling.most_keys.div_ceil(kernel.tile.keys) + 1 > LATENT_TILES_PER_FLUSH as usize;
        Some(Self {
            function: kernel.function,
            shape: Shape { cluster: cluster as u32, ..shape },
            partials: tiling
                .may_split
                .then(|| Partials::reserve(params, blocks, tiling.block_rows, needs)),
            totals: flushes
                .then(|| needs.reserve(blocks * LATENT_TOTALS as usize * size_of::<f32>())),
            tiling,
        })
    }

    /// The kernel that follows [`Self::function`], if any.
    pub fn combine(&self) -> Option<Function> {
        self.partials.as_ref().map(|partials| partials.combine)
    }

    /// # Safety
    /// This plan was made for `params`, and `scratch` meets its needs.
    pub unsafe fn launch(&self, params: &Params, queue: &Queue, scratch: Scratch) -> Result<()> {
        let call = self.argument(params, scratch)?;
        // SAFETY: the caller's promise.
        unsafe { queue.launch(self.function, self.shape, &[arg(&call)]) }?;
        let Some(combine) = self.combine() else { return Ok(()) };
        let shape = Shape::new(call.partials.slots as usize, COMBINE_THREADS as usize, 0)?;
        // SAFETY: the same; the launch above writes all that this one reads of the scratch.
        unsafe { queue.launch(combine, shape, &[arg(params), arg(&call.partials)]) }
    }

    fn argument(&self, params: &Params, scratch: Scratch) -> Result<LatentCall> {
        let Tiling { block_rows, rows_per_query, most_keys, piece_keys, cluster, parts, .. } =
            self.tiling;
        let query_factor = query_factor(params);
        let mut call = LatentCall {
            k: TensorMap::default(),
            v: TensorMap::default(),
            params: *params,
            partials: Default::default(),
            tile_counter: scratch.counters,
            totals: self.totals.map_or(0, |offset| scratch.bytes + offset),
            piece_keys: piece_keys as i32,
            separate_v: (!params.value_is_in_key()).into(),
            rows_per_query: Divisor::new(rows_per_query),
            most_keys: most_keys as i32,
            parts: parts.unwrap_or(0) as i32,
            reads_once: (params.most_rows() <= cluster * block_rows).into(),
            query_factor,
            score_factor: params.scale / query_factor,
        };
        call.partials.cluster = cluster as i32;
        call.partials.slots = 2 * self.shape.grid[0] as i32;
        call.partials.group = Divisor::new(params.group as usize);
        if let Some(Partials { rows, splits, states, outputs, .. }) = self.partials {
            let partials = &mut call.partials;
            [partials.splits, partials.states, partials.outputs] =
                [splits, states, outputs].map(|offset| scratch.bytes + offset);
            partials.rows = rows as i32;
        }
        if piece_keys != 0 {
            // Whole tiles are read, so packed keys are mapped as one sequence, which TMA pads.
            let pool_pages = if params.k_offsets.is_present() { 1 } else { params.pool_pages };
            let [_, k, v] = input_layouts(&Params { pool_pages, ..*params });
            k.encode([piece_keys, 1], &mut call.k)?;
            if call.separate_v != 0 {
                v.encode([piece_keys, 1], &mut call.v)?;
            }
        }
        Ok(call)
    }
}

/// Over a bf16 cache, the largest power of two up to the scale and 1.
fn query_factor(params: &Params) -> f32 {
    const EXPONENT: u32 = 0x7f80_0000;
    match params.k.dtype {
        BF16 => f32::from_bits(params.scale.min(1.0).to_bits() & EXPONENT),
        _ => 1.0,
    }
}
