//! Plans and launches the kernels that run on every supported GPU.

mod decode;
mod prefill;
mod prepass;

pub use decode::{Decode, FEW_ROWS};
pub use prefill::Prefill;
pub use prepass::Prepass;

use std::ffi::CStr;

use super::driver::Device;
use super::launch::{Kernel, Module};
use super::params::{Params, TopK, View};

#[allow(dead_code, reason = "the host needs only some of the constants")]
mod mirrored {
    use super::{TopK, View};
    include!(concat!(env!("OUT_DIR"), "/sm80_params.rs"));
}
use mirrored::*;

/// A kernel and the sizes that it was compiled for: see cuda/portable/shape.cuh.
#[derive(Clone, Copy)]
struct Variant {
    kernel: Kernel,
    dim: usize,
    warp_rows: usize,
    warp_keys: usize,
    stages: usize,
}

/// A module's variants, from their `(dim, rows, keys, stages)`.
macro_rules! variants {
    ($module:ident, $family:literal: $(($dim:literal, $rows:literal, $keys:literal, $stages:literal)),+) => {
        const {
            &[$($crate::cuda::portable::Variant::new(
                $crate::cuda::launch::Module::$module,
                concat!($family, "_d", $dim, "_m", $rows, "_n", $keys, "_s", $stages, "\0"),
                [$dim, $rows, $keys, $stages],
            )),+]
        }
    };
}
use variants;

/// The f16 or bf16 variants of a family, whichever `$params` needs.
macro_rules! variants_16_bit {
    ($params:ident, $f16:ident, $f16_name:literal, $bf16:ident, $bf16_name:literal: $($sizes:tt),+) => {
        if $params.out.dtype == $crate::cuda::params::F16 {
            variants!($f16, $f16_name: $($sizes),+)
        } else {
            variants!($bf16, $bf16_name: $($sizes),+)
        }
    };
}
use variants_16_bit;

impl Variant {
    const fn new(
        module: Module,
        name: &'static str,
        [dim, warp_rows, warp_keys, stages]: [usize; 4],
    ) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else {
            panic!("a name has no end")
        };
        Self { kernel: Kernel { module, name }, dim, warp_rows, warp_keys, stages }
    }

    /// The narrowest one that the heads fit.
    fn choose(variants: &[Self], params: &Params) -> Option<Self> {
        variants
            .iter()
            .copied()
            .find(|variant| variant.dim >= params.key_dim.max(params.value_dim) as usize)
    }

    fn columns(&self) -> usize {
        self.dim.min(MAX_COLUMNS as usize)
    }

    /// Shared memory for rows of Q.
    fn query_bytes(&self, rows: usize, params: &Params) -> usize {
        rows * (self.dim * params.out.element_size() + QUERY_METADATA_BYTES as usize)
    }

    fn partial_bytes(&self, rows: usize) -> usize {
        rows * (self.columns() + STATE_FLOATS as usize) * size_of::<f32>()
    }

    /// Shared memory for all stages of K and V.
    fn ring_bytes(&self, tile_keys: usize, element_size: usize) -> usize {
        let key_bytes =
            (self.dim + self.columns()) * element_size + 2 * KEY_METADATA_BYTES as usize;
        self.stages * tile_keys * key_bytes
    }
}

impl Divisor {
    /// With `2^shift >= value`, `2^(31 + shift) / value` rounded up fits 32 bits, and its error
    /// stays below one step of the quotient.
    fn new(value: usize) -> Self {
        let shift = value.next_power_of_two().ilog2().min(31);
        let multiplier = (1usize << (31 + shift)).div_ceil(value.max(1)) as u32;
        Self { value: value as i32, multiplier, shift }
    }
}

impl Tiling {
    /// K and V have elements of `element_size` in shared memory.
    fn new(params: &Params, variant: &Variant, tile_rows: usize, element_size: usize) -> Self {
        let as_stored = |view: &View| view.element_size() == element_size;
        let whole = |view: &View, dim| {
            as_stored(view) && view.vectorizable != 0 && dim as usize == variant.dim
        };
        let has_runs = whole(&params.k, params.key_dim)
            && whole(&params.v, params.value_dim)
            && params.page_size % GRANULE == 0;
        let has_extras =
            [params.key_scores, params.k_zero, params.v_zero].iter().any(View::is_present)
                || !as_stored(&params.k)
                || !as_stored(&params.v);
        let page_size = if params.page_size > 0 { params.page_size } else { i32::MAX };
        Self {
            tile_rows: tile_rows as i32,
            row_tiles: Divisor::new(params.most_rows().div_ceil(tile_rows)),
            value_slices: Divisor::new((params.value_dim as usize).div_ceil(variant.columns())),
            group: Divisor::new(params.group as usize),
            page_size: Divisor::new(page_size as usize),
            has_runs: has_runs.into(),
            has_extras: has_extras.into(),
            widens: [params.q, params.k, params.v]
                .iter()
                .any(|view| view.element_size() == 1)
                .into(),
            ..Self::default()
        }
    }
}

/// How many blocks with this much shared memory a multiprocessor holds.
fn resident_blocks(device: &Device, shared_bytes: usize) -> usize {
    const RESERVED: usize = 1024;
    (device.shared_bytes + RESERVED) / (shared_bytes + RESERVED)
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    #[test]
    fn divisors_are_exact_below_two_to_the_31() {
        const LARGEST: usize = i32::MAX as usize;
        for value in (1..300).chain([65_535, 65_537, 1 << 30, (1 << 30) + 1, LARGEST]) {
            let Divisor { multiplier, shift, .. } = Divisor::new(value);
            let last_multiple = LARGEST / value * value;
            for number in [0, value - 1, value, last_multiple - 1, last_multiple, LARGEST] {
                assert_eq!((2 * number * multiplier as usize) >> (32 + shift), number / value);
            }
        }
    }
}
