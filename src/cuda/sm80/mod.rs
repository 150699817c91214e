//! Plans and launches the portable kernels, for compute capability 8.0 and later.

mod key_lists;
mod tiling;

mod class_prefill;
mod decode;
mod prefill;

pub use class_prefill::ClassPrefill;
pub use decode::{Decode, MAX_DECODE_ROWS};
pub use prefill::Prefill;
