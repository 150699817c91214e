//! Decode's online softmax, on a row at a time.

use std::f32::consts::LOG2_E;

use crate::cpu::softmax::RESCALE_THRESHOLD;
use crate::simd::{Vector, math};

/// One step of the online softmax. The weights replace the scores.
#[inline(always)]
pub fn step<V: Vector>(scores: &mut [V], row_max: &mut f32, sum: &mut V, outputs: &mut [V]) {
    let mut highest = V::splat(*row_max);
    for &score in scores.iter() {
        highest = highest.max(score);
    }
    if V::splat(RESCALE_THRESHOLD / LOG2_E).any_below(highest - V::splat(*row_max)) {
        let raised = highest.max_lane();
        // Nothing to shrink in a row's first block, which is all that a short call has.
        if V::zero().any_below(*sum) {
            let shrink = math::exp(V::splat(*row_max - raised));
            *sum = *sum * shrink;
            for output in outputs {
                *output = *output * shrink;
            }
        }
        *row_max = raised;
    }
    let (row_max, mut block_sum) = (V::splat(*row_max), V::zero());
    for score in scores {
        *score = math::exp(*score - row_max);
        block_sum = block_sum + *score;
    }
    *sum = *sum + block_sum;
}
