//! The kernels for small heads on short sequences.

use super::super::declaration::Family;

pub const FAMILIES: &[Family] = &[];
