//! Prefill's side of the score modifiers: a vector holds one key's scores for a micropanel's rows.

use super::Prefill;
use super::block::Block;
use super::mainloop::Tile;
use super::rows::State;
use crate::cpu::mask;
use crate::cpu::modifiers::{self, ScoreLayout};
use crate::cpu::smoothing::DIRECTIONS;
use crate::simd::{MAX_LANES, Vector, transpose, vectorized};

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
        let State { query_scale, query_zero, query_sum, ref along_directions, .. } = *self.state;
        let first = self.tile.part.start;
        if self.prefill.quantizes_keys() {
            for (score, key) in scores.iter_mut().zip(&self.block.quantized[first..]) {
                let centered = query_zero.mul_add(V::splat(-key.sum), score.ints_to_floats());
                let lost =
                    along_directions[key.direction as usize % DIRECTIONS] * V::splat(key.length);
                *score = (centered * query_scale).mul_add(V::splat(key.scale), lost);
            }
        } else if self.prefill.qk.format.is_integer() {
            for (score, key) in scores.iter_mut().zip(&self.block.affines[first..]) {
                let centered = query_zero.mul_add(V::splat(-key.sum), score.ints_to_floats());
                let centered = query_sum.mul_add(V::splat(-key.zero), centered);
                *score = centered * V::splat(key.scale) * query_scale;
            }
        } else if self.prefill.qk.format.is_bf16::<V>() && !self.prefill.folds {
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
        // Neighbouring lanes often have the same row of the mask, which is then read once.
        let (mut sources, mut last) = ([0; MAX_LANES], None);
        let first_row = task.rows.start + self.micropanel * V::LANES;
        let rows = task.sequence.rows_at(task.heads.start, first_row..task.rows.end);
        for (lane, (_, at)) in rows.take(V::LANES).enumerate() {
            if last.replace(view.at(at)) == Some(view.at(at)) {
                sources[lane] = sources[lane - 1];
            } else {
                sources[lane] = lane * vectors;
                mask::addends(view, at, keys, &mut staging[lane * vectors..][..vectors]);
            }
        }
        // Spare lanes repeat the last row.
        let last_lane = (task.rows.end - 1 - first_row).min(V::LANES - 1);
        let last_source = sources[last_lane];
        sources[last_lane..].fill(last_source);
        for (column, scores) in scores.chunks_mut(V::LANES).enumerate() {
            transpose(
                |lane| staging[sources[lane] + column],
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
        let (State { token, threshold, .. }, hidden) = (*self.state, V::splat(f32::NEG_INFINITY));
        if let Some(places) = self.block.places() {
            for (score, &place) in scores.iter_mut().zip(&places[self.tile.part.start..]) {
                *score = V::splat(place).if_below(threshold, *score, hidden);
            }
        }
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
