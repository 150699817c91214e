//! The Hopper kernels of the backward pass.

use super::super::declaration::Type::Half;
use super::super::declaration::Types::Float;
use super::super::declaration::{Architecture, Block, Class, Family, Phase, Template, Tile};
use super::COMMON;
use crate::feature::Feature::*;
use crate::feature::Features;

pub const FAMILIES: &[Family] = &[
    Family {
        name: "sm90_base_backward",
        template: Template::Class(&class(&["hopper::backward::kBaseFamily"])),
        types: &[Float(Half)],
        supports: COMMON,
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[
            tile([64, 64], 128, 2),
            tile([128, 128], 64, 2),
            tile([192, 128], 64, 2),
            tile([256, 256], 64, 1),
        ],
    },
    Family {
        name: "sm90_general_backward",
        template: Template::Class(&class(&["hopper::backward::kGeneralFamily"])),
        types: &[Float(Half)],
        supports: COMMON.with(&[Softcap, Mask, PerRowMask, UnalignedMask, Dropout]),
        requires: Features::NONE,
        pads_heads: true,
        tiles: &[tile([64, 64], 64, 4), tile([128, 128], 64, 2), tile([256, 256], 64, 1)],
    },
];

const fn class(options: &'static [&'static str]) -> Class {
    Class {
        header: "backward/sm90/kernel.cuh",
        name: "hopper::backward::Kernel",
        options,
        architecture: Architecture::Sm90,
        phase: Phase::Backward,
        block: |_, _| Block { threads: 512, shared_bytes: 227 * 1024 },
    }
}

/// A block keeps 128 keys, and `stages` tiles of `rows` queries stream past them.
const fn tile([key_dim, value_dim]: [usize; 2], rows: usize, stages: usize) -> Tile {
    Tile { key_dim, value_dim, rows, keys: 128, stages, cycles: 0 }
}
