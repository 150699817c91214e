//! The Hopper kernels of cuda/sm90/decode. Two blocks fit on a multiprocessor.

use super::super::declaration::Type::*;
use super::super::declaration::Types::ByteCache;
use super::super::declaration::{Architecture, Block, Class, Family, Phase, Template, Tile};
use super::{COMMON, HALVES};
use crate::feature::Feature::*;
use crate::feature::Features;

const DECODE: Class = Class {
    header: "sm90/decode/kernel.cuh",
    name: "hopper::decode::PlainAttention",
    options: &[],
    architecture: Architecture::Sm90,
    phase: Phase::Step,
    block: |types, tile| {
        // The rows' state and the barriers, then Q, two tiles of P, and the stages.
        let operands = tile.rows * (tile.key_dim + 2 * tile.keys) * 2;
        let row_bytes = (tile.key_dim + tile.value_dim) * types.in_shared_memory()[1].size();
        Block { threads: 256, shared_bytes: 7168 + operands + tile.stages * tile.keys * row_bytes }
    },
};

const SUPPORTED: Features =
    COMMON.outside(Features::NONE.with(&[PackedQueries, PackedKeys])).with(&[Pages]);

pub const FAMILIES: &[Family] = &[
    Family {
        name: "sm90_decode",
        template: Template::Class(&DECODE),
        types: HALVES,
        supports: SUPPORTED,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[tile(16, 3, 2250), tile(32, 2, 1570), tile(48, 2, 1600), tile(64, 2, 1720)],
    },
    Family {
        name: "sm90_decode",
        template: Template::Class(&Class { name: "hopper::decode::Attention", ..DECODE }),
        types: &[ByteCache { out: Half, cache: Fp8 }],
        supports: SUPPORTED.with(&[QuantizedCache]),
        requires: Features::NONE.with(&[QuantizedCache]),
        pads_heads: true,
        tiles: &[
            tile(16, 6, 1900),
            tile(32, 5, 1270),
            tile(48, 5, 1500),
            tile(64, 4, 1830),
            tile(80, 4, 2320),
        ],
    },
];

/// `cycles` are those of a step in both blocks, as fitted. A second block gains little on 16 rows.
const fn tile(rows: usize, stages: usize, cycles: usize) -> Tile {
    Tile { key_dim: 128, value_dim: 128, rows, keys: 64, stages, cycles }
}
