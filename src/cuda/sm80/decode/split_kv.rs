//! How a decode call's keys are split among blocks: see cuda/sm80/split_kv.cuh.

use super::block::{Block, MAX_CLUSTER};
use crate::cuda::params::{Divisor, Params, Split};
use crate::cuda::runtime::device::Device;

/// Starting and finishing a sequence takes a block about as long as this many granules of keys.
const SEQUENCE_GRANULES: usize = 32;
/// Beyond this many splits, one block takes longer to combine them than more of them would save.
const MAX_SPLITS: usize = 64;
/// The same for sliced heads, which are combined in two levels.
const MAX_SLICED_SPLITS: usize = 144;
/// A split of up to this many granules takes less time than combining outside a cluster would add.
/// It may be twice as long where the base kernel reads bytes, or over 16 rows are combined.
const SHORT_SPLIT: usize = 16;
/// One block on a multiprocessor widens bytes more slowly than memory delivers them. On longer splits
/// than this, a second makes up for the longer combine.
const ONE_BLOCK_GRANULES: usize = 64;
/// Batch-invariant splits may not depend on the batch, so they are sized for a batch of one.
const INVARIANT_SPLITS: usize = 16;
const INVARIANT_GRANULES: usize = 32;

pub fn invariant(params: &Params, granules: usize) -> Split {
    // With key lists a sequence may have any number of rows, too many to keep for each split.
    let splits = if params.has_key_lists() { 1 } else { INVARIANT_SPLITS };
    by_sequence(params, granules, splits, INVARIANT_GRANULES)
}

/// The same number of splits for every sequence.
fn by_sequence(params: &Params, granules: usize, splits: usize, min_granules: usize) -> Split {
    let batch = params.batch as usize;
    // A batch so large that its partitions could not be counted needs no splitting.
    let splits = splits.min(granules.div_ceil(min_granules)).min(i32::MAX as usize / batch);
    Split {
        partitions: (batch * splits) as i32,
        splits_per_sequence: Divisor::new(splits),
        min_granules: Divisor::new(min_granules),
        ..Split::default()
    }
}

/// A partition's blocks take the same keys, for different heads or row tiles.
pub fn quickest(
    params: &Params,
    granules: usize,
    block: &Block,
    blocks_per_partition: usize,
    device: &Device,
) -> Split {
    let batch = params.batch as usize;
    let resident_partitions = (device.sm_count * block.resident / blocks_per_partition).max(1);
    let step_granules = block.step_granules();
    let max_splits =
        if block.kernel.tile.sm80_slices() > 1 { MAX_SLICED_SPLITS } else { MAX_SPLITS };
    let short_split = if block.is_base_on_bytes() { 2 * SHORT_SPLIT } else { SHORT_SPLIT };
    // Where even the longest sequence has short splits, balancing would cost more than it could save.
    let is_short = granules <= short_split * (resident_partitions / batch).clamp(1, MAX_CLUSTER);
    let uniform = !params.is_uneven() || is_short;
    if uniform && batch <= resident_partitions {
        // More splits than give nearly every multiprocessor a block only lengthen the combine.
        let one_wave = device.sm_count / (blocks_per_partition * batch);
        let fills = 10 * one_wave * blocks_per_partition * batch >= 9 * device.sm_count;
        let keeps_up = !block.is_base_on_bytes() || granules <= ONE_BLOCK_GRANULES * one_wave;
        let splits = if fills && keeps_up { one_wave } else { resident_partitions / batch };
        let short_split = if block.rows > 16 { 2 * SHORT_SPLIT } else { short_split };
        let short = granules <= MAX_CLUSTER * short_split;
        let up_to = |most: usize| by_sequence(params, granules, splits.min(most), step_granules);
        let clustered = up_to(if short { MAX_CLUSTER } else { max_splits });
        return match can_cluster(params, block, &clustered, blocks_per_partition, short, device) {
            true => Split { cluster_buffer: block.shared_bytes as i32, ..clustered },
            false => up_to(max_splits),
        };
    }
    let all_granules = batch * (granules + SEQUENCE_GRANULES);
    let whole_waves = uniform && 10 * batch >= 9 * batch.next_multiple_of(resident_partitions);
    if granules <= step_granules || all_granules > i32::MAX as usize / 2 || whole_waves {
        return by_sequence(params, granules, 1, step_granules);
    }
    // The partitions take equal shares of all the sequences laid end to end.
    Split {
        partitions: resident_partitions.min(batch * max_splits) as i32,
        min_granules: Divisor::new(step_granules),
        sequence_granules: SEQUENCE_GRANULES as i32,
        ..Split::default()
    }
}

/// Whether each sequence's splits can be a cluster, with all the clusters running at once.
fn can_cluster(
    params: &Params,
    block: &Block,
    split: &Split,
    blocks_per_partition: usize,
    short: bool,
    device: &Device,
) -> bool {
    let splits = split.splits_per_sequence.value as usize;
    if !device.has_clusters || !(2..=MAX_CLUSTER).contains(&splits) {
        return false;
    }
    let shared_bytes = block.shared_bytes + block.cluster_buffer_bytes(params, splits);
    let resident = device.resident_blocks(shared_bytes).min(block.resident);
    let blocks = split.partitions as usize * blocks_per_partition;
    // A cluster lies within one group of multiprocessors, so large ones cannot fill the chip evenly.
    match splits {
        2 => blocks <= device.sm_count * resident,
        _ => 4 * blocks <= 3 * device.sm_count * if short { resident } else { resident.min(1) },
    }
}
