//! The Hopper kernels of cuda/sm90.

use super::super::declaration::Template::*;
use super::super::declaration::Type::*;
use super::super::declaration::Types::{Quantized, Widened};
use super::super::declaration::{Family, Sm90Family, Tile};
use super::{ANY_SCALE, COMMON, HALVES, ON_COPIES};
use crate::feature::Feature::*;
use crate::feature::Features;

/// A mask that all rows and heads share, in any layout.
const KEY_MASK: Features = Features::NONE.with(&[Mask, UnalignedMask]);

/// Their masks are bool, and the blocks of their key lists are multiples of half a tile.
const PAGED: Features = COMMON
    .with(&[Pages, PagesNotBy16, PagesNotBy8, KeyLists, BatchInvariant])
    .with(&[Mask, PerRowMask, UnalignedMask]);

pub const FAMILIES: &[Family] = &[
    Family {
        name: "sm90_base",
        template: Sm90Prefill(Sm90Family::Base),
        types: HALVES,
        supports: COMMON.with(&[BatchInvariant]),
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[
            sm90([64, 64], [64, 128], 4, 1500),
            sm90([64, 64], [128, 128], 4, 1890),
            sm90([64, 64], [192, 128], 4, 2420),
            sm90([96, 96], [128, 128], 2, 2100),
            sm90([128, 128], [64, 128], 2, 1800),
            sm90([128, 128], [128, 128], 2, 2300),
            sm90([192, 128], [128, 128], 2, 2700),
            sm90([256, 256], [64, 64], 2, 1600),
            sm90([256, 256], [128, 64], 2, 2070),
        ],
    },
    // Whether top-k drops keys depends on the whole batch, and so would the choice between these
    // two families. Neither can therefore be batch-invariant.
    Family {
        name: "sm90_key_bias",
        template: Sm90Prefill(Sm90Family::KeyBias),
        types: HALVES,
        supports: COMMON.union(KEY_MASK).with(&[KeyScores]),
        requires: Features::NONE.with(&[KeyScores]),
        pads_heads: true,
        tiles: &[
            sm90([64, 64], [64, 128], 4, 1650),
            sm90([64, 64], [128, 128], 4, 2100),
            sm90([64, 64], [192, 128], 4, 2700),
            sm90([128, 128], [64, 128], 2, 1950),
            sm90([128, 128], [128, 128], 2, 2500),
            sm90([256, 256], [64, 64], 2, 1700),
            sm90([256, 256], [128, 64], 2, 2200),
        ],
    },
    Family {
        name: "sm90_gather",
        template: Sm90Prefill(Sm90Family::Gather),
        types: HALVES,
        supports: COMMON.union(KEY_MASK).with(&[KeyScores, TopK]),
        requires: Features::NONE.with(&[KeyScores, TopK]),
        pads_heads: true,
        tiles: &[
            sm90([64, 64], [128, 128], 4, 2100),
            sm90([128, 128], [128, 128], 2, 2500),
            sm90([256, 256], [128, 64], 2, 2200),
        ],
    },
    Family {
        name: "sm90_paged",
        template: Sm90Prefill(Sm90Family::Paged),
        // One kernel for both types would be 3 to 5% slower.
        types: HALVES,
        supports: PAGED,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[
            sm90([64, 64], [64, 128], 4, 1500),
            sm90([64, 64], [128, 128], 4, 1890),
            sm90([128, 128], [64, 128], 3, 1850),
            sm90([128, 128], [128, 128], 3, 2400),
            sm90([192, 128], [128, 128], 2, 2700),
            sm90([256, 256], [128, 64], 2, 2070),
        ],
    },
    Family {
        name: "sm90_widening",
        template: Sm90Prefill(Sm90Family::Widening),
        // These are V's types, which need not be the output's.
        types: &[Widened(F16), Widened(Bf16)],
        supports: PAGED.with(&[QuantizedCache, Softcap]),
        requires: Features::NONE.with(&[QuantizedCache]),
        pads_heads: true,
        tiles: &[
            sm90([64, 64], [128, 128], 4, 2100),
            sm90([128, 128], [64, 128], 2, 2050),
            sm90([128, 128], [128, 128], 2, 3000),
            // With 512 threads, a kernel starts with too few registers for an output this wide.
            sm90([256, 256], [64, 64], 2, 1700),
        ],
    },
    Family {
        name: "sm90_blocks",
        template: Sm90Prefill(Sm90Family::Blocks),
        types: &[Widened(Half)],
        // The rows of K and V need no alignment. Those of Q do.
        supports: PAGED.with(&[BlockCache, UnalignedInputs, Softcap]),
        requires: Features::NONE.with(&[BlockCache]),
        pads_heads: true,
        tiles: &[sm90([128, 128], [64, 64], 2, 2400)],
    },
    Family {
        name: "sm90_general",
        template: Sm90Prefill(Sm90Family::General),
        types: HALVES,
        supports: COMMON.union(ANY_SCALE).with(&[
            Pages,
            PagesNotBy16,
            Mask,
            PerRowMask,
            UnalignedMask,
            Softcap,
            BatchInvariant,
        ]),
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[
            sm90([64, 64], [128, 128], 4, 2300),
            sm90([128, 128], [128, 128], 2, 2700),
            sm90([192, 128], [128, 96], 2, 2400),
            sm90([256, 256], [128, 64], 2, 2300),
        ],
    },
    Family {
        name: "sm90_quantized",
        template: Sm90Prefill(Sm90Family::Base),
        types: &[Quantized { qk: Int8, pv: Bf16 }],
        supports: ON_COPIES,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[sm90([128, 128], [192, 128], 4, 2600)],
    },
    Family {
        name: "sm90_quantized",
        template: Sm90Prefill(Sm90Family::Base),
        types: &[Quantized { qk: Int8, pv: Fp8 }, Quantized { qk: Fp8, pv: Fp8 }],
        supports: ON_COPIES,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[sm90([128, 128], [192, 128], 3, 2600)],
    },
];

const fn sm90(
    [key_dim, value_dim]: [usize; 2],
    [rows, keys]: [usize; 2],
    stages: usize,
    cycles: usize,
) -> Tile {
    Tile { key_dim, value_dim, rows, keys, stages, cycles }
}
