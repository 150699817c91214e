//! Plans and launches the Hopper decode kernels.

mod grid;

use super::schedule::MAX_COUNT;
use super::tma;
use crate::cuda::crossover;
use crate::cuda::kernel::Variant;
use crate::cuda::params::{
    COMBINE_THREADS, DecodeCall, GRANULE, PART_ROW_BYTES, Params, PartRecord, Tiling,
};
use crate::cuda::runtime::compiled::{COMBINE_DECODE, Function};
use crate::cuda::runtime::device::Device;
use crate::cuda::runtime::launch::{Queue, Shape, arg};
use crate::cuda::runtime::scratch::{Needs, Scratch};
use crate::error::Result;
use grid::Grid;

pub struct Decode {
    pub function: Function,
    shape: Shape,
    combine: Option<Combine>,
    call: DecodeCall,
    /// `call` has its tensor maps, which later launches only point at other memory.
    has_maps: bool,
}

/// For parts that meet outside a cluster: the combine's launch, and their offsets in scratch.
#[derive(Clone, Copy)]
struct Combine {
    shape: Shape,
    partials: u64,
    states: u64,
    records: u64,
}

impl Decode {
    /// `None` if the variant has no tile for the call, or other kernels suit it better.
    pub fn plan(
        variant: Variant,
        params: &Params,
        device: &Device,
        needs: &mut Needs,
    ) -> Option<Self> {
        let scales_vary = [&params.k_scale, &params.v_scale].map(|it| params.scales_vary(it));
        if scales_vary.contains(&true)
            // The loader looks 32 tiles ahead.
            || !(1..=MAX_COUNT / 2).contains(&params.keys)
            || !crossover::suits_hopper_decode(params)
        {
            return None;
        }
        let Grid { kernel, split, microseconds } = Grid::quickest(variant, params, device)?;
        if microseconds > crossover::hopper_prefill_microseconds(params, device) {
            return None;
        }
        let (block, rows) = (kernel.block(), kernel.tile.rows);
        let blocks = split.partitions as usize * split.blocks_per_partition.value as usize;
        let mut shape = Shape::new(blocks, block.threads, block.shared_bytes).ok()?;
        let mut combine = None;
        if split.cluster_buffer != 0 {
            shape.cluster = split.splits_per_sequence.value as u32;
        } else if split.splits_per_sequence.value != 1 {
            // Blocks that start beside an earlier combine would crowd where it leaves room.
            if blocks <= device.sm_count {
                shape.shared_bytes = shape.shared_bytes.max(device.shared_bytes as u32 / 2 + 1024);
            }
            let mut for_each_slot = |bytes| needs.reserve(2 * blocks * bytes);
            combine = Some(Combine {
                shape: Shape::new(blocks, COMBINE_THREADS as usize, 0).ok()?,
                partials: for_each_slot(rows * PART_ROW_BYTES as usize),
                states: for_each_slot(rows * size_of::<[f32; 2]>()),
                records: for_each_slot(size_of::<PartRecord>()),
            });
        }
        let call =
            DecodeCall { tiling: Tiling::of_rows(params, rows), split, ..DecodeCall::default() };
        Some(Self { function: kernel.function, shape, combine, call, has_maps: false })
    }

    pub fn combine_kernel(&self) -> Option<Function> {
        self.combine.map(|_| COMBINE_DECODE)
    }

    /// # Safety
    /// This plan was made for `params`, and `scratch` meets its needs.
    pub unsafe fn launch(
        &mut self,
        params: &Params,
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        let call = &mut self.call;
        call.params = *params;
        if let Some(Combine { partials, states, records, .. }) = self.combine {
            [call.split.partials, call.states, call.records] =
                [partials, states, records].map(|offset| scratch.bytes + offset);
        }
        if self.has_maps {
            tma::point_at(&params.k, &mut call.k)?;
            tma::point_at(&params.v, &mut call.v)?;
        } else {
            let [_, k, v] = tma::input_layouts(params);
            k.encode([GRANULE as usize, 1], &mut call.k)?;
            v.encode([GRANULE as usize, 1], &mut call.v)?;
            self.has_maps = true;
        }
        // SAFETY: the caller's promise.
        unsafe {
            queue.launch(self.function, self.shape, &[arg(call)])?;
            let Some(Combine { shape, .. }) = self.combine else { return Ok(()) };
            queue.launch(COMBINE_DECODE, shape, &[arg(call)])
        }
    }
}
