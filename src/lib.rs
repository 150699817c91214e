//! Exact, fast scaled dot-product attention on CPUs and CUDA.
//!
//! ```
//! use custom_sdpa::{Attention, Context, CpuOptions, Tensor, TensorMut};
//!
//! // [B,H,S,D]: one head, two tokens.
//! let shape = [1, 1, 2, 2];
//! let (q, k, v) = ([0.0f32; 4], [0.0f32; 4], [1.0f32, 2.0, 3.0, 4.0]);
//! let mut out = [0.0f32; 4];
//!
//! let call = Attention::new(
//!     Tensor::new(&q, &shape)?,
//!     Tensor::new(&k, &shape)?,
//!     Tensor::new(&v, &shape)?,
//!     TensorMut::new(&mut out, &shape)?,
//! )
//! .is_causal(true);
//! Context::cpu(CpuOptions::default())?.attention(&call)?;
//! assert_eq!(out, [1.0, 2.0, 2.0, 3.0]);
//! # Ok::<(), custom_sdpa::Error>(())
//! ```

#[cfg(not(all(any(unix, windows), any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("custom-sdpa needs a POSIX system or Windows, on x86-64 or AArch64");

// Each group uses only those above it.
mod dtype;
mod error;
#[cfg_attr(
    not(feature = "cuda"),
    allow(dead_code, reason = "some of it is for the CUDA catalogue")
)]
mod feature;
mod request;
mod tensor;
mod view;
mod visibility;

mod backend;
mod problem;

mod addends;
mod arena;
mod float_mode;
mod host;
mod isa;
mod memory;
mod os;
mod panics;
mod simd;
mod threads;

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "blas")]
mod gemm;

mod context;

mod ffi;

pub use context::{Context, CpuOptions};
pub use dtype::{DType, E4m3, Element};
pub use error::{Error, Result, Status};
pub use half::{bf16, f16};
pub use request::{Append, Attention, CacheWrite, Caches, Dropout, Gradients, Operand, Precision};
pub use tensor::{Device, Tensor, TensorMut, Workspace};
pub use threads::ParallelFor;

/// Runs the examples in the manual.
#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct Manual;
