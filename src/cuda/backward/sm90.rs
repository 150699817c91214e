//! Plans and launches the Hopper kernels of the backward pass.

use crate::cuda::kernel::Variant;
use crate::cuda::params::{Backward, Params};
use crate::cuda::runtime::compiled::Function;
use crate::cuda::runtime::device::Device;
use crate::cuda::runtime::launch::Queue;
use crate::cuda::runtime::scratch::{Needs, Scratch};
use crate::error::Result;

pub struct Plan {
    function: Function,
}

impl Plan {
    /// `None`, with `needs` unchanged, if the variant has no tile for the call.
    pub fn new(
        _: Variant,
        _: &Params,
        _: &Backward,
        _: &Device,
        _: &mut Needs,
    ) -> Result<Option<Self>> {
        Ok(None)
    }

    pub fn kernels(&self) -> impl Iterator<Item = Function> {
        [self.function].into_iter()
    }

    /// # Safety
    /// This plan was made for these parameters, `scratch` meets its needs, and the pre-passes were
    /// launched with it.
    pub unsafe fn launch(&self, _: &Params, _: &Backward, _: &Queue, _: Scratch) -> Result<()> {
        Ok(())
    }
}
