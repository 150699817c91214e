//! What the build compiled:
//!
//! - `IMAGES`, the fatbins
//! - a [`Function`] for each `__global__` function, under its name in capitals
//! - `CATALOGUE`, those of the catalogue by family, types and tile
//! - the `ARCHITECTURES` of the portable kernels, and the `NVCC_VERSION`

use std::ffi::CStr;

#[repr(C, align(16))]
pub struct Aligned<Bytes: ?Sized>(pub Bytes);

/// A `__global__` function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Function {
    pub name: &'static CStr,
    /// The one of `IMAGES` that holds it.
    pub image: u16,
    /// Unique, and below `FUNCTION_COUNT`.
    pub index: u16,
}

include!(concat!(env!("OUT_DIR"), "/compiled.rs"));
