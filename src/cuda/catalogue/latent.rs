//! The Hopper kernels for latent attention and head size 512.

use super::super::declaration::Family;

pub const FAMILIES: &[Family] = &[];
