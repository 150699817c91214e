//! Plans seeded cases for a device, to find which kernels and features they reach.

use std::cell::Cell;

use super::case::Case;
use crate::cuda::convert;
use crate::cuda::declaration::{Architecture, Phase};
use crate::cuda::kernel::{Kernel, Variant};
use crate::cuda::params::Params;
use crate::cuda::plan::Planner;
use crate::cuda::runtime::device::Device;
use crate::error::Result;
use crate::feature::Features;
use crate::problem::AttentionProblem;

const SEEDS: u64 = 40_000;

pub struct Planned {
    pub kernels: Vec<Kernel>,
    /// Those, and the pre-passes and combines.
    pub launches: usize,
    /// As [`crate::cuda::plan::Plan::features`].
    features: [Features; 2],
    /// What the call needs before any copy is made.
    convertible: Features,
}

impl Planned {
    /// What the call needs of one of its kernels.
    pub fn asks_of(&self, kernel: &Kernel) -> Features {
        self.features[usize::from(kernel.family.template.phase() == Phase::Decode)]
    }

    /// That, and what a copy has taken away for the kernel.
    pub fn serves_with(&self, kernel: &Kernel) -> Features {
        self.asks_of(kernel).union(self.convertible)
    }
}

pub fn every_kernel() -> impl Iterator<Item = Kernel> {
    Variant::of_families(|family| family.template.phase() != Phase::Backward)
        .flat_map(Variant::kernels)
}

pub fn plan(case: &Case, device: &Device) -> Result<Planned> {
    let address = Cell::new(0);
    let far_apart = |_: &_| {
        address.set(address.get() + (1 << 36));
        address.get()
    };
    // SAFETY: the problem is only planned.
    let request = unsafe { case.request(&case.arrays(), &far_apart) };
    let problem = AttentionProblem::new(&request, crate::Device::Cuda).unwrap();
    let mut planner = Planner::default();
    let params = Params::new(&problem);
    let plan = planner.plan(&problem, &params, device)?;
    let declared = |function| every_kernel().find(|kernel| kernel.function == function);
    let kernels = plan.kernels().filter_map(declared).collect();
    Ok(Planned {
        kernels,
        launches: plan.kernels().count(),
        features: plan.features,
        convertible: convert::features_of(&params),
    })
}

pub fn seeded_plans(device: &Device) -> impl Iterator<Item = (Case, Result<Planned>)> {
    (0..SEEDS).map(Case::seeded).map(|case| (case, plan(&case, device)))
}

/// Fails unless `reached` has every kernel that the device can run.
pub fn assert_all_reached(reached: &[Kernel], device: &Device) {
    let missed: Vec<_> = every_kernel()
        .filter(|kernel| match kernel.family.template.architecture() {
            Architecture::Sm80 => true,
            Architecture::Sm90 => device.has_sm90_kernels,
        })
        .filter(|kernel| reached.iter().all(|other| other.function != kernel.function))
        .map(|kernel| kernel.function.name)
        .collect();
    assert!(missed.is_empty(), "no case reached {missed:#?} on {device:?}");
}
