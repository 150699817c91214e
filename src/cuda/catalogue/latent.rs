//! The Hopper kernels for latent attention and head size 512.

use super::super::declaration::{Architecture, Block, Class, Family, Phase, Template, Tile};
use super::{BYTE_CACHES, COMMON, HALVES};
use crate::feature::Feature::*;
use crate::feature::Features;

const LATENT: Class = Class {
    header: "latent/kernel.cuh",
    name: "latent::Attention",
    options: &["false"],
    architecture: Architecture::Sm90,
    phase: Phase::Whole,
    block: |_, _| Block { threads: 384, shared_bytes: 232_448 },
};

const DECODE: Class = Class {
    header: "latent/decode/kernel.cuh",
    name: "latent::decode::PlainAttention",
    options: &[],
    block: |types, tile| {
        // Rows of whole slabs, and then P, the factors and scales, the metadata and the barriers.
        let row_bytes = (tile.key_dim * types.in_shared_memory()[1].size()).next_multiple_of(128);
        let rest = (tile.stages * 2688 + 768).next_multiple_of(1024);
        Block { threads: 384, shared_bytes: tile.stages * tile.keys * row_bytes + rest }
    },
    ..LATENT
};

const SUPPORTED: Features = COMMON.with(&[Pages, PagesNotBy16, PagesNotBy8, KeyLists]);

pub const FAMILIES: &[Family] = &[
    Family {
        name: "sm90_latent_decode",
        template: Template::Class(&DECODE),
        types: HALVES,
        supports: SUPPORTED,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[Tile { rows: 16, ..tile(576) }],
    },
    Family {
        name: "sm90_latent_decode",
        template: Template::Class(&Class { name: "latent::decode::Attention", ..DECODE }),
        types: BYTE_CACHES,
        supports: SUPPORTED.with(&[QuantizedCache]),
        requires: Features::NONE.with(&[QuantizedCache]),
        pads_heads: true,
        tiles: &[Tile { rows: 16, stages: 5, ..tile(576) }],
    },
    Family {
        name: "sm90_latent",
        template: Template::Class(&LATENT),
        types: HALVES,
        supports: SUPPORTED,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[tile(512), tile(576)],
    },
    Family {
        name: "sm90_byte_latent",
        template: Template::Class(&Class { options: &["true"], ..LATENT }),
        types: HALVES,
        supports: SUPPORTED.with(&[QuantizedCache]),
        requires: Features::NONE.with(&[QuantizedCache]),
        pads_heads: true,
        tiles: &[tile(576)],
    },
];

const fn tile(key_dim: usize) -> Tile {
    Tile { key_dim, value_dim: 512, rows: 64, keys: 64, stages: 3, cycles: 0 }
}
