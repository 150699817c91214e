//! f32 prefill on the tensor cores.

use super::super::declaration::{
    Architecture, Block, Class, Family, Phase, Template, Tile, Type, Types,
};
use super::{ANY_SCALE, COMMON};
use crate::feature::Feature::*;
use crate::feature::Features;

const WARPS: usize = 4;

const SPLIT: Class = Class {
    header: "split/prefill.cuh",
    name: "split::Prefill",
    options: &[],
    architecture: Architecture::Sm80,
    phase: Phase::Prefill,
    // The rows of Q and a tile each of K and V, with their metadata.
    block: |_, tile| Block {
        threads: 32 * WARPS,
        shared_bytes: WARPS * tile.rows * (4 * tile.key_dim + 48)
            + 2 * tile.keys * (4 * tile.key_dim + 16),
    },
};

pub const FAMILIES: &[Family] = &[Family {
    name: "sm80_split_prefill",
    template: Template::Class(&SPLIT),
    types: &[Types::Float(Type::F32)],
    supports: COMMON
        .union(ANY_SCALE)
        .with(&[Pages, PagesNotBy16, PagesNotBy8])
        .with(&[Mask, PerRowMask, UnalignedMask])
        .with(&[Softcap, BroadcastInputs, BatchInvariant]),
    requires: Features::NONE,
    pads_heads: true,
    tiles: &[tile(64, 32, 64), tile(128, 32, 32), tile(256, 16, 32)],
}];

const fn tile(dim: usize, rows: usize, keys: usize) -> Tile {
    Tile { key_dim: dim, value_dim: dim, rows, keys, stages: 1, cycles: 0 }
}
