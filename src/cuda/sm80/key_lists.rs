//! How the caller's key lists cut a call into tiles: see cuda/sm80/key_lists.cuh.

use crate::cuda::params::{
    Divisor, GRANULE, ListTiling, NEEDS_BOUNDS, NEEDS_MASK, NEEDS_VALUE_SCAN, Params,
};

/// With more rows to a list, at least half of a prefill block's warps have some.
const MAX_DECODE_LIST_ROWS: usize = 32;

impl Params {
    pub fn has_key_lists(&self) -> bool {
        self.key_lists.indices.is_present()
    }

    /// The keys that a list can name, if there are lists.
    pub fn listed_keys(&self) -> Option<usize> {
        self.has_key_lists().then(|| self.key_lists.places as usize * self.block_keys())
    }

    /// Whether so few rows share each list that the decode kernels take sequences of any length.
    pub fn has_few_rows_per_list(&self) -> bool {
        self.list_rows().is_some_and(|rows| rows <= MAX_DECODE_LIST_ROWS)
    }

    /// The rows of a group that share a list, if there are lists.
    pub(super) fn list_rows(&self) -> Option<usize> {
        self.has_key_lists().then(|| self.list_queries() * self.tile_group())
    }

    /// The lists of all groups of heads together.
    pub(super) fn list_count(&self) -> usize {
        let lists = (self.queries as usize).div_ceil(self.list_queries());
        if self.has_key_lists() { self.query_batches() * self.tile_groups() * lists } else { 0 }
    }

    /// The query heads that can share a tile of rows.
    pub(super) fn tile_group(&self) -> usize {
        let sharing = if self.has_key_lists() { self.key_lists.heads_per_list } else { self.group };
        sharing.min(self.group) as usize
    }

    /// How many such groups the query heads make.
    pub(super) fn tile_groups(&self) -> usize {
        self.kv_heads as usize * self.group as usize / self.tile_group()
    }

    /// The tiles of `tile_rows` that cover a group's rows of so many queries.
    pub(super) fn row_tiles(&self, queries: usize, tile_rows: usize) -> usize {
        let (lists, rest) = match self.list_rows() {
            Some(rows) => {
                let per_list = self.list_queries();
                (queries / per_list * rows.div_ceil(tile_rows), queries % per_list)
            }
            None => (0, queries),
        };
        lists + (rest * self.tile_group()).div_ceil(tile_rows)
    }

    /// What a KV tile needs if the mask or a list makes it partial.
    pub(super) fn needs_of_partial_tiles(&self) -> u32 {
        let when = |condition, needs| if condition { needs } else { 0 };
        // Of a list, only the keys that some row sees are loaded.
        let rows_differ = self.list_queries() > 1 && (self.has_left != 0 || self.has_right != 0);
        when(self.mask.is_present(), NEEDS_MASK | NEEDS_VALUE_SCAN)
            | when(self.has_key_lists(), NEEDS_BOUNDS | when(rows_differ, NEEDS_VALUE_SCAN))
    }

    fn list_queries(&self) -> usize {
        self.key_lists.rows.min(self.queries).max(1) as usize
    }

    /// A block that is longer than the cache can be cut to it.
    fn block_keys(&self) -> usize {
        self.key_lists.keys.min(self.keys).max(1) as usize
    }
}

impl ListTiling {
    pub(super) fn new(params: &Params, tile_rows: usize) -> Self {
        let Some(steps) = params.listed_keys() else { return Self::default() };
        let (queries, keys) = (params.list_queries(), params.block_keys());
        Self {
            steps: steps as i32,
            blocks: (params.keys as usize).div_ceil(keys) as i32,
            keys: Divisor::new(keys),
            queries: Divisor::new(queries),
            heads: Divisor::new(params.key_lists.heads_per_list as usize),
            tiles: Divisor::new(params.row_tiles(queries, tile_rows)),
            looks_ahead: (keys >= GRANULE as usize).into(),
        }
    }
}
