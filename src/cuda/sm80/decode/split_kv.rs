//! How a decode call's keys are split among blocks: see cuda/sm80/split_kv.cuh.

use super::block::{Block, MAX_CLUSTER};
use crate::cuda::params::{Divisor, Params, Split};
use crate::cuda::runtime::device::Device;

/// Starting and finishing a sequence takes a block about as long as this many granules of keys.
const SEQUENCE_GRANULES: usize = 32;
/// Beyond this many splits, one block takes longer to combine them than more of them would save.
const MAX_SPLITS: usize = 64;
/// The same for wide heads, which are combined in two levels.
const MAX_WIDE_SPLITS: usize = 144;
/// A split of up to this many granules takes less time than combining outside a cluster would add.
/// It may be twice as long where the base kernel reads bytes, or over 16 rows are combined.
const SHORT_SPLIT: usize = 16;
/// How long a step of the base kernel takes where blocks share a multiprocessor. On 16 bits the two
/// also wait for each other's copies.
const SHARED_STEP_PERCENT: usize = 150;
const SHARED_BYTE_STEP_PERCENT: usize = 130;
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

/// What decides the split. A partition's blocks take the same keys, for different heads or row tiles.
pub struct Grid<'a> {
    pub params: &'a Params,
    /// Of the longest sequence.
    pub granules: usize,
    pub block: &'a Block,
    pub blocks_per_partition: usize,
    pub device: &'a Device,
}

impl Grid<'_> {
    pub fn quickest(&self) -> Split {
        let Self { params, granules, block, .. } = *self;
        let (batch, resident) = (params.batch as usize, self.resident_partitions());
        let step_granules = block.step_granules();
        // Where even the longest sequence has short splits, balancing would cost more than it could save.
        let is_short = granules <= self.short_split() * (resident / batch).clamp(1, MAX_CLUSTER);
        let uniform = !params.is_uneven() || is_short;
        if uniform && batch <= resident {
            return self.even();
        }
        let all_granules = batch * (granules + SEQUENCE_GRANULES);
        let whole_waves = uniform && 10 * batch >= 9 * batch.next_multiple_of(resident);
        if granules <= step_granules || all_granules > i32::MAX as usize / 2 || whole_waves {
            return self.up_to(1);
        }
        // The partitions take equal shares of all the sequences laid end to end.
        Split {
            partitions: resident.min(batch * self.max_splits()) as i32,
            min_granules: Divisor::new(step_granules),
            sequence_granules: SEQUENCE_GRANULES as i32,
            ..Split::default()
        }
    }

    /// The same number of splits for every sequence, all running at once.
    fn even(&self) -> Split {
        let Self { params, granules, block, device, .. } = *self;
        let most = self.resident_partitions() / params.batch as usize;
        let short_split = if block.rows > 16 { 2 * SHORT_SPLIT } else { self.short_split() };
        let is_short = granules <= MAX_CLUSTER * short_split;
        if is_short
            && block.is_base()
            && let Some(split) = self.fewest_steps(most.min(MAX_CLUSTER))
        {
            return split;
        }
        // More splits than give nearly every multiprocessor a block only lengthen the combine. But
        // one block widens bytes more slowly than memory delivers them.
        let one_wave = device.sm_count / self.blocks(1);
        let fills = 10 * self.blocks(one_wave) >= 9 * device.sm_count;
        let keeps_up = !block.is_base_on_bytes() || granules <= short_split * one_wave;
        let splits = if fills && keeps_up { one_wave } else { most }.min(self.max_splits());
        let clustered = if is_short { splits.min(MAX_CLUSTER) } else { splits };
        self.in_clusters(clustered, is_short).unwrap_or_else(|| self.up_to(splits))
    }

    /// For a short call on the base kernel, which lasts as long as a warp's steps.
    fn fewest_steps(&self, most: usize) -> Option<Split> {
        let step_granules = self.block.step_granules();
        let time = |&(splits, _): &(usize, Split)| {
            let (blocks, sm_count) = (self.blocks(splits), self.device.sm_count);
            let percent = match splits {
                _ if self.block.is_base_on_bytes() && blocks > sm_count => SHARED_BYTE_STEP_PERCENT,
                _ if self.block.is_base_on_bytes() => 100,
                // A cluster lies within one GPC, so large ones leave some multiprocessors unused.
                4.. if 8 * blocks > 7 * sm_count => SHARED_STEP_PERCENT,
                _ if blocks <= sm_count => 100,
                // Whole sequences then keep up with memory already.
                2 => 200,
                _ => SHARED_STEP_PERCENT,
            };
            self.granules.div_ceil(splits).div_ceil(step_granules) * percent
        };
        let clusters =
            (2..=most).filter_map(|splits| Some((splits, self.in_clusters(splits, true)?)));
        let (_, quickest) = [(1, self.up_to(1))].into_iter().chain(clusters).min_by_key(time)?;
        self.device.has_clusters.then_some(quickest)
    }

    /// `None` unless each sequence's splits can be a cluster, with all the clusters running at once.
    fn in_clusters(&self, splits: usize, is_short: bool) -> Option<Split> {
        let Self { params, block, device, .. } = *self;
        let split = self.up_to(splits);
        let splits = split.splits_per_sequence.value as usize;
        if !device.has_clusters || !(2..=MAX_CLUSTER).contains(&splits) {
            return None;
        }
        let shared_bytes = block.shared_bytes + block.cluster_buffer_bytes(params, splits);
        let resident = device.resident_blocks(shared_bytes).min(block.resident);
        let blocks = self.blocks(splits);
        // A cluster lies within one group of multiprocessors, so large ones cannot fill the chip evenly.
        let fits = match splits {
            2 => blocks <= device.sm_count * resident,
            _ => {
                4 * blocks
                    <= 3 * device.sm_count * if is_short { resident } else { resident.min(1) }
            }
        };
        fits.then_some(Split { cluster_buffer: block.shared_bytes as i32, ..split })
    }

    fn up_to(&self, splits: usize) -> Split {
        by_sequence(self.params, self.granules, splits, self.block.step_granules())
    }

    fn blocks(&self, splits: usize) -> usize {
        splits * self.params.batch as usize * self.blocks_per_partition
    }

    fn resident_partitions(&self) -> usize {
        (self.device.sm_count * self.block.resident / self.blocks_per_partition).max(1)
    }

    fn max_splits(&self) -> usize {
        if self.block.kernel.tile.is_wide() { MAX_WIDE_SPLITS } else { MAX_SPLITS }
    }

    fn short_split(&self) -> usize {
        if self.block.is_base_on_bytes() { 2 * SHORT_SPLIT } else { SHORT_SPLIT }
    }
}
