//! Every CUDA attention kernel, declared once. Selection, refusals, the instantiations that the
//! build compiles and the table in docs/cuda.md all follow from this list.
//!
//! The build script reads these files too, so they are plain data.

mod backward_sm80;
mod backward_sm90;
mod decode_sm90;
mod latent;
mod short;
mod sm80;
mod sm90;
mod split_f32;

use super::declaration::Type::*;
use super::declaration::Types::{ByteCache, Float};
use super::declaration::{Family, Types};
use crate::feature::Feature::*;
use crate::feature::Features;

#[allow(unused_imports, reason = "the build script has no planner")]
pub use backward_sm80::portable_backward_block;

/// Cheapest first: a call gets the first family of its phase that can take it.
pub fn families() -> impl Iterator<Item = &'static Family> + Clone {
    const GROUPS: [&[Family]; 8] = [
        latent::FAMILIES,
        short::FAMILIES,
        split_f32::FAMILIES,
        decode_sm90::FAMILIES,
        sm90::FAMILIES,
        sm80::FAMILIES,
        backward_sm90::FAMILIES,
        backward_sm80::FAMILIES,
    ];
    GROUPS.into_iter().flatten()
}

/// What every kernel takes from cuda/common: each row's visible keys, and the epilogue's extras.
const COMMON: Features = Features::NONE
    .with(&[Lengths, StartPositions, RightBound, LeftBound, PackedQueries, PackedKeys])
    .with(&[Sinks, LogSumExp]);

const ANY_SCALE: Features = Features::NONE.with(&[NonPositiveScale, UnfoldableScale]);

/// Q, K and V of any type and layout, as a loader that goes element by element can read them.
const ANY_INPUTS: Features = Features::NONE
    .with(&[QuantizedQueries, QuantizedCache, ZeroPoints])
    .with(&[UnalignedInputs, BroadcastInputs]);

/// The 8-bit precisions read dense copies that a pre-pass makes, with the scale already in Q's.
const ON_COPIES: Features = COMMON
    .union(ANY_SCALE)
    .union(ANY_INPUTS)
    .with(&[Pages, PagesNotBy16, PagesNotBy8, KeyLists, BatchInvariant])
    .with(&[Mask, PerRowMask, UnalignedMask]);

const HALVES: &[Types] = &[Float(F16), Float(Bf16)];
const BYTE_CACHES: &[Types] =
    &[ByteCache { out: Half, cache: Int8 }, ByteCache { out: Half, cache: Fp8 }];
