//! Dropout, for both passes. docs/training.md defines which weights it drops.

use bytemuck::cast_slice_mut;

use super::keys::Keys;
use super::sequence::Task;
use crate::problem::Dropout;
use crate::simd::{Vector, vectorized};

/// Multiplies each of a micropanel's weights by 0 or by `1 / (1 - p)`. A vector holds one of `keys`.
#[inline(never)]
pub fn apply<V: Vector>(
    dropout: &Dropout,
    task: &Task,
    micropanel: usize,
    keys: &Keys,
    weights: &mut [V],
) {
    let mut halves = [V::zero(); 2];
    let (lows, highs) = cast_slice_mut::<V, u32>(&mut halves).split_at_mut(V::LANES);
    let rows = task.rows.start + micropanel * V::LANES..task.rows.end;
    let rows = task.sequence.rows_at(task.heads.start, rows);
    for ((low, high), (_, at)) in lows.iter_mut().zip(highs).zip(rows) {
        let word = row_word(dropout, at);
        (*low, *high) = (word as u32, (word >> 32) as u32);
    }
    let (threshold, factor) = (dropout.threshold, dropout.factor.to_bits());
    vectorized!(V, {
        for (nth, weight) in weights.iter_mut().take(keys.len()).enumerate() {
            let key = keys.position(nth) as u32;
            let factors = halves[0].zip_bits(
                halves[1],
                #[inline(always)]
                |low, high| {
                    let draw = mix32(mix32(low.wrapping_add(key)) ^ high) >> 8;
                    if (draw as i32) < threshold as i32 { 0 } else { factor }
                },
            );
            *weight = *weight * factors;
        }
    })
}

/// What a row's draws start from.
fn row_word(dropout: &Dropout, [batch, head, token]: [usize; 3]) -> u64 {
    let words = [dropout.seed, dropout.offset, (batch as u64) << 32 | head as u64, token as u64];
    words.into_iter().fold(0, |state, word| mix64(state ^ word))
}

/// A step of SplitMix64.
fn mix64(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// MurmurHash3's finaliser.
#[inline(always)]
fn mix32(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    x ^ x >> 16
}
