//! What prefill and decode share: a block's shared memory, and how a call is cut into tiles.

use crate::cuda::declaration::Tile;
use crate::cuda::kernel::Kernel;
use crate::cuda::params::{
    BLOCK_VALUES, BlockRows, Divisor, GRANULE, KEY_METADATA_BYTES, ListTiling, Params,
    QUERY_METADATA_BYTES, STATE_FLOATS, Tiling, View,
};
use crate::cuda::prepass::Prepass;
use crate::cuda::runtime::scratch::Scratch;

/// Shared memory, as cuda/sm80/mainloop.cuh lays it out.
impl Kernel {
    /// The warps of a team.
    pub(super) fn slices(&self) -> usize {
        self.tile.sm80_slices(self.family.template)
    }

    /// Of Q, with its metadata.
    pub(super) fn query_bytes(&self, rows: usize) -> usize {
        rows * (self.tile.sm80_row_bytes(self.types)[0] + QUERY_METADATA_BYTES as usize)
    }

    /// Of all stages of K and V, with their metadata.
    pub(super) fn pipeline_bytes(&self, params: &Params, keys: usize) -> usize {
        let [_, k, v] = self.tile.sm80_row_bytes(self.types);
        let v = if self.reads_value_in_key(params) { 0 } else { v };
        self.tile.stages * keys * (k + v + 2 * KEY_METADATA_BYTES as usize)
    }

    /// Of the slots in which the warps that have so many rows exchange their slices' scores.
    pub(super) fn exchange_bytes(&self, rows: usize) -> usize {
        match self.slices() {
            1 => 0,
            slices => slices * rows * self.tile.keys * size_of::<f32>(),
        }
    }

    /// Of rows of partial output, each with its softmax state.
    pub(super) fn partial_bytes(&self, rows: usize) -> usize {
        rows * (self.tile.value_dim + STATE_FLOATS as usize) * size_of::<f32>()
    }

    /// Whether a cache stays in shared memory as it is stored.
    fn keeps_stored_type(&self, cache: &View) -> bool {
        cache.element_size() == self.types.in_shared_memory()[1].size()
    }

    /// Widening gives V its scales and K none, so it needs a tile for each.
    fn reads_value_in_key(&self, params: &Params) -> bool {
        self.tile.is_wide() && params.value_is_in_key() && self.keeps_stored_type(&params.k)
    }
}

impl BlockRows {
    /// For a cache with heads of `dim`, as cuda/sm80/block_copy.cuh copies it. Zeros unless it is in
    /// a block format.
    pub(super) fn new(cache: &View, dim: i32, kernel: &Kernel) -> Self {
        let Some(block_bytes) = cache.block_bytes() else { return Self::default() };
        let bytes = kernel.tile.key_dim / BLOCK_VALUES as usize * block_bytes;
        let in_whole_pieces = dim as usize == kernel.tile.key_dim
            && cache.row != bytes as i64
            && (cache.row | cache.batch) % 16 == 0;
        let pitch = if in_whole_pieces { (bytes - 16).next_power_of_two() + 16 } else { bytes };
        Self { pitch: pitch as i32, in_whole_pieces: in_whole_pieces.into() }
    }
}

impl Tiling {
    /// What `RowTile` and `PageLookup` need.
    pub fn of_rows(params: &Params, tile_rows: usize) -> Self {
        let page_size = if params.page_size > 0 { params.page_size } else { i32::MAX };
        Self {
            tile_rows: tile_rows as i32,
            row_tiles: Divisor::new(params.row_tiles(params.most_queries(), tile_rows)),
            groups_per_kv_head: Divisor::new(params.group as usize / params.tile_group()),
            group: Divisor::new(params.tile_group()),
            page_size: Divisor::new(page_size as usize),
            ..Self::default()
        }
    }

    pub(super) fn new(params: &Params, kernel: &Kernel, tile_rows: usize) -> Self {
        let Tile { key_dim, value_dim, .. } = *kernel.tile;
        let as_stored = |view: &View| kernel.keeps_stored_type(view);
        let copies_whole = |view: &View, dim, sizes: &[usize]| {
            as_stored(view) && view.vectorizable != 0 && sizes.contains(&(dim as usize))
        };
        let lists = ListTiling::new(params, tile_rows);
        let whole_granules = copies_whole(&params.k, params.key_dim, &[key_dim, value_dim])
            && copies_whole(&params.v, params.value_dim, &[value_dim])
            && params.page_size % GRANULE == 0
            && lists.keys.value % GRANULE == 0;
        let has_extras =
            [params.key_scores, params.k_zero, params.v_zero].iter().any(View::is_present)
                || !as_stored(&params.k)
                || !as_stored(&params.v);
        Self {
            whole_granules: whole_granules.into(),
            has_extras: has_extras.into(),
            scales_by_key: (params.scales_vary(&params.k_scale)
                || params.scales_vary(&params.v_scale))
            .into(),
            widens: [params.q, params.k, params.v]
                .iter()
                .any(|view| view.element_size() == 1)
                .into(),
            lists,
            needs_of_partial_tiles: params.needs_of_partial_tiles(),
            k_blocks: BlockRows::new(&params.k, params.key_dim, kernel),
            v_blocks: BlockRows::new(&params.v, params.value_dim, kernel),
            value_in_key: kernel.reads_value_in_key(params).into(),
            ..Self::of_rows(params, tile_rows)
        }
    }

    /// This tiling, pointed at the results of the pre-passes.
    pub(super) fn with_results_of(&self, prepass: &Prepass, scratch: Scratch) -> Self {
        Self { topk: prepass.topk(scratch), mask_blocks: prepass.mask_blocks(scratch), ..*self }
    }
}
