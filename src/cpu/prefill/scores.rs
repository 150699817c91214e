//! Prefill's side of the score modifiers: a vector holds one key's scores for a micropanel's rows.

use super::block::Block;
use super::rows::State;
use super::{Prefill, Tile};
use crate::cpu::mask;
use crate::cpu::microkernels::Format;
use crate::cpu::modifiers::{self, ScoreLayout};
use crate::simd::{Vector, transpose, vectorized};

/// Turns a micropanel's products into logits.
pub fn modify<V: Vector>(
    prefill: &Prefill<V>,
    tile: &Tile,
    micropanel: usize,
    state: &State<V>,
    block: &Block<V>,
    scores: &mut [V],
    staging: &mut [V],
) {
    vectorized!(V, {
        let layout = RowsInLanes { prefill, tile, micropanel, state, block, staging };
        modifiers::apply(prefill.problem, layout, scores)
    })
}

struct RowsInLanes<'a, V: Vector> {
    prefill: &'a Prefill<'a, V>,
    tile: &'a Tile<'a>,
    micropanel: usize,
    state: &'a State<V>,
    block: &'a Block<'a, V>,
    /// Room for the mask's rows on their way through a transpose.
    staging: &'a mut [V],
}

impl<V: Vector> ScoreLayout<V> for RowsInLanes<'_, V> {
    #[inline(always)]
    fn scale(&self, scores: &mut [V]) {
        let Prefill { problem, qk, folded_scale, .. } = self.prefill;
        let State { query_scale, query_zero, query_sum, mean_score, .. } = *self.state;
        if qk.format.is_integer() {
            for (score, key) in scores.iter_mut().zip(&self.block.affines[self.tile.part.start..]) {
                let centered = query_zero.mul_add(V::splat(-key.sum), score.ints_to_floats());
                let centered = query_sum.mul_add(V::splat(-key.zero), centered);
                *score = (centered * V::splat(key.scale)).mul_add(query_scale, mean_score);
            }
        } else if qk.format == Format::Bf16 && *folded_scale != problem.scale {
            for score in scores {
                *score = *score * query_scale;
            }
        }
    }

    #[inline(always)]
    fn zip_key_biases(&self, scores: &mut [V], combine: impl Fn(V, V) -> V) {
        for (score, &bias) in scores.iter_mut().zip(&self.block.biases[self.tile.part.start..]) {
            *score = combine(*score, V::splat(bias));
        }
    }

    #[inline(always)]
    fn zip_mask(&mut self, scores: &mut [V], combine: impl Fn(V, V) -> V) {
        let (Some(view), Some(keys)) = (&self.prefill.problem.mask, self.tile.masked) else {
            return;
        };
        let (task, vectors) = (self.tile.task, scores.len().div_ceil(V::LANES));
        let staging = &mut *self.staging;
        for (lane, addends) in staging.chunks_mut(vectors).take(V::LANES).enumerate() {
            let row = (task.rows.start + self.micropanel * V::LANES + lane).min(task.rows.end - 1);
            mask::addends(view, task.sequence.row_at(task.heads.start, row), keys, addends);
        }
        for (column, scores) in scores.chunks_mut(V::LANES).enumerate() {
            transpose(
                |lane| staging[lane * vectors + column],
                #[inline(always)]
                |key, addend| {
                    if let Some(score) = scores.get_mut(key) {
                        *score = combine(*score, addend);
                    }
                },
            );
        }
    }

    #[inline(always)]
    fn hide(&self, scores: &mut [V]) {
        if !self.tile.bounded {
            return;
        }
        let (token, hidden) = (self.state.token, V::splat(f32::NEG_INFINITY));
        for (score, &[from, to]) in scores.iter_mut().zip(&self.block.runs[self.tile.part.start..])
        {
            *score = token.if_below(
                V::splat(from),
                hidden,
                token.if_below(V::splat(to), *score, hidden),
            );
        }
    }
}
