//! Plans and launches the kernels for latent attention and head size 512.

use super::kernel::Variant;
use super::params::Params;
use super::prepass::Prepass;
use super::runtime::compiled::Function;
use super::runtime::device::Device;
use super::runtime::launch::Queue;
use super::runtime::scratch::{Needs, Scratch};
use crate::error::Result;

pub struct Plan {
    pub function: Function,
}

impl Plan {
    /// `None` if the variant has no tile for the call.
    pub fn new(
        _: Variant,
        _: &Params,
        _invariant: bool,
        _: &Device,
        _: &mut Needs,
    ) -> Option<Self> {
        None
    }

    /// # Safety
    /// This plan and `prepass` were made for `params`, `scratch` meets their needs, and `prepass`
    /// was launched with it.
    pub unsafe fn launch(&mut self, _: &Params, _: &Prepass, _: &Queue, _: Scratch) -> Result<()> {
        Ok(())
    }
}
