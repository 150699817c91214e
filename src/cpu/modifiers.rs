//! The score modifiers: all that happens between Q·K and the softmax, for every kernel.

use crate::addends;
use crate::feature::Feature;
use crate::problem::AttentionProblem;
use crate::simd::{Vector, math, vectorized};

/// The features that [`apply`] serves.
pub const FEATURES: &[Feature] = &[
    Feature::NonPositiveScale,
    Feature::Softcap,
    Feature::KeyScores,
    Feature::Mask,
    Feature::MaskOfOtherType,
];

/// Lines up what belongs to rows and keys with a run of scores. In prefill a vector holds one key's
/// scores for several rows, and in decode one row's scores for several keys.
pub trait ScoreLayout<V> {
    /// Applies the zero points, and whatever of the scales Q and K did not carry into the product.
    fn scale(&self, scores: &mut [V]);

    /// Replaces each score by `combine(score, its key's bias)`.
    fn zip_key_biases(&self, scores: &mut [V], combine: impl Fn(V, V) -> V);

    /// Replaces each score by `combine(score, the mask's addend)`, unless the addends are all 0.
    fn zip_mask(&mut self, scores: &mut [V], combine: impl Fn(V, V) -> V);

    /// Gives -inf to padding, and to keys that causality, a window or top-k hides from a row.
    fn hide(&self, scores: &mut [V]);
}

/// Turns products into logits. Each feature costs one branch for the whole run. What hides keys
/// comes last and replaces scores, so that nothing of a hidden key is left in them.
#[inline(always)]
pub fn apply<V: Vector>(
    problem: &AttentionProblem,
    mut layout: impl ScoreLayout<V>,
    scores: &mut [V],
) {
    layout.scale(scores);
    if let Some(cap) = problem.softcap {
        for score in scores.iter_mut() {
            *score = math::tanh(*score * V::splat(cap.recip())) * V::splat(cap);
        }
    }
    if problem.dynamic_mask.is_some() {
        layout.zip_key_biases(
            scores,
            #[inline(always)]
            |score, bias| score + bias,
        );
    }
    layout.zip_mask(
        scores,
        #[inline(always)]
        |score, addend| addends::add(score, addend),
    );
    layout.hide(scores);
}

/// The derivative of the softcap at each scaled product. It is 0 at a NaN, which may be a hidden
/// key's; a visible one's gradient is NaN already.
pub fn softcap_slopes<V: Vector>(cap: f32, products: &[V], slopes: &mut [V]) {
    vectorized!(V, {
        for (slope, &product) in slopes.iter_mut().zip(products) {
            let (one, tanh) = (V::splat(1.0), math::tanh(product * V::splat(cap.recip())));
            *slope = tanh.if_finite((one - tanh) * (one + tanh), V::zero());
        }
    })
}
