//! What prefill and decode share: a block's shared memory, and how a call is cut into tiles.

use crate::cuda::kernel::Kernel;
use crate::cuda::params::{
    Divisor, GRANULE, KEY_METADATA_BYTES, Params, QUERY_METADATA_BYTES, STATE_FLOATS, Tiling, View,
};
use crate::cuda::prepass::Prepass;
use crate::cuda::runtime::scratch::Scratch;

/// Shared memory, as cuda/sm80/mainloop.cuh lays it out.
impl Kernel {
    /// Of Q, with its metadata.
    pub(super) fn query_bytes(&self, rows: usize) -> usize {
        rows * (self.tile.sm80_row_bytes(self.types)[0] + QUERY_METADATA_BYTES as usize)
    }

    /// Of all stages of K and V, with their metadata.
    pub(super) fn pipeline_bytes(&self, keys: usize) -> usize {
        let [_, k, v] = self.tile.sm80_row_bytes(self.types);
        self.tile.stages * keys * (k + v + 2 * KEY_METADATA_BYTES as usize)
    }

    /// Of rows of partial output, each with its softmax state.
    pub(super) fn partial_bytes(&self, rows: usize) -> usize {
        rows * (self.tile.sm80_columns() + STATE_FLOATS as usize) * size_of::<f32>()
    }
}

impl Divisor {
    /// With `2^shift >= value`, `2^(31 + shift) / value` rounded up fits 32 bits, and its error
    /// stays below one step of the quotient.
    pub(super) fn new(value: usize) -> Self {
        let shift = value.next_power_of_two().ilog2().min(31);
        let multiplier = (1usize << (31 + shift)).div_ceil(value.max(1)) as u32;
        Self { value: value as i32, multiplier, shift }
    }
}

impl Tiling {
    pub(super) fn new(params: &Params, kernel: &Kernel, tile_rows: usize) -> Self {
        let [_, key_type, _] = kernel.types.in_shared_memory();
        let as_stored = |view: &View| view.element_size() == key_type.size();
        let copies_whole = |view: &View, dim| {
            as_stored(view) && view.vectorizable != 0 && dim as usize == kernel.tile.key_dim
        };
        let whole_granules = copies_whole(&params.k, params.key_dim)
            && copies_whole(&params.v, params.value_dim)
            && params.page_size % GRANULE == 0;
        let has_extras =
            [params.key_scores, params.k_zero, params.v_zero].iter().any(View::is_present)
                || !as_stored(&params.k)
                || !as_stored(&params.v);
        let page_size = if params.page_size > 0 { params.page_size } else { i32::MAX };
        let value_slices = (params.value_dim as usize).div_ceil(kernel.tile.sm80_columns());
        Self {
            tile_rows: tile_rows as i32,
            row_tiles: Divisor::new(params.most_rows().div_ceil(tile_rows)),
            value_slices: Divisor::new(value_slices),
            group: Divisor::new(params.group as usize),
            page_size: Divisor::new(page_size as usize),
            whole_granules: whole_granules.into(),
            has_extras: has_extras.into(),
            widens: [params.q, params.k, params.v]
                .iter()
                .any(|view| view.element_size() == 1)
                .into(),
            ..Self::default()
        }
    }

    /// This tiling, pointed at the results of the pre-passes.
    pub(super) fn with_results_of(&self, prepass: &Prepass, scratch: Scratch) -> Self {
        Self { topk: prepass.topk(scratch), mask_blocks: prepass.mask_blocks(scratch), ..*self }
    }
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
