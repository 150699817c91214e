//! Every CUDA attention kernel, declared once. Selection, refusals, the instantiations that the
//! build compiles and the table in docs/cuda.md all follow from this list.
//!
//! The build script reads this file too, so it is plain data.

use super::declaration::Template::*;
use super::declaration::Type::*;
use super::declaration::Types::{Blocks, ByteCache, Float, Quantized};
use super::declaration::{Family, Tile, Types};
use crate::feature::Feature::*;
use crate::feature::Features;

/// What every kernel takes from cuda/common: each row's visible keys, and the epilogue's extras.
const COMMON: Features = Features::NONE
    .with(&[Lengths, StartPositions, RightBound, LeftBound, PackedQueries, PackedKeys])
    .with(&[Sinks, LogSumExp]);

const ANY_SCALE: Features = Features::NONE.with(&[NonPositiveScale, UnfoldableScale]);

/// A mask that all rows and heads share, in any layout.
const KEY_MASK: Features = Features::NONE.with(&[Mask, UnalignedMask]);

/// Q, K and V of any type and layout, as a loader that goes element by element can read them.
const ANY_INPUTS: Features = Features::NONE
    .with(&[QuantizedQueries, QuantizedCache, ZeroPoints])
    .with(&[UnalignedInputs, BroadcastInputs]);

/// The 8-bit precisions read copies that a pre-pass makes, with the scale already in Q's.
const ON_COPIES: Features = COMMON.union(ANY_SCALE).union(ANY_INPUTS).with(&[BatchInvariant]);

/// What the mainloop of cuda/sm80/mainloop.cuh takes.
const SM80_GENERAL: Features = COMMON
    .union(ANY_SCALE)
    .union(ANY_INPUTS)
    .with(&[Pages, PagesNotBy16, PagesNotBy8])
    .with(&[Mask, PerRowMask, UnalignedMask])
    .with(&[Softcap, KeyScores, TopK, TopKByRow, UnalignedOutput, BatchInvariant]);

const HALVES: &[Types] = &[Float(F16), Float(Bf16)];

/// Cheapest first: a call gets the first family of its phase that can take it.
pub const FAMILIES: &[Family] = &[
    Family {
        name: "sm90_base",
        template: Sm90Prefill("kBaseFamily"),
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
        template: Sm90Prefill("kKeyBiasFamily"),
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
        template: Sm90Prefill("kGatherFamily"),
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
        name: "sm90_general",
        template: Sm90Prefill("kGeneralFamily"),
        types: HALVES,
        supports: COMMON.union(ANY_SCALE).with(&[
            Pages,
            PagesNotBy16,
            Mask,
            PerRowMask,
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
        template: Sm90Prefill("kBaseFamily"),
        types: &[Quantized { qk: Int8, pv: Bf16 }],
        supports: ON_COPIES,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[sm90([128, 128], [192, 128], 4, 2600)],
    },
    Family {
        name: "sm90_quantized",
        template: Sm90Prefill("kBaseFamily"),
        types: &[Quantized { qk: Int8, pv: Fp8 }, Quantized { qk: Fp8, pv: Fp8 }],
        supports: ON_COPIES,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[sm90([128, 128], [192, 128], 3, 2600)],
    },
    Family {
        name: "sm80_base_prefill",
        template: Sm80BasePrefill,
        types: HALVES,
        supports: COMMON.with(&[BroadcastInputs, BatchInvariant]),
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[sm80(64, [32, 128], 1), sm80(128, [32, 64], 1), sm80(256, [16, 64], 1)],
    },
    Family {
        name: "sm80_quantized",
        template: Sm80BasePrefill,
        types: &[Quantized { qk: Int8, pv: Bf16 }],
        supports: ON_COPIES,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[sm80(128, [32, 64], 1)],
    },
    Family {
        name: "sm80_prefill",
        template: Sm80Prefill,
        types: HALVES,
        supports: SM80_GENERAL,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[
            sm80(64, [32, 64], 2),
            sm80(128, [32, 32], 2),
            sm80(256, [16, 32], 2),
            sm80(512, [16, 32], 1),
        ],
    },
    Family {
        name: "sm80_prefill",
        template: Sm80Prefill,
        types: &[Float(F32)],
        supports: SM80_GENERAL,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[sm80(64, [32, 32], 2), sm80(128, [32, 32], 1), sm80(256, [16, 32], 1)],
    },
    // With one query, no key that is loaded is hidden, and leaving out the scan of V shortens a call.
    Family {
        name: "sm80_base_decode",
        template: Sm80BaseDecode { multi_token: false },
        types: HALVES,
        supports: COMMON.union(ANY_SCALE).with(&[Pages, BroadcastInputs, UnalignedOutput]),
        requires: Features::NONE,
        pads_heads: false,
        tiles: &[sm80(64, [16, 32], 2), sm80(128, [16, 16], 2)],
    },
    Family {
        name: "sm80_multi_token_decode",
        template: Sm80BaseDecode { multi_token: true },
        types: HALVES,
        supports: COMMON.union(ANY_SCALE).with(&[Pages, BroadcastInputs, UnalignedOutput]),
        requires: Features::NONE,
        pads_heads: false,
        tiles: &[sm80(64, [16, 32], 2), sm80(128, [16, 16], 2)],
    },
    Family {
        name: "sm80_block_decode",
        template: Sm80BlockDecode,
        types: &[Blocks(F16), Blocks(Bf16), Blocks(F32)],
        supports: SM80_GENERAL
            .outside(Features::NONE.with(&[QuantizedQueries, QuantizedCache, ZeroPoints]))
            .with(&[BlockCache]),
        requires: Features::NONE.with(&[BlockCache]),
        pads_heads: true,
        tiles: &[sm80(64, [8, 32], 2), sm80(128, [8, 32], 2), sm80(256, [8, 32], 2)],
    },
    Family {
        name: "sm80_decode",
        template: Sm80Decode,
        types: &[
            ByteCache { out: F16, cache: Int8 },
            ByteCache { out: F16, cache: Fp8 },
            ByteCache { out: Bf16, cache: Int8 },
            ByteCache { out: Bf16, cache: Fp8 },
        ],
        supports: SM80_GENERAL,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[sm80(64, [16, 32], 2), sm80(128, [16, 32], 2), sm80(256, [16, 16], 2)],
    },
    Family {
        name: "sm80_decode",
        template: Sm80Decode,
        types: HALVES,
        supports: SM80_GENERAL,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[
            sm80(64, [16, 32], 2),
            sm80(128, [16, 16], 2),
            sm80(256, [16, 16], 2),
            sm80(512, [16, 16], 2),
        ],
    },
    Family {
        name: "sm80_decode",
        template: Sm80Decode,
        types: &[Float(F32)],
        supports: SM80_GENERAL,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[
            sm80(64, [16, 16], 2),
            sm80(128, [16, 16], 1),
            sm80(256, [16, 16], 1),
            sm80(512, [16, 16], 1),
        ],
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

const fn sm80(dim: usize, [rows, keys]: [usize; 2], stages: usize) -> Tile {
    Tile { key_dim: dim, value_dim: dim, rows, keys, stages, cycles: 0 }
}
