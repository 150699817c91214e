//! Plans and launches the Hopper kernels of the backward pass.

mod schedule;

use crate::cuda::declaration::{Template, Tile};
use crate::cuda::kernel::{Kernel, Variant};
use crate::cuda::params::{
    BOOL, Backward, BackwardSchedule, CONVERT_LAUNCH, F16, F32, FEW_KEYS, HopperBackwardCall,
    MAIN_LAUNCH, Params, TERM_ROWS, VALUES_LAUNCH,
};
use crate::cuda::runtime::compiled::Function;
use crate::cuda::runtime::device::Device;
use crate::cuda::runtime::launch::{Queue, Shape, arg};
use crate::cuda::runtime::scratch::{Needs, Scratch};
use crate::cuda::sm90::input_layouts;
use crate::error::Result;

/// Over this sum of the head sizes, dV takes a launch of its own.
const MAX_FUSED_COLUMNS: usize = 256;

pub struct Plan {
    kernel: Kernel,
    shape: Shape,
    /// Its pointers are offsets in the scratch.
    schedule: BackwardSchedule,
    /// A unit's rotated work tiles wait for one another, and are more than are sure to run at once.
    is_cooperative: bool,
}

impl Plan {
    /// `None`, with `needs` unchanged, if the variant has no tile for the call.
    pub fn new(
        variant: Variant,
        params: &Params,
        backward: &Backward,
        device: &Device,
        needs: &mut Needs,
    ) -> Result<Option<Self>> {
        let (Some(kernel), Template::Class(class)) =
            (variant.kernels_for(params).next(), variant.family.template)
        else {
            return Ok(None);
        };
        // In so small a call the portable kernel is more exact, and no slower.
        let is_tiny = params.keys <= FEW_KEYS && params.queries <= TERM_ROWS;
        if is_tiny || backward.grad_mask.is_present() || !can_modify_scores(params) {
            return Ok(None);
        }
        let Some(schedule) = BackwardSchedule::new(kernel, params, backward, device, needs) else {
            return Ok(None);
        };
        let block = (class.block)(kernel.types, kernel.tile);
        let cluster = 1 << schedule.partners;
        let blocks = (device.sm_count / cluster).min(schedule.work_tiles as usize) * cluster;
        let shape = Shape::new(blocks, block.threads, block.shared_bytes)?;
        let shape = Shape { cluster: cluster as u32, ..shape };
        let is_cooperative =
            schedule.rotates != 0 && schedule.unit_tiles as usize > device.fewest_sms;
        Ok(Some(Self { kernel, shape, schedule, is_cooperative }))
    }

    pub fn kernels(&self) -> impl Iterator<Item = Function> {
        [self.kernel.function].into_iter()
    }

    /// # Safety
    /// This plan was made for these parameters, `scratch` meets its needs, and the pre-passes were
    /// launched with it, the one for the row terms last.
    pub unsafe fn launch(
        &self,
        params: &Params,
        backward: &Backward,
        queue: &Queue,
        scratch: Scratch,
    ) -> Result<()> {
        let Tile { key_dim, value_dim, rows, keys, .. } = *self.kernel.tile;
        let mut call = HopperBackwardCall {
            params: *params,
            backward: *backward,
            schedule: self.schedule.placed(scratch),
            scale_over_cap: params.scale / params.softcap,
            ..HopperBackwardCall::default()
        };
        let [q, k, v] = input_layouts(params);
        let [grad_out, ..] =
            input_layouts(&Params { q: backward.grad_out, key_dim: params.value_dim, ..*params });
        q.encode([rows, 1], &mut call.q)?;
        k.encode([keys, 1], &mut call.k)?;
        v.encode([keys, 1], &mut call.v)?;
        grad_out.encode([rows, 1], &mut call.grad_out)?;
        let launches = [
            (MAIN_LAUNCH, true),
            (CONVERT_LAUNCH, self.schedule.converts_later != 0),
            (VALUES_LAUNCH, key_dim + value_dim > MAX_FUSED_COLUMNS),
        ];
        for (launch, _) in launches.into_iter().filter(|&(_, is_needed)| is_needed) {
            call.launch = launch;
            let is_cooperative = launch == MAIN_LAUNCH && self.is_cooperative;
            let function = self.kernel.function;
            // SAFETY: the caller's promise.
            unsafe { queue.launch_as(function, self.shape, &[arg(&call)], is_cooperative) }?;
        }
        Ok(())
    }
}

/// Whether the kernels' ways with a softcap and a mask will do.
fn can_modify_scores(params: &Params) -> bool {
    let Params { mask, softcap, out, .. } = *params;
    // The hardware's tanh is off by up to 1.1e-5 of the logit, which must be lost in P's rounding.
    let largest_softcap = if out.dtype == F16 { 64.0 } else { 512.0 };
    // The mask is added to Q·K before anything else, and a tile's rows are indexed in 32 bits.
    let takes_mask = (mask.dtype == BOOL
        || softcap == 0.0 && [F32, out.dtype].contains(&mask.dtype))
        && mask.row.abs() < i64::from(i32::MAX / TERM_ROWS);
    softcap <= largest_softcap && (!mask.is_present() || takes_mask)
}
