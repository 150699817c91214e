//! The kernels for small heads on short sequences.

use super::super::declaration::{Architecture, Block, Class, Family, Phase, Template, Tile};
use super::{COMMON, HALVES};
use crate::feature::Feature::*;
use crate::feature::Features;

const SHORT: Class = Class {
    header: "short/attention.cuh",
    name: "short_keys::Attention",
    options: &[],
    architecture: Architecture::Sm80,
    phase: Phase::Short,
    block: |_, _| Block { threads: 128, shared_bytes: 0 },
};

pub const FAMILIES: &[Family] = &[Family {
    name: "sm80_short",
    template: Template::Class(&SHORT),
    types: HALVES,
    supports: COMMON.with(&[Mask, PerRowMask, UnalignedMask, BroadcastInputs]),
    requires: Features::NONE,
    pads_heads: true,
    tiles: &[tile(32, 16, 32), tile(64, 32, 32)],
}];

const fn tile(dim: usize, rows: usize, keys: usize) -> Tile {
    Tile { key_dim: dim, value_dim: dim, rows, keys, stages: 1, cycles: 0 }
}
