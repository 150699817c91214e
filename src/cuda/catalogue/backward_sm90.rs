//! The Hopper kernels of the backward pass.

use super::super::declaration::Family;

pub const FAMILIES: &[Family] = &[];
