//! Which calls a latent kernel takes, and what the host settles of how they are cut.

use crate::cuda::declaration::Tile;
use crate::cuda::params::{LATENT_KEYS, LATENT_ROWS, Params};
use crate::cuda::runtime::device::Device;

/// The kernels count rows, keys and units in 32 bits, with room to round them up.
const MAX_COUNT: usize = 1 << 30;
/// The rows, keys and KV heads in all up to which the portable kernels start sooner than wgmma.
const TINY_CALL: [usize; 3] = [16, 256, 2];
/// A combine takes as long as this many KV tiles.
const COMBINE_TILES: usize = 3;
/// Among sequences of up to this many KV tiles, unequal lengths cost little.
const SHORT_TILES: usize = 8;
/// Parts of up to this many KV tiles are done before they could be balanced.
const SHORT_PART_TILES: usize = 2;
/// With this many like units for each cluster, the last round wastes little.
const BALANCED_ROUNDS: usize = 16;

/// A unit is a cluster's rows with all their keys.
pub struct Tiling {
    pub block_rows: usize,
    pub rows_per_query: usize,
    /// That a unit visits.
    pub most_keys: usize,
    /// In one TMA copy; 0 if the rows must be gathered.
    pub piece_keys: usize,
    /// The blocks of a cluster.
    pub cluster: usize,
    pub clusters: usize,
    pub units: usize,
    pub may_split: bool,
    /// Of each unit, unless the device decides.
    pub parts: Option<usize>,
}

impl Tiling {
    /// `None` if the call is out of the kernel's range, or another kernel suits it better.
    pub fn new(params: &Params, tile: &Tile, device: &Device) -> Option<Self> {
        let (lists, group) = (&params.key_lists, params.group as usize);
        let (rows_per_query, most_keys) = match params.has_key_lists() {
            false => (group, params.most_keys()),
            // A block's rows are one query's, and share one list.
            true if lists.rows != 1 || lists.heads_per_list < params.group => return None,
            true => (group.next_multiple_of(tile.rows), params.listed_keys()?),
        };
        let on_wgmma = tile.rows == LATENT_ROWS as usize;
        // For wgmma, bytes are widened on their way into a stage, which TMA cannot do.
        let widens = on_wgmma && params.k.element_size() == 1;
        let piece_keys = if widens || params.has_key_lists() { 0 } else { piece_keys(params) };
        let blocks = typical_blocks(params, tile);
        // A sequence's last pair may be half empty.
        let pairs_pay = blocks.is_multiple_of(2) || blocks > 8;
        let pairs = on_wgmma && piece_keys != 0 && pairs_pay && device.sm_count > 1;
        let cluster = if pairs { 2 } else { 1 };
        let heads = params.query_batches() * params.kv_heads as usize;
        let units = heads.saturating_mul(params.tiles(rows_per_query, cluster * tile.rows));
        let rows = params.queries as usize * rows_per_query;
        if [most_keys, params.keys as usize, rows, units].iter().any(|&count| count > MAX_COUNT) {
            return None;
        }

        let work = Work {
            units,
            tiles: most_keys.div_ceil(tile.keys),
            workers: device.sm_count / cluster,
        };
        let suits = match on_wgmma {
            true => !is_tiny(params),
            // Each block reads the keys again, which two can afford over bytes.
            false => {
                let most_blocks = if params.k.element_size() == 1 { 2 } else { 1 };
                params.value_is_in_key() && (blocks <= most_blocks || work.is_short())
            }
        };
        // Without wgmma, half of the blocks keep up with memory.
        let enough = if on_wgmma { work.workers } else { work.workers / 2 };
        let may_split = work.split_may_pay(enough)
            && units * work.tiles <= MAX_COUNT
            && (params.is_ragged() || units < BALANCED_ROUNDS * work.workers);
        let parts =
            if may_split { work.short_parts(params.most_rows().min(tile.rows)) } else { Some(1) };
        let most_parts = parts.unwrap_or(work.tiles);
        let is_packed = params.q_offsets.is_present();
        suits.then_some(Self {
            block_rows: tile.rows,
            rows_per_query,
            most_keys,
            piece_keys,
            cluster,
            clusters: work.workers.min(units.saturating_mul(most_parts)),
            units,
            may_split,
            parts: parts.filter(|_| !is_packed),
        })
    }
}

/// Units of so many KV tiles, for so many clusters.
struct Work {
    units: usize,
    tiles: usize,
    workers: usize,
}

impl Work {
    /// Whether all units run at once, and are soon done.
    fn is_short(&self) -> bool {
        let Self { units, tiles, workers } = *self;
        units <= workers && (tiles <= SHORT_TILES || units * tiles <= SHORT_PART_TILES * workers)
    }

    /// Whether a split could save more than its combine takes. With `enough` clusters at work, more
    /// would gain nothing.
    fn split_may_pay(&self, enough: usize) -> bool {
        self.tiles > SHORT_TILES
            || self.tiles * enough.saturating_sub(self.units) > COMBINE_TILES * enough
    }

    /// The parts of each unit of so many rows, if even the longest are too short to balance.
    fn short_parts(&self, rows: usize) -> Option<usize> {
        let most = (self.workers / self.units).max(1);
        // A part of one tile pays only for few rows, which are quick to combine.
        let least_tiles = if rows <= 16 { 1 } else { SHORT_PART_TILES };
        let part_tiles = self.tiles.div_ceil(most).max(least_tiles);
        (part_tiles <= SHORT_PART_TILES).then(|| self.tiles.div_ceil(part_tiles))
    }
}

fn is_tiny(params: &Params) -> bool {
    let size = [params.most_rows(), params.most_keys(), params.all_heads()];
    size.iter().zip(TINY_CALL).all(|(&count, most)| count <= most)
}

/// The blocks that read the same keys, in an average sequence.
fn typical_blocks(params: &Params, tile: &Tile) -> usize {
    let sequences = params.batch as usize / params.query_batches();
    match params.has_key_lists() {
        true => (params.group as usize).div_ceil(tile.rows),
        false => params.most_rows().div_ceil(sequences * tile.rows),
    }
}

/// The keys of one TMA copy: a whole number of swizzle patterns within a page, or else 0.
fn piece_keys(params: &Params) -> usize {
    match 1 << (params.page_size | LATENT_KEYS).trailing_zeros() {
        keys @ 8.. => keys,
        _ => 0,
    }
}
