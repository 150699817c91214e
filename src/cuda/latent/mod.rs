//! Plans and launches the kernels for latent attention and head size 512. They cut a call into work
//! tiles themselves, so the host only sizes the grid and the scratch.

use super::declaration::Template;
use super::kernel::Variant;
use super::params::{
    BF16, COMBINE_THREADS, Divisor, LATENT_COLUMNS, LATENT_KEYS, LATENT_ROWS,
    LATENT_TILES_PER_FLUSH, LATENT_TOTALS, LatentCall, LatentSplit, Params, TensorMap,
};
use super::runtime::compiled::{Function, LATENT_COMBINE_BF16, LATENT_COMBINE_F16};
use super::runtime::device::Device;
use super::runtime::launch::{Queue, Shape, arg};
use super::runtime::scratch::{Needs, Scratch};
use super::sm90::input_layouts;
use crate::error::Result;

const ROWS: usize = LATENT_ROWS as usize;
const KEYS: usize = LATENT_KEYS as usize;
/// The kernels of cuda/sm90 take heads up to this size.
const SMALL_HEAD: i32 = 256;
/// The rows, keys and KV heads in all up to which the portable kernels win by starting sooner.
const TINY_CALL: [usize; 3] = [16, 256, 2];
/// The kernels count rows, keys and units in 32 bits, with room to round them up.
const MAX_COUNT: usize = 1 << 30;
/// Sequences of up to this many KV tiles are done before a combine would be.
const MOST_UNSPLIT_TILES: usize = 3;
const SHORT_PART_TILES: usize = 2;
/// With this many like units for each cluster, the last round wastes little.
const BALANCED_ROUNDS: usize = 16;

pub struct Plan {
    pub function: Function,
    shape: Shape,
    piece_keys: usize,
    rows_per_query: usize,
    most_keys: usize,
    parts: Option<usize>,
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
    fn reserve(params: &Params, blocks: usize, needs: &mut Needs) -> Self {
        let (slots, rows) = (2 * blocks, params.most_rows().min(ROWS));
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
        let size = [params.most_rows(), params.most_keys(), params.all_heads()];
        if size.iter().zip(TINY_CALL).all(|(&count, most)| count <= most) {
            return None;
        }
        let kernel = variant.kernels_for(params).next()?;
        let Template::Class(class) = kernel.family.template else { return None };
        let (lists, group) = (&params.key_lists, params.group as usize);
        let (rows_per_query, keys) = match params.has_key_lists() {
            false => (group, params.most_keys()),
            // A block's rows are one query's, and share one list.
            true if lists.rows != 1 || lists.heads_per_list < params.group => return None,
            true => (group.next_multiple_of(ROWS), lists.places as usize * lists.keys as usize),
        };
        let piece_keys = piece_keys(params);
        let cluster =
            if piece_keys != 0 && pairs_pay(params) && device.sm_count > 1 { 2 } else { 1 };
        let heads = params.query_batches() * params.kv_heads as usize;
        let units = heads.saturating_mul(params.tiles(rows_per_query, cluster * ROWS));
        let counts = [keys, params.keys as usize, params.queries as usize * rows_per_query, units];
        if counts.into_iter().any(|count| count > MAX_COUNT) {
            return None;
        }

        let (tiles, most_clusters) = (keys.div_ceil(KEYS), device.sm_count / cluster);
        let may_split = tiles > MOST_UNSPLIT_TILES
            && units * tiles <= MAX_COUNT
            && (params.is_ragged() || units < BALANCED_ROUNDS * most_clusters);
        let parts = if may_split { short_parts(params, units, tiles, most_clusters) } else { None };
        let most_parts = parts.unwrap_or(if may_split { tiles } else { 1 });
        let clusters = most_clusters.min(units * most_parts);
        let (blocks, block) = (clusters * cluster, (class.block)(kernel.types, kernel.tile));
        let shape = Shape::new(blocks, block.threads, block.shared_bytes).ok()?;
        needs.counters = needs.counters.max(usize::from(units > clusters));
        // Keys that start within a KV tile reach into one more.
        let flushes = tiles + 1 > LATENT_TILES_PER_FLUSH as usize;
        Some(Self {
            function: kernel.function,
            shape: Shape { cluster: cluster as u32, ..shape },
            piece_keys,
            rows_per_query,
            most_keys: keys,
            parts,
            partials: may_split.then(|| Partials::reserve(params, blocks, needs)),
            totals: flushes
                .then(|| needs.reserve(blocks * LATENT_TOTALS as usize * size_of::<f32>())),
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
        let query_factor = query_factor(params);
        let mut call = LatentCall {
            k: TensorMap::default(),
            v: TensorMap::default(),
            params: *params,
            partials: Default::default(),
            tile_counter: scratch.counters,
            totals: self.totals.map_or(0, |offset| scratch.bytes + offset),
            piece_keys: self.piece_keys as i32,
            separate_v: (!params.value_is_in_key()).into(),
            rows_per_query: Divisor::new(self.rows_per_query),
            most_keys: self.most_keys as i32,
            parts: self.parts.unwrap_or(0) as i32,
            reads_once: (params.most_rows() <= self.shape.cluster as usize * ROWS).into(),
            query_factor,
            score_factor: params.scale / query_factor,
        };
        call.partials.cluster = self.shape.cluster as i32;
        call.partials.slots = 2 * self.shape.grid[0] as i32;
        call.partials.group = Divisor::new(params.group as usize);
        if let Some(Partials { rows, splits, states, outputs, .. }) = self.partials {
            let partials = &mut call.partials;
            [partials.splits, partials.states, partials.outputs] =
                [splits, states, outputs].map(|offset| scratch.bytes + offset);
            partials.rows = rows as i32;
        }
        if self.piece_keys != 0 {
            // Whole tiles are read, so packed keys are mapped as one sequence, which TMA pads.
            let pool_pages = if params.k_offsets.is_present() { 1 } else { params.pool_pages };
            let [_, k, v] = input_layouts(&Params { pool_pages, ..*params });
            k.encode([self.piece_keys, 1], &mut call.k)?;
            if call.separate_v != 0 {
                v.encode([self.piece_keys, 1], &mut call.v)?;
            }
        }
        Ok(call)
    }
}

/// The parts of each unit, if even the longest leave a cluster so few KV tiles that balancing them
/// would take longer than it could save.
fn short_parts(params: &Params, units: usize, tiles: usize, clusters: usize) -> Option<usize> {
    let most = (clusters / units).max(1);
    // A part of one tile pays only for few rows, which are quick to combine.
    let least_tiles = if params.most_rows() <= ROWS / 4 { 1 } else { SHORT_PART_TILES };
    let part_tiles = tiles.div_ceil(most).max(least_tiles);
    (part_tiles <= SHORT_PART_TILES && !params.q_offsets.is_present())
        .then(|| tiles.div_ceil(part_tiles))
}

/// The keys of one TMA copy: a whole number of swizzle patterns within a page. 0 if the rows must be
/// gathered.
fn piece_keys(params: &Params) -> usize {
    match 1 << (params.page_size | LATENT_KEYS).trailing_zeros() {
        keys @ 8.. if !params.has_key_lists() && params.k.element_size() == 2 => keys,
        _ => 0,
    }
}

/// Whether to run blocks in pairs that share their loads. A sequence's last pair may be half empty.
fn pairs_pay(params: &Params) -> bool {
    let sequences = params.batch as usize / params.query_batches();
    let blocks = params.most_rows().div_ceil(sequences * ROWS);
    blocks.is_multiple_of(2) || blocks > 8
}

/// In bf16, the largest power of two up to the scale and 1.
fn query_factor(params: &Params) -> f32 {
    const EXPONENT: u32 = 0x7f80_0000;
    match params.out.dtype {
        BF16 => f32::from_bits(params.scale.min(1.0).to_bits() & EXPONENT),
        _ => 1.0,
    }
}
