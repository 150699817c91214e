//! The prefill kernels for f32 and for small heads.

use super::super::declaration::Family;

pub const FAMILIES: &[Family] = &[];
