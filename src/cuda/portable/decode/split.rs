//! How a decode call's keys are shared among blocks: see cuda/portable/split.cuh.

use super::block::Block;
use crate::cuda::driver::Device;
use crate::cuda::launch::NEWEST_ARCHITECTURE;
use crate::cuda::params::Params;
use crate::cuda::portable::{Divisor, GRANULE, Split, resident_blocks};

/// Starting and finishing a sequence takes a block about as long as this many granules of keys.
const SEQUENCE_GRANULES: usize = 32;
/// Beyond this, one block takes longer to merge the parts than more of them would save.
const MOST_PARTS: usize = 64;
const LARGEST_CLUSTER: usize = 8;
/// A part of up to this many granules takes less time than merging outside a cluster would add.
/// With more than 16 rows that merge is slower still.
const SHORT_PART: usize = 16;
/// A batch-invariant split may not look at the batch, so it is sized for a batch of one.
const INVARIANT_PARTS: usize = 16;
const INVARIANT_GRANULES: usize = 32;

pub fn invariant(params: &Params, granules: usize) -> Split {
    by_sequence(params, granules, INVARIANT_PARTS, INVARIANT_GRANULES)
}

fn by_sequence(params: &Params, granules: usize, parts: usize, min_granules: usize) -> Split {
    let batch = params.batch as usize;
    // A batch so large that its partitions could not be counted needs no splitting.
    let parts = parts.min(granules.div_ceil(min_granules)).min(i32::MAX as usize / batch);
    Split {
        partitions: (batch * parts) as i32,
        splits_per_sequence: Divisor::new(parts),
        min_granules: Divisor::new(min_granules),
        ..Split::default()
    }
}

/// `blocks_per_partition` is the number of blocks that take the same keys.
pub fn quickest(
    params: &Params,
    granules: usize,
    block: &Block,
    blocks_per_partition: usize,
    device: &Device,
) -> Split {
    let batch = params.batch as usize;
    let room = (device.sm_count * block.resident / blocks_per_partition).max(1);
    let one_round = block.warps * block.variant.warp_keys / GRANULE as usize;
    let alike = batch == 1 || !params.is_ragged();
    if alike && batch <= room {
        // More parts than give nearly every multiprocessor a block only lengthen the merge.
        let one_each = device.sm_count / (blocks_per_partition * batch);
        let fills = 10 * one_each * blocks_per_partition * batch >= 9 * device.sm_count;
        let parts = if fills { one_each } else { room / batch };
        let short_part = if block.rows > 16 { 2 * SHORT_PART } else { SHORT_PART };
        let short = granules <= LARGEST_CLUSTER * short_part;
        let clustered = by_sequence(
            params,
            granules,
            parts.min(if short { LARGEST_CLUSTER } else { MOST_PARTS }),
            one_round,
        );
        return match can_cluster(params, block, &clustered, blocks_per_partition, short, device) {
            true => Split { cluster_buffer: block.shared_bytes as i32, ..clustered },
            false => by_sequence(params, granules, parts.min(MOST_PARTS), one_round),
        };
    }
    let line = batch * (granules + SEQUENCE_GRANULES);
    let whole_rounds = alike && 10 * batch >= 9 * batch.next_multiple_of(room);
    if granules <= one_round || line > i32::MAX as usize / 2 || whole_rounds {
        return by_sequence(params, granules, 1, one_round);
    }
    Split {
        partitions: room.min(batch * MOST_PARTS) as i32,
        min_granules: Divisor::new(one_round),
        sequence_granules: SEQUENCE_GRANULES as i32,
        ..Split::default()
    }
}

/// Whether each sequence's parts can be a cluster, with all the clusters running at once.
fn can_cluster(
    params: &Params,
    block: &Block,
    split: &Split,
    blocks_per_partition: usize,
    short: bool,
    device: &Device,
) -> bool {
    let parts = split.splits_per_sequence.value as usize;
    if device.capability < 90 || NEWEST_ARCHITECTURE < 90 || !(2..=LARGEST_CLUSTER).contains(&parts)
    {
        return false;
    }
    let shared_bytes = block.shared_bytes + block.inbox_bytes(params, parts);
    let resident = resident_blocks(device, shared_bytes).min(block.resident);
    let blocks = split.partitions as usize * blocks_per_partition;
    // A cluster lies within one group of multiprocessors, so large ones cannot fill the chip evenly.
    match parts {
        2 => blocks <= device.sm_count * resident,
        _ => 4 * blocks <= 3 * device.sm_count * if short { resident } else { resident.min(1) },
    }
}
