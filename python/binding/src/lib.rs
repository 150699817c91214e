//! `custom_sdpa._native`: describes NumPy arrays and torch tensors to the C library, and calls it.
//!
//! Each function takes every argument of its operation, in the library's form: four-dimensional
//! operands, and arrays on their device. Anything else raises [`NeedsConversion`] before any work,
//! and the Python half then converts it, or hands the call to PyTorch's dispatcher.

#[cfg(feature = "bundled")]
extern crate custom_sdpa;

// Each group uses only those above it.
mod abi;
mod array;

mod numpy;
mod torch;

mod context;

mod call;

mod gradients;

mod attention;
mod operations;

use pyo3::prelude::*;

pyo3::create_exception!(
    custom_sdpa._native,
    NeedsConversion,
    pyo3::exceptions::PyValueError,
    "An argument is not in the form in which the library takes it."
);

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        NeedsConversion,
        abi::load_library,
        attention::attention,
        context::after_fork,
        operations::{append, capabilities, key_scores, merge},
        torch::load_torch,
    };
}
