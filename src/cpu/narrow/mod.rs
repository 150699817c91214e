//! The narrow kernel, for decode and other calls with few rows.
//!
//! It is bound by memory, so it reads the cache in place, and once: a block's scores for all the
//! task's heads, then their softmax, then the values.

mod cache;
mod offsets;
mod streams;

use std::f32::consts::LOG2_E;
use std::ffi::CStr;

use bytemuck::cast_slice_mut;

use super::encode::{self, Affine, Quantiser};
use super::entry::{Task, split_of};
use super::keys::Keys;
use super::mask::{self, Cover};
use super::results::{Results, SLACK, Weights};
use crate::arena::Arena;

use crate::problem::AttentionProblem;
use crate::simd::engine::dots::{Dots, SCORE_STRIDE};
use crate::simd::engine::many_rows::{self, band_rows};
use crate::simd::engine::{Engines, Format};
use crate::simd::{Vector, floats, floats_mut, math, vectorised};

use cache::Cache;
use offsets::Window;
use streams::Streams;

/// A task's heads times its rows: their queries, or their outputs, then fit in L1 at a head size of
/// 128. The wide kernel takes over from here at the latest.
pub const MAX_ROWS: usize = 60;
/// Keys for one softmax step.
const BLOCK: usize = SCORE_STRIDE;

#[derive(Clone, Copy)]
pub struct Narrow<'a, V> {
    problem: &'a AttentionProblem,
    /// The queries' format: f32, unless they and the keys are multiplied as int8.
    format: Format,
    int8_dots: unsafe fn(&Dots),
    /// The vectors of an encoded query, and of an output.
    query_vectors: usize,
    value_vectors: usize,
    streams: Option<Streams>,
    vector: std::marker::PhantomData<V>,
}

/// What keeps some of a block's keys from some rows.
#[derive(Clone, Copy)]
struct Hiding {
    masked: bool,
    /// Causality or a window.
    ragged: bool,
}

/// Each is laid out by head, and then by row.
struct Buffers<'a, V> {
    /// Integer queries have one more row for each head, of ones, whose scores are the keys' sums.
    /// Many rows of floats are filled up to whole bands.
    queries: &'a mut [V],
    /// A block's worth for each query.
    scores: &'a mut [V],
    affines: &'a mut [Affine],
    /// The running [`Weights`], whose sums are added across lanes only at the end.
    references: &'a mut [f32],
    sums: &'a mut [V],
    outputs: &'a mut [V],
    /// A block's worth for each head.
    value_zeros: &'a mut [V],
    /// A block's worth each of key scales, key zero points, biases, value scales and the mask.
    per_key: &'a mut [V],
    /// Room for a band of queries, while they are interleaved.
    band: &'a mut [V],
    quantiser: Quantiser<'a, V>,
    keys: Cache<'a, V>,
    values: Cache<'a, V>,
}

impl<'a, V: Vector> Narrow<'a, V> {
    const BLOCK_VECTORS: usize = BLOCK / V::LANES;

    pub fn new(problem: &'a AttentionProblem, engines: &Engines<V>) -> Self {
        let format =
            if encode::multiplies_as_stored(problem) { engines.int8.format } else { Format::F32 };
        Self {
            problem,
            format,
            int8_dots: engines.int8_dots,
            query_vectors: format.words(problem.head_size).div_ceil(V::LANES),
            value_vectors: problem.value_size.div_ceil(V::LANES),
            streams: Streams::of::<V>(problem),
            vector: std::marker::PhantomData,
        }
    }

    pub fn name(&self) -> &'static CStr {
        if self.format.is_integer() { c"cpu-narrow-int8" } else { c"cpu-narrow-f32" }
    }

    /// For an entry of this many rows.
    pub fn scratch_bytes(&self, rows: usize) -> usize {
        let most = self.problem.kv_heads.saturating_mul(rows).min(MAX_ROWS);
        // One row for each head takes the most room, and filling up bands adds under a quarter.
        if rows == 0 { 0 } else { Arena::measure(|arena| self.buffers(most + most / 4, 1, arena)) }
    }

    pub fn run<'s>(&self, task: &Task, keys: Keys, results: &Results<V>, arena: &mut Arena<'s>)
    where
        'a: 's,
    {
        let mut buffers = self.buffers(task.heads.len(), task.rows.len(), arena);
        self.load_queries(task, &mut buffers);
        if task.takes_all_splits {
            for split in 0..task.splits {
                let keys = keys.part(split_of(keys.len(), split, task.splits));
                self.attend(&Task { split, ..task.clone() }, keys, results, &mut buffers);
            }
        } else {
            self.attend(task, keys, results, &mut buffers);
        }
    }

    /// One split.
    fn attend(&self, task: &Task, keys: Keys, results: &Results<V>, buffers: &mut Buffers<V>) {
        buffers.references.fill(Weights::NONE.reference);
        buffers.sums.fill(V::zero());
        buffers.outputs.fill(V::zero());
        let seen_by_all = task.entry.band.seen_by_all(task.entry.tokens_of(&task.rows));
        // Short caches are read several heads to a task, which makes streams enough.
        let long = keys.len() > BLOCK;

        for first in (0..keys.len()).step_by(BLOCK) {
            let block = &keys.part(first..first + BLOCK);
            // A task has several heads only where they share the mask.
            let cover = match self.problem.mask {
                Some(_) => vectorised!(V, {
                    mask::cover(
                        &task.entry,
                        task.heads.start,
                        task.entry.tokens_of(&task.rows),
                        block,
                    )
                }),
                None => Cover::Clear,
            };
            if cover == Cover::Hidden {
                continue;
            }
            let ragged = block.numbers_in(seen_by_all.clone()).len() < block.len();
            let hiding = Hiding { masked: cover != Cover::Clear, ragged };
            let window = Window {
                entry: &task.entry,
                heads: task.heads.clone(),
                keys: keys.part(first..first + 2 * BLOCK),
                streams: self.streams.filter(|_| long && !hiding.masked && !ragged),
                long,
            };
            self.attend_block(task, block, &window, hiding, buffers);
        }
        self.deliver(task, results, buffers);
    }

    /// The rows of `queries` and `scores` for each head.
    fn query_rows(&self, rows: usize) -> usize {
        match self.format.is_integer() {
            true => rows + 1,
            false if many_rows::pays::<V>(rows) => rows.next_multiple_of(band_rows::<V>()),
            false => rows,
        }
    }

    fn buffers<'s>(&self, heads: usize, rows: usize, arena: &mut Arena<'s>) -> Buffers<'s, V>
    where
        'a: 's,
    {
        let (problem, queries) = (self.problem, heads * self.query_rows(rows));
        let key_bytes = if self.format.is_integer() {
            4 / self.format.words(4)
        } else {
            problem.k.values.dtype.size()
        };
        Buffers {
            queries: arena.take(queries * self.query_vectors),
            scores: arena.take(queries * Self::BLOCK_VECTORS),
            affines: arena.take(heads * rows),
            references: arena.take(heads * rows),
            sums: arena.take(heads * rows),
            outputs: arena.take(heads * rows * self.value_vectors),
            value_zeros: arena.take(if problem.v.zero_points.is_some() {
                heads * Self::BLOCK_VECTORS
            } else {
                0
            }),
            per_key: arena.take(5 * Self::BLOCK_VECTORS),
            band: arena.take(band_rows::<V>() * self.query_vectors),
            quantiser: Quantiser { floats: &mut [], bytes: &mut [] },
            keys: Cache::new(
                &problem.k.values,
                self.query_rows(rows),
                self.query_vectors,
                key_bytes,
                arena,
            ),
            values: Cache::new(
                &problem.v.values,
                rows,
                self.value_vectors,
                problem.v.values.dtype.size(),
                arena,
            ),
        }
    }

    fn load_queries(&self, task: &Task, buffers: &mut Buffers<V>) {
        vectorised!(V, {
            let (problem, rows, vectors) = (self.problem, task.rows.len(), self.query_vectors);
            let queries = buffers.queries.chunks_mut(self.query_rows(rows) * vectors);
            let affines = buffers.affines.chunks_mut(rows);
            for ((head, queries), affines) in task.heads.clone().zip(queries).zip(affines) {
                let places = task.entry.rows_at(head, task.rows.clone());
                for (((_, at), query), affine) in
                    places.zip(queries.chunks_mut(vectors)).zip(affines)
                {
                    *affine = encode::query(
                        self.format,
                        &problem.q,
                        at,
                        problem.scale,
                        &mut buffers.quantiser,
                        query,
                    );
                    if self.format == Format::F32 && problem.k.zero_points.is_some() {
                        affine.sum = floats(query).iter().sum();
                    }
                }
                let spare = &mut queries[rows * vectors..];
                match self.format {
                    Format::I16 => cast_slice_mut(spare).fill(1i16),
                    Format::I8 { .. } => cast_slice_mut(spare).fill(1u8),
                    _ if many_rows::pays::<V>(rows) => {
                        spare.fill(V::zero());
                        for band in queries.chunks_exact_mut(buffers.band.len()) {
                            buffers.band.copy_from_slice(band);
                            many_rows::interleave(buffers.band, band);
                        }
                    }
                    _ => {}
                }
            }
        })
    }

    fn attend_block(
        &self,
        task: &Task,
        block: &Keys,
        window: &Window,
        hiding: Hiding,
        buffers: &mut Buffers<V>,
    ) {
        let (rows, query_rows) = (task.rows.len(), self.query_rows(task.rows.len()));
        let int8_dots = self.format.is_integer().then_some(self.int8_dots);
        buffers.keys.dots(window, buffers.queries, query_rows, int8_dots, buffers.scores);
        for head in task.heads.clone() {
            self.weigh(task, head, block, hiding, buffers);
        }
        let weights = (&*buffers.scores, query_rows);
        buffers.values.weighted_sums(window, weights, buffers.value_zeros, rows, buffers.outputs);
    }

    /// Turns a head's products into weights: one step of the online softmax for each row.
    fn weigh(
        &self,
        task: &Task,
        head: usize,
        block: &Keys,
        hiding: Hiding,
        buffers: &mut Buffers<V>,
    ) {
        vectorised!(V, {
            let (problem, entry, n) = (self.problem, &task.entry, Self::BLOCK_VECTORS);
            let (nth_head, rows, used) =
                (head - task.heads.start, task.rows.len(), block.len().div_ceil(V::LANES));
            let (key_scales, rest) = buffers.per_key.split_at_mut(n);
            let (key_zeros, rest) = rest.split_at_mut(n);
            let (biases, rest) = rest.split_at_mut(n);
            let (value_scales, addends) = rest.split_at_mut(n);
            let keys_scaled =
                cache::gather(problem.k.scales.as_ref(), entry, head, block, key_scales);
            let keys_shifted =
                cache::gather(problem.k.zero_points.as_ref(), entry, head, block, key_zeros);
            let values_scaled =
                cache::gather(problem.v.scales.as_ref(), entry, head, block, value_scales);
            if problem.v.zero_points.is_some() {
                cache::gather(
                    problem.v.zero_points.as_ref(),
                    entry,
                    head,
                    block,
                    &mut buffers.value_zeros[nth_head * n..],
                );
            }
            let biased = block.scores(entry, head, floats_mut(biases));

            let scores = &mut buffers.scores[nth_head * self.query_rows(rows) * n..]
                [..self.query_rows(rows) * n];
            let (scores, key_sums) = scores.split_at_mut(rows * n);
            for (nth_row, scores) in scores.chunks_exact_mut(n).enumerate() {
                let (index, row, scores) =
                    (nth_head * rows + nth_row, task.rows.start + nth_row, &mut scores[..used]);
                if keys_scaled {
                    let query = buffers.affines[index];
                    for (score, &sum) in scores.iter_mut().zip(&*key_sums) {
                        *score = sum.mul_add(V::splat(-query.zero), *score);
                    }
                    for (i, score) in scores.iter_mut().enumerate() {
                        let centred = if keys_shifted {
                            key_zeros[i].mul_add(V::splat(-query.sum), *score)
                        } else {
                            *score
                        };
                        *score = centred * key_scales[i] * V::splat(query.scale);
                    }
                }
                if let Some(cap) = problem.softcap {
                    math::softcap(scores, cap);
                }
                if biased {
                    add(scores, biases);
                }
                if let Some(view) = problem.mask.as_ref().filter(|_| hiding.masked) {
                    mask::addends(view, entry.row_at(head, row), block, addends);
                    add(scores, addends);
                }
                hide_unseen(task, row, block, hiding.ragged, scores);

                let outputs =
                    &mut buffers.outputs[index * self.value_vectors..][..self.value_vectors];
                softmax_step(
                    scores,
                    &mut buffers.references[index],
                    &mut buffers.sums[index],
                    outputs,
                );
                if values_scaled {
                    for (weight, &scale) in scores.iter_mut().zip(&*value_scales) {
                        *weight = *weight * scale;
                    }
                }
            }
        })
    }

    fn deliver(&self, task: &Task, results: &Results<V>, buffers: &mut Buffers<V>) {
        vectorised!(V, {
            let mut outputs = buffers.outputs.chunks_mut(self.value_vectors).enumerate();
            for head in task.heads.clone() {
                for (row, (index, values)) in task.rows.clone().zip(&mut outputs) {
                    let weights = Weights {
                        reference: buffers.references[index],
                        sum: buffers.sums[index].sum(),
                    };
                    results.deliver(task, head, row, weights, values);
                }
            }
        })
    }
}

#[inline(always)]
fn add<V: Vector>(scores: &mut [V], addends: &[V]) {
    for (score, &addend) in scores.iter_mut().zip(addends) {
        *score = *score + addend;
    }
}

/// Hides the keys outside the row's interval, and the lanes past the block's end.
#[inline(always)]
fn hide_unseen<V: Vector>(task: &Task, row: usize, block: &Keys, ragged: bool, scores: &mut [V]) {
    let seen = match ragged {
        false => 0..block.len(),
        true => {
            block.numbers_in(task.entry.band.seen_by_any(task.entry.tokens_of(&(row..row + 1))))
        }
    };
    if seen.len() < scores.len() * V::LANES {
        let (start, end, hidden) =
            (V::splat(seen.start as f32), V::splat(seen.end as f32), V::splat(f32::NEG_INFINITY));
        let mut keys = V::lane_numbers();
        for score in scores {
            *score = keys.if_below(start, hidden, keys.if_below(end, *score, hidden));
            keys = keys + V::splat(V::LANES as f32);
        }
    }
}

#[inline(always)]
fn softmax_step<V: Vector>(scores: &mut [V], reference: &mut f32, sum: &mut V, outputs: &mut [V]) {
    let mut highest = V::splat(*reference);
    for &score in scores.iter() {
        highest = highest.max(score);
    }
    if V::splat(SLACK / LOG2_E).any_below(highest - V::splat(*reference)) {
        let raised = highest.max_lane();
        // Nothing to shrink in a row's first block, which is all that a short call has.
        if V::zero().any_below(*sum) {
            let shrink = math::exp(V::splat(*reference - raised));
            *sum = *sum * shrink;
            for output in outputs {
                *output = *output * shrink;
            }
        }
        *reference = raised;
    }
    let (reference, mut block_sum) = (V::splat(*reference), V::zero());
    for score in scores {
        *score = math::exp(*score - reference);
        block_sum = block_sum + *score;
    }
    *sum = *sum + block_sum;
}
