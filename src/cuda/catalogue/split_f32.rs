//! f32 prefill on the tensor cores.

use super::super::declaration::Family;

pub const FAMILIES: &[Family] = &[];
