//! The portable kernels of cuda/sm80.

use super::super::declaration::Template::*;
use super::super::declaration::Type::*;
use super::super::declaration::Types::{Blocks, Float, Quantized};
use super::super::declaration::{Family, Tile};
use super::{ANY_INPUTS, ANY_SCALE, BYTE_CACHES, COMMON, HALVES, ON_COPIES};
use crate::feature::Feature::*;
use crate::feature::Features;

/// What the mainloop of cuda/sm80/mainloop.cuh takes.
const SM80_GENERAL: Features = COMMON
    .union(ANY_SCALE)
    .union(ANY_INPUTS)
    .with(&[Pages, PagesNotBy16, PagesNotBy8])
    .with(&[Mask, PerRowMask, UnalignedMask])
    .with(&[KeyScores, TopK, TopKByRow, KeyLists])
    .with(&[Softcap, UnalignedOutput, BatchInvariant]);

/// What the mainloop of cuda/sm80/base_mainloop.cuh takes.
const BASE_DECODE: Features = COMMON
    .union(ANY_SCALE)
    .with(&[Pages, PagesNotBy16, PagesNotBy8])
    .with(&[BroadcastInputs, UnalignedOutput]);

pub const FAMILIES: &[Family] = &[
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
        supports: SM80_GENERAL.with(&[Dropout]),
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[
            sm80(64, [32, 64], 2),
            sm80(128, [32, 32], 2),
            sm80(256, [16, 32], 2),
            // The copy of a block format has keys of twice their size.
            Tile { value_dim: 256, ..sm80(512, [16, 32], 1) },
            wide([16, 32], 1),
        ],
    },
    Family {
        name: "sm80_prefill",
        template: Sm80Prefill,
        types: &[Float(F32)],
        supports: SM80_GENERAL.with(&[Dropout]),
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[sm80(64, [32, 32], 2), sm80(128, [32, 32], 1), sm80(256, [16, 32], 1)],
    },
    // With one query, no key that is loaded is hidden, and leaving out the scan of V shortens a call.
    Family {
        name: "sm80_base_decode",
        template: Sm80BaseDecode { multi_token: false },
        types: HALVES,
        supports: BASE_DECODE,
        requires: Features::NONE,
        pads_heads: false,
        tiles: &[sm80(64, [16, 32], 2), sm80(128, [16, 16], 2)],
    },
    Family {
        name: "sm80_multi_token_decode",
        template: Sm80BaseDecode { multi_token: true },
        types: HALVES,
        supports: BASE_DECODE,
        requires: Features::NONE,
        pads_heads: false,
        tiles: &[sm80(64, [16, 32], 2), sm80(128, [16, 16], 2)],
    },
    Family {
        name: "sm80_multi_token_decode",
        template: Sm80BaseDecode { multi_token: true },
        types: BYTE_CACHES,
        supports: BASE_DECODE.with(&[QuantizedCache]),
        requires: Features::NONE.with(&[QuantizedCache]),
        pads_heads: false,
        tiles: &[sm80(64, [16, 32], 2), sm80(128, [16, 32], 2)],
    },
    Family {
        name: "sm80_block_decode",
        template: Sm80BlockDecode,
        types: &[Blocks(Half), Blocks(F32)],
        supports: SM80_GENERAL
            .outside(Features::NONE.with(&[QuantizedQueries, QuantizedCache, ZeroPoints]))
            .with(&[BlockCache]),
        requires: Features::NONE.with(&[BlockCache]),
        pads_heads: true,
        tiles: &[
            sm80(64, [8, 32], 2),
            sm80(96, [8, 32], 2),
            sm80(128, [8, 32], 2),
            sm80(256, [8, 32], 2),
        ],
    },
    Family {
        name: "sm80_decode",
        template: Sm80Decode,
        types: BYTE_CACHES,
        supports: SM80_GENERAL,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[
            sm80(64, [16, 32], 2),
            sm80(128, [16, 32], 2),
            sm80(256, [16, 32], 2),
            wide([16, 16], 3),
        ],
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
            wide([16, 16], 2),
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
            wide([16, 8], 1),
        ],
    },
];

const fn sm80(dim: usize, [rows, keys]: [usize; 2], stages: usize) -> Tile {
    Tile { key_dim: dim, value_dim: dim, rows, keys, stages, cycles: 0 }
}

/// The largest heads, which are latent attention's.
const fn wide(shape: [usize; 2], stages: usize) -> Tile {
    Tile { value_dim: 512, ..sm80(576, shape, stages) }
}
