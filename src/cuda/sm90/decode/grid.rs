//! The cost model that chooses a decode kernel's tile of rows, and how the keys are split among
//! blocks. Its times are in microseconds, and are fitted to the quickest choices on an H200.

use crate::cuda::kernel::{Kernel, Variant};
use crate::cuda::params::{Divisor, GRANULE, MAX_BALANCED_BATCH, MAX_CLUSTER, Params, Split};
use crate::cuda::runtime::device::Device;

/// A time, and what each row of a tile adds to it.
type ByRows = (f32, f32);

/// The launch, the first copies and the epilogue.
const START: ByRows = (2.6, 0.014);
/// The same for each further split of a block, or wave of blocks.
const NEXT_SPLIT: ByRows = (2.8, 0.014);
/// A step of a block that has its multiprocessor to itself. The catalogue has the others'.
const LONE_STEP: ByRows = (0.43, 0.0056);
/// In a microsecond.
const CYCLES: f32 = 1755.0;
/// What a combine and a balanced split add to a call.
const COMBINE: f32 = 2.0;
const BALANCING: f32 = 1.25;
/// What a row of parts adds, if every multiprocessor has one to pass on.
const PART_ROW: f32 = 0.03;
/// What is read in a microsecond: from memory, again from L2 for another tile of rows, and at most by
/// one multiprocessor.
const MEMORY_BYTES: f32 = 4.4e6;
const L2_BYTES: f32 = 17e6;
const SM_BYTES: f32 = 75e3;
/// Under an even split, one long sequence among short ones keeps the chip waiting for its blocks.
/// Up to this many steps, that costs about what balancing would.
const MAX_UNBALANCED_STEPS: usize = 24;
/// Starting a sequence takes a block about as long as this many granules of keys.
const SEQUENCE_GRANULES: usize = 16;
/// Other sizes leave more of a GPC's multiprocessors unused.
const CLUSTER_SIZES: [usize; 5] = [2, 3, 4, 6, MAX_CLUSTER as usize];

#[derive(Clone, Copy)]
enum Schedule {
    /// A block for each tile of rows.
    Whole,
    /// Each tile of rows is split evenly within a cluster of this size.
    Cluster(usize),
    /// The same among this many blocks, whose parts meet in scratch.
    Even(usize),
    /// The sequences are laid end to end, and cut into this many partitions.
    Balanced(usize),
}

pub struct Grid {
    pub kernel: Kernel,
    pub split: Split,
    pub microseconds: f32,
}

impl Grid {
    /// `None` if no split suits the call.
    pub fn quickest(variant: Variant, params: &Params, device: &Device) -> Option<Self> {
        let mut best: Option<Self> = None;
        for kernel in variant.kernels_for(params) {
            let workload = Workload::new(kernel, params, device);
            for schedule in workload.schedules() {
                let Some(microseconds) = workload.microseconds(schedule) else { continue };
                if best.as_ref().is_none_or(|best| microseconds < best.microseconds) {
                    best = Some(Self { kernel, split: workload.split(schedule), microseconds });
                }
            }
            if kernel.tile.rows >= params.most_rows() {
                break;
            }
        }
        best
    }
}

/// A call on one tile.
struct Workload<'a> {
    params: &'a Params,
    sm_count: usize,
    batch: usize,
    rows: usize,
    row_tiles: usize,
    /// Of the longest sequence, and of a step.
    granules: usize,
    step_granules: usize,
    shared_step_cycles: usize,
}

impl<'a> Workload<'a> {
    fn new(kernel: Kernel, params: &'a Params, device: &Device) -> Self {
        Self {
            params,
            sm_count: device.sm_count,
            batch: params.batch as usize,
            rows: kernel.tile.rows,
            row_tiles: params.most_rows().div_ceil(kernel.tile.rows),
            granules: params.most_keys().div_ceil(GRANULE as usize).max(1),
            step_granules: kernel.tile.keys / GRANULE as usize,
            shared_step_cycles: kernel.tile.cycles,
        }
    }

    /// The blocks of a partition take the same keys, for different heads or rows.
    fn partition_blocks(&self) -> usize {
        self.params.kv_heads as usize * self.row_tiles
    }

    fn schedules(&self) -> impl Iterator<Item = Schedule> {
        let steps = self.granules.div_ceil(self.step_granules);
        let clusters = CLUSTER_SIZES.into_iter().filter(move |&size| size <= steps);
        // With one block on each multiprocessor, and with two.
        let filling = [1, 2].into_iter().flat_map(move |resident| {
            let partitions = resident * self.sm_count / self.partition_blocks();
            let splits = partitions / self.batch;
            let balances =
                self.batch > 1 && self.batch <= MAX_BALANCED_BATCH as usize && partitions > 0;
            // Sequences of one length are then not cut, or all cut alike.
            let aligned = match splits {
                0 => self.batch.div_ceil(self.batch.div_ceil(partitions.max(1))),
                _ => splits * self.batch,
            };
            [
                (splits.min(steps) > 1).then_some(Schedule::Even(splits.min(steps))),
                balances.then_some(Schedule::Balanced(aligned)),
                balances.then_some(Schedule::Balanced(partitions)),
            ]
        });
        [Schedule::Whole]
            .into_iter()
            .chain(clusters.map(Schedule::Cluster))
            .chain(filling.flatten())
    }

    /// For sequences that all fill the cache. `None` if shorter ones could leave the chip idle, or the
    /// blocks would not all find a place.
    fn microseconds(&self, schedule: Schedule) -> Option<f32> {
        let Self { params, sm_count, batch, granules, .. } = *self;
        let of_rows = |(fixed, each): ByRows| fixed + each * self.rows as f32;
        // A block's granules, its splits, and how many of those are parts.
        let evenly =
            |splits: usize| (batch * splits, granules.div_ceil(splits), 1, usize::from(splits > 1));
        let (partitions, share, splits, parts) = match schedule {
            Schedule::Whole => evenly(1),
            Schedule::Cluster(splits) | Schedule::Even(splits) => evenly(splits),
            // As the device decides, in `SplitKvScheduler::cut_line`.
            Schedule::Balanced(partitions) => {
                let line = batch * (granules + SEQUENCE_GRANULES);
                if line > i32::MAX as usize / 2 {
                    return None;
                }
                let cuts = usize::from(batch % partitions != 0);
                match partitions / batch {
                    splits @ 1.. if granules.div_ceil(splits) <= line.div_ceil(partitions) => {
                        evenly(splits)
                    }
                    _ => {
                        let share =
                            (batch * granules).div_ceil(partitions) + cuts * self.step_granules;
                        (partitions, share, batch.div_ceil(partitions) + cuts, 2 * cuts)
                    }
                }
            }
        };
        let steps = share.div_ceil(self.step_granules);
        let is_balanced = matches!(schedule, Schedule::Balanced(_));
        if params.is_uneven() && !is_balanced && steps > MAX_UNBALANCED_STEPS {
            return None;
        }

        let blocks = partitions.saturating_mul(self.partition_blocks());
        // A cluster lies within one GPC, so large ones cannot fill the chip.
        let usable = match schedule {
            Schedule::Cluster(3..) => sm_count * 7 / 8,
            _ => sm_count,
        };
        if usable < sm_count && blocks > 2 * usable {
            return None;
        }
        let rest = blocks % (2 * sm_count);
        let shared_waves = (blocks / (2 * sm_count) + usize::from(rest > usable)) as f32;
        let lone_waves = f32::from((1..=usable).contains(&rest));
        let copy = (self.step_granules * GRANULE as usize * params.key_bytes()) as f32 / SM_BYTES;
        let step = shared_waves * (self.shared_step_cycles as f32 / CYCLES).max(2.0 * copy)
            + lone_waves * of_rows(LONE_STEP).max(copy);
        let computing = steps as f32 * step
            + (splits as f32 * (shared_waves + lone_waves) - 1.0) * of_rows(NEXT_SPLIT);
        let reading =
            params.cache_bytes() * (1.0 / MEMORY_BYTES + (self.row_tiles - 1) as f32 / L2_BYTES);

        let passing = PART_ROW * (parts * self.rows) as f32 * blocks as f32 / sm_count as f32;
        let combining = match schedule {
            Schedule::Whole | Schedule::Cluster(_) => 0.0,
            Schedule::Even(_) => COMBINE,
            Schedule::Balanced(_) => COMBINE + BALANCING,
        };
        // The two overlap least where they are alike.
        let mainloop = (computing.powi(4) + reading.powi(4)).sqrt().sqrt();
        Some(of_rows(START) + mainloop + passing + combining)
    }

    fn split(&self, schedule: Schedule) -> Split {
        let (partitions, splits) = match schedule {
            Schedule::Whole => (self.batch, Divisor::new(1)),
            Schedule::Cluster(splits) | Schedule::Even(splits) => {
                (self.batch * splits, Divisor::new(splits))
            }
            Schedule::Balanced(partitions) => (partitions, Divisor::default()),
        };
        Split {
            partitions: partitions as i32,
            blocks_per_partition: Divisor::new(self.partition_blocks()),
            splits_per_sequence: splits,
            min_granules: Divisor::new(self.step_granules),
            sequence_granules: SEQUENCE_GRANULES as i32,
            cluster_buffer: matches!(schedule, Schedule::Cluster(_)).into(),
            ..Split::default()
        }
    }
}
