//! Prefill's online softmax, on a micropanel at a time.

use std::f32::consts::LOG2_E;

use super::Prefill;
use super::rows::State;
use crate::cpu::softmax::RESCALE_THRESHOLD;
use crate::simd::{Vector, math, vectorized};

/// One step of the online softmax. The weights replace the scores, in the format of
/// `prefill.pv`, and divided by the `unit` of the outputs.
///
/// Scores are not pre-multiplied by log2(e): that would overflow a mask's lowest value, and after
/// the subtraction an overflow only means a weight of 0.
pub fn step<V: Vector>(
    prefill: &Prefill<V>,
    state: &mut State<V>,
    scores: &mut [V],
    outputs: &mut [V],
    unit: f32,
) {
    vectorized!(V, {
        let to_log2 = V::splat(prefill.folded_scale * LOG2_E);
        let mut highest = [state.row_max; 4];
        for four in scores.as_chunks::<4>().0 {
            for i in 0..4 {
                highest[i] = highest[i].max(four[i]);
            }
        }
        let highest = highest[0].max(highest[1]).max(highest[2].max(highest[3]));
        let (threshold, rise) = (V::splat(RESCALE_THRESHOLD), (highest - state.row_max) * to_log2);
        if threshold.any_below(rise) {
            let raised = threshold.if_below(rise, highest, state.row_max);
            let shrink = math::exp2((state.row_max - raised) * to_log2);
            (state.row_max, state.sum) = (raised, state.sum * shrink);
            for output in outputs {
                *output = *output * shrink;
            }
        }

        // A constant 1 takes the multiplication out of the usual loop.
        let sum = match unit {
            1.0 => exponentiate(prefill, scores, state.row_max, to_log2, 1.0),
            _ => exponentiate(prefill, scores, state.row_max, to_log2, unit.recip()),
        };
        state.sum = state.sum + sum;
    })
}

/// Replaces the scores by their weights times `factor`, and returns the weights' sum.
#[inline(always)]
fn exponentiate<V: Vector>(
    prefill: &Prefill<V>,
    scores: &mut [V],
    row_max: V,
    to_log2: V,
    factor: f32,
) -> V {
    let (factor, mut sums) = (V::splat(factor), [V::zero(); 2]);
    if prefill.pv.format.is_bf16::<V>() {
        for pair in 0..scores.len() / 2 {
            let even = math::exp2_for_bf16((scores[2 * pair] - row_max) * to_log2);
            let odd = math::exp2_for_bf16((scores[2 * pair + 1] - row_max) * to_log2);
            sums = [sums[0] + even, sums[1] + odd];
            // Packing may lose a NaN, but the sum keeps it.
            scores[pair] = (even * factor).pack_bf16(odd * factor);
        }
    } else if prefill.splits_weights() {
        // As `amx_split` pairs the keys, and in the room that their scores had.
        for tiles in scores.chunks_exact_mut(2 * V::LANES) {
            let (first, second) = tiles.split_at_mut(V::LANES);
            for (first, second) in first.iter_mut().zip(second) {
                let low = math::exp2((*first - row_max) * to_log2);
                let high = math::exp2((*second - row_max) * to_log2);
                sums = [sums[0] + low, sums[1] + high];
                let (low, high) = (low * factor, high * factor);
                let words = low.pack_bf16(high);
                let low = low - words.map_bits(|word| word << 16);
                let high = high - words.map_bits(|word| word & 0xffff_0000);
                (*first, *second) = (words, low.pack_bf16(high));
            }
        }
    } else {
        for pair in scores.as_chunks_mut::<2>().0 {
            for i in 0..2 {
                let weight = math::exp2((pair[i] - row_max) * to_log2);
                (pair[i], sums[i]) = (weight * factor, sums[i] + weight);
            }
        }
    }
    sums[0] + sums[1]
}
