//! The Hopper kernels for latent attention and head size 512.

use super::super::declaration::{Architecture, Block, Class, Family, Phase, Template, Tile};
use super::{COMMON, HALVES};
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

const SUPPORTED: Features = COMMON.with(&[Pages, PagesNotBy16, PagesNotBy8, KeyLists]);

pub const FAMILIES: &[Family] = &[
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
