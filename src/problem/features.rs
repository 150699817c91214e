//! The features that a problem needs.

use super::attention::{AttentionProblem, DynamicMask, Input};
use super::batch::Batch;
use crate::feature::{Feature, Features};
use crate::view::View;
use crate::visibility::Window;

impl AttentionProblem<'_> {
    /// No pattern here has a `..`, so a new field does not compile until it is given a feature, or
    /// is marked with `_` as one that every kernel handles.
    pub fn features(&self) -> Features {
        let Self {
            batch,
            q_heads: _,
            kv_heads: _,
            head_size: _,
            value_size: _,
            q,
            k,
            v,
            out,
            lse,
            mask,
            max_kv_len,
            kv_lens,
            start_pos: _,
            start_positions,
            window: Window { left, right },
            scale,
            softcap,
            sinks,
            dynamic_mask,
            key_lists,
            // A promise, which a kernel may ignore.
            shared_prefix: _,
            // A catalogue declares each kernel's precision beside its types.
            precision: _,
            batch_invariant,
            workspace: _,
            dropout,
            _validated: _,
        } = self;
        let Batch {
            device: _,
            size: _,
            tokens: _,
            q_offsets,
            k_offsets,
            page_table,
            pages: _,
            page_size: _,
            slots: _,
        } = batch;
        let [(q_scaled, q_shifted), (k_scaled, k_shifted), (v_scaled, v_shifted)] =
            [q, k, v].map(|Input { values: _, scales, zero_points, heads_per_scale: _ }| {
                (scales.is_some(), zero_points.is_some())
            });
        let drops_keys = |DynamicMask { scores: _, keep }: &DynamicMask| keep < max_kv_len;
        let other_half = |view: &View| view.dtype.size() == 2 && view.dtype != out.dtype;
        let caches = [&k.values, &v.values];
        Features::NONE
            .with_if(Feature::Lengths, kv_lens.is_some())
            .with_if(Feature::StartPositions, start_positions.is_some())
            .with_if(Feature::RightBound, right.is_some())
            .with_if(Feature::LeftBound, left.is_some())
            .with_if(Feature::PackedQueries, q_offsets.is_some())
            .with_if(Feature::PackedKeys, k_offsets.is_some())
            .with_if(Feature::Pages, page_table.is_some())
            .with_if(Feature::Mask, mask.is_some())
            .with_if(Feature::MaskOfOtherType, mask.as_ref().is_some_and(other_half))
            .with_if(Feature::Softcap, softcap.is_some())
            .with_if(Feature::NonPositiveScale, *scale <= 0.0)
            .with_if(Feature::Sinks, sinks.is_some())
            .with_if(Feature::LogSumExp, lse.is_some())
            .with_if(Feature::KeyScores, dynamic_mask.is_some())
            .with_if(Feature::TopK, dynamic_mask.as_ref().is_some_and(drops_keys))
            .with_if(Feature::KeyLists, key_lists.is_some())
            .with_if(Feature::QuantizedQueries, q_scaled)
            .with_if(Feature::QuantizedCache, k_scaled || v_scaled)
            .with_if(Feature::NarrowerCache, caches.into_iter().any(other_half))
            .with_if(Feature::BlockCache, caches.iter().any(|cache| cache.dtype.is_block_format()))
            .with_if(Feature::ZeroPoints, q_shifted || k_shifted || v_shifted)
            .with_if(Feature::BatchInvariant, *batch_invariant)
            .with_if(Feature::Dropout, dropout.is_some())
    }
}
