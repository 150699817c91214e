//! Cuts a backward pass into the work items of cuda/backward/sm80/params.h.

use crate::cuda::params::{
    DENSE_RUNS, KeySchedule, PACKED_KEYS, PACKED_SEGMENTS, Params, TERM_ROWS,
};
use crate::error::{Result, error};

/// A shorter segment would spend too much of its time on its partial sums.
const MIN_SEGMENT_ROWS: usize = 512;
/// Under the dynamic mask a longer segment writes fewer partial sums, but visits more keys.
const MIN_LISTED_QUERIES: usize = 2048;
/// More tiles of a chain than this, running together, wait too long for their first turns.
const MAX_TILES_TOGETHER: usize = 8;

/// What decides the schedule, beside the parameters.
pub struct Workload {
    pub tile_rows: usize,
    pub tile_keys: usize,
    /// The thread blocks that the device runs at once.
    pub resident: usize,
    /// The same in the smallest partition of the device.
    pub surely_resident: usize,
    /// The dynamic mask's `keep`, if all rows choose among the same keys.
    pub listed_keep: Option<usize>,
    /// Whether all batches, and whether all heads, add to one gradient of the mask.
    pub shares_mask: [bool; 2],
    /// The order of a sequence's sums may not depend on the rest of the batch.
    pub is_invariant: bool,
    /// No tile is skipped for its mask, and dQ has the layout and the type that the kernel writes.
    pub may_finish: bool,
}

/// A schedule without its scratch.
pub struct Schedule {
    pub fields: KeySchedule,
    /// Those of all the sequences, whichever chains take them.
    pub runs: usize,
    pub has_lists: bool,
}

impl Schedule {
    pub fn new(params: &Params, work: &Workload) -> Result<Self> {
        let [batch, kv_heads, group, queries, keys] =
            [params.batch, params.kv_heads, params.group, params.queries, params.keys]
                .map(|count| count as usize);
        let Workload { tile_rows, tile_keys, resident, .. } = *work;
        let packs_queries = params.q_offsets.is_present();
        let shares_batches = work.shares_mask[0] && !packs_queries;
        let whole = queries.next_multiple_of(TERM_ROWS as usize);

        let listed = work.listed_keep.and_then(|keep| {
            let rows = (2 * keep).max(MIN_LISTED_QUERIES).next_multiple_of(TERM_ROWS as usize);
            let capacity = keep + rows.min(queries);
            (capacity < params.most_keys().min(params.window_keys().saturating_add(rows)))
                .then_some((rows, capacity.div_ceil(tile_keys)))
        });
        let (packing, segment_rows, key_tiles) = match listed {
            Some((rows, tiles)) if packs_queries => (PACKED_SEGMENTS, rows, tiles),
            Some((rows, tiles)) => (DENSE_RUNS, rows, tiles),
            None if params.k_offsets.is_present() => (PACKED_KEYS, whole, keys / tile_keys + batch),
            None => {
                let tiles = keys.div_ceil(tile_keys).max(1);
                let items =
                    batch * kv_heads * params.most_keys().div_ceil(tile_keys).clamp(1, tiles);
                // Under causality the longest item has twice the average's rows.
                let wanted = resident * if params.has_right == 0 { 1 } else { 2 };
                let splits = !packs_queries && !work.is_invariant && 8 * items < 7 * wanted;
                let rows_for = |waves: usize, least: usize| {
                    let segments = if splits { (waves * resident / items).max(2) } else { 1 };
                    queries.div_ceil(segments).max(least.div_ceil(group))
                };
                // Causality empties half the items, and the rest need more waves to even out.
                let rows = match params.has_right {
                    0 => rows_for(2, MIN_SEGMENT_ROWS),
                    _ if 2 * items > resident => rows_for(8, 2 * MIN_SEGMENT_ROWS),
                    _ => rows_for(2, MIN_SEGMENT_ROWS).min(rows_for(8, 2 * MIN_SEGMENT_ROWS)),
                };
                (DENSE_RUNS, rows.next_multiple_of(TERM_ROWS as usize), tiles)
            }
        };
        let segments = if packing == DENSE_RUNS { queries.div_ceil(segment_rows) } else { 1 };
        let runs_of = |batch: usize| match packing {
            DENSE_RUNS => batch * segments,
            PACKED_SEGMENTS => params.tiles(1, segment_rows),
            _ => 1,
        };

        // Chains that share a mask each get a copy of its gradient, so there are only as many as
        // fill the device.
        let [mut batch_step, mut head_step] = [batch, kv_heads];
        let wanted = |others: usize| (2 * resident).div_ceil(others * key_tiles);
        if shares_batches {
            let fewest_heads = if work.shares_mask[1] { 1 } else { kv_heads };
            batch_step = even_step(batch, wanted(segments * fewest_heads));
        }
        if work.shares_mask[1] {
            head_step = even_step(kv_heads, wanted(runs_of(batch_step)));
        }

        let chains = runs_of(batch_step) * head_step;
        if chains.saturating_mul(key_tiles) > i32::MAX as usize / 2 {
            return Err(error!(
                Unsupported,
                "the backward pass needs {chains} x {key_tiles} tiles of keys; expected fewer than \
                 2^30 on CUDA"
            ));
        }
        // A tile can start only a step or two after the one before it in its chain.
        let typical_queries = if packs_queries { queries.div_ceil(batch) } else { queries };
        let steps = typical_queries.min(segment_rows).div_ceil(tile_rows) * group;
        let together = (steps / 4).clamp(1, MAX_TILES_TOGETHER);
        let waves = (chains * key_tiles).div_ceil(resident);
        let may_finish = work.may_finish
            && !work.is_invariant
            && listed.is_none()
            && every_row_sees_keys(params);
        // A chain's rotated tiles wait for one another, so they have to run at once.
        let rotates = may_finish
            && params.has_right == 0
            && key_tiles <= work.surely_resident
            && chains <= waves * (resident / key_tiles);
        // Last turns take longer than others, and without either of these one tile has them all.
        let finishes = rotates || (may_finish && (params.has_right != 0 || waves == 1));
        let sections = if rotates { chains } else { (chains / resident.div_ceil(together)).max(1) };
        let fields = KeySchedule {
            tile_rows: tile_rows as i32,
            tile_keys: tile_keys as i32,
            packing,
            key_tiles: key_tiles as i32,
            segment_rows: segment_rows as i32,
            segments: segments as i32,
            batch_step: batch_step as i32,
            head_step: head_step as i32,
            chains: chains as i32,
            section: chains.div_ceil(sections) as i32,
            rotates: rotates.into(),
            finishes: finishes.into(),
            places: (runs_of(batch) * key_tiles * tile_keys) as i64,
            ..KeySchedule::default()
        };
        Ok(Self { fields, runs: runs_of(batch), has_lists: listed.is_some() })
    }
}

/// As far as the host can tell.
fn every_row_sees_keys(params: &Params) -> bool {
    let start = match params.start_from_length {
        0 => params.start_pos,
        _ => i64::from(params.keys - params.queries),
    };
    !params.is_ragged()
        && params.keys > 0
        && params.has_left == 0
        && (params.has_right == 0 || start >= 0)
}

/// A step of about `wanted` through `count` things, whose rounds are as even as can be.
fn even_step(count: usize, wanted: usize) -> usize {
    count.div_ceil((count / wanted).max(1))
}
