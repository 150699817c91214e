//! The portable kernels of the backward pass.

use super::super::declaration::Type::{F32, Half};
use super::super::declaration::Types::Float;
use super::super::declaration::{Architecture, Block, Class, Family, Phase, Template, Tile, Types};
use super::{ANY_SCALE, COMMON};
use crate::feature::Feature::*;
use crate::feature::Features;

/// Inputs that are unaligned, or of another type than `out`, are copied first.
const SUPPORTS: Features = COMMON
    .union(ANY_SCALE)
    .with(&[UnalignedInputs, UnalignedOutput, BroadcastInputs, NarrowerCache])
    .with(&[Mask, MaskOfOtherType, PerRowMask, UnalignedMask])
    .with(&[Softcap, KeyScores, TopK, TopKByRow, Dropout, BatchInvariant]);

const KERNEL: Template = Template::Class(&Class {
    header: "backward/sm80/kernel.cuh",
    name: "portable::BackwardKernel",
    options: &[],
    architecture: Architecture::Sm80,
    phase: Phase::Backward,
    block: |types, tile| portable_backward_block(types, tile, tile.keys, tile.stages),
});

pub const FAMILIES: &[Family] = &[
    Family {
        name: "sm80_backward",
        template: KERNEL,
        types: &[Float(Half)],
        supports: SUPPORTS,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[
            tile(64, [64, 128]),
            tile(128, [64, 128]),
            tile(256, [64, 64]),
            tile(256, [32, 64]),
        ],
    },
    Family {
        name: "sm80_backward",
        template: KERNEL,
        types: &[Float(F32)],
        supports: SUPPORTS,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[tile(64, [32, 64]), tile(128, [32, 64]), tile(256, [16, 32])],
    },
];

const fn tile(dim: usize, [rows, keys]: [usize; 2]) -> Tile {
    Tile { key_dim: dim, value_dim: dim, rows, keys, stages: 2, cycles: 0 }
}

/// A block may have half the tile's keys, and a single stage of Q and dO.
pub fn portable_backward_block(types: Types, tile: &Tile, keys: usize, stages: usize) -> Block {
    let size = types.in_shared_memory()[0].size();
    let header = 1280 + 8 * tile.keys;
    let (operands, scores) = ((keys + stages * tile.rows) * tile.key_dim, tile.rows * keys);
    let warps = keys * size / 64 * tile.key_dim / 64;
    Block { threads: 32 * warps, shared_bytes: header + 2 * size * (operands + scores) }
}
