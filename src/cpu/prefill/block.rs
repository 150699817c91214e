//! A block of keys and values, packed for the microkernels, and which tokens see each of them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{BLOCK, Prefill, Staging, non_finite};
use crate::arena::Arena;
use crate::cpu::encode::{self, Affine};
use crate::cpu::keys::Keys;
use crate::cpu::microkernels::Format;
use crate::cpu::microkernels::matmul::Words;
use crate::cpu::quantize::Quantizer;
use crate::cpu::sequence::Task;
use crate::cpu::smoothing;
use crate::cpu::topk::{Selection, evictions};
use crate::dtype::DType;
use crate::problem::Input;
use crate::simd::stored::{Stored, with_stored};
use crate::simd::{Vector, blocks, floats, rows, transpose, vectorized};

/// Which version of a block's values a product reads. See [`non_finite`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Values {
    Packed,
    Finite,
    Codes,
}

/// What a key that was quantised here stands for: its int8 times `scale`, plus `length` times one
/// of the directions of the smoothing.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct QuantizedKey {
    pub scale: f32,
    /// The sum of its int8.
    pub sum: f32,
    pub length: f32,
    pub direction: u32,
}

pub struct Block<'a, V> {
    /// Rows of encoded keys.
    keys: &'a mut [V],
    key_stride: usize,
    /// For f32, rows of values. For bf16, a row for each channel, with a pair of keys in a word.
    /// There is a buffer for each of [`Values`].
    values: [&'a mut [V]; 3],
    value_stride: usize,
    /// What [`Self::separate_non_finite`] found in this block, if it has run.
    non_finite: Option<bool>,
    /// For keys that are stored as int8, and for those that are quantised here.
    pub affines: &'a mut [Affine],
    pub quantized: &'a mut [QuantizedKey],
    /// The dynamic mask's scores, or nothing.
    pub biases: &'a mut [f32],
    /// Each key is seen by one run of tokens, `from..to`, counted from the task's first.
    /// Causality, windows, padding and the dynamic mask all come down to this.
    pub runs: &'a mut [[f32; 2]],
    /// Each key's place, under [`Selection::Thresholds`].
    places: &'a mut [f32],
    has_places: bool,
    first_token: usize,
    /// The block's keys, padding included.
    pub len: usize,
    /// Every token of the task sees every key, and `runs` was not filled in.
    seen_whole: bool,
}

impl<'a, V: Vector> Block<'a, V> {
    pub fn new(prefill: &Prefill<V>, arena: &mut Arena<'a>) -> Self {
        // Rows an odd number of vectors apart spread over all the cache's sets.
        let stride = |words: usize| words.div_ceil(V::LANES) | 1;
        let (value_rows, value_stride) = match prefill.pv.format {
            Format::Bf16 => (prefill.value_rows.next_multiple_of(2 * V::LANES), stride(BLOCK / 2)),
            _ => (BLOCK, stride(prefill.value_rows)),
        };
        Self {
            keys: arena.take(BLOCK * stride(prefill.depth)),
            key_stride: stride(prefill.depth),
            values: std::array::from_fn(|_| arena.take(value_rows * value_stride)),
            non_finite: None,
            quantized: arena.take(BLOCK),
            places: arena.take(BLOCK),
            has_places: false,
            value_stride,
            affines: arena.take(BLOCK),
            biases: arena.take(if prefill.problem.dynamic_mask.is_some() { BLOCK } else { 0 }),
            runs: arena.take(BLOCK),
            first_token: 0,
            len: 0,
            seen_whole: false,
        }
    }

    /// Works out which tokens see these keys. The keys are not read until [`Self::pack`].
    pub fn begin(&mut self, prefill: &Prefill<V>, task: &Task, keys: &Keys, selection: Selection) {
        let (visible, tokens) = (&task.sequence.visible, task.sequence.tokens_of(&task.rows));
        (self.first_token, self.len) =
            (tokens.start, keys.len().next_multiple_of(prefill.key_multiple));
        (self.non_finite, self.has_places) =
            (None, matches!(selection, Selection::Thresholds { .. }));
        let by_all = visible.seen_by_all(tokens.clone());
        self.seen_whole =
            self.len == keys.len() && matches!(selection, Selection::All) && keys.lie_in(&by_all);
        if self.seen_whole {
            return;
        }
        let relative =
            |token: i64| (token - tokens.start as i64).clamp(0, tokens.len() as i64) as f32;
        for (nth, run) in self.runs[..keys.len()].iter_mut().enumerate() {
            let key = keys.position(nth);
            let last = match selection {
                Selection::Evictions(evictions) if evictions[key] != evictions::NEVER => {
                    i64::from(evictions[key]) - visible.end
                }
                _ => key as i64 - visible.start,
            };
            if let Selection::Thresholds { places, first_key, .. } = selection {
                self.places[nth] = places[key - first_key];
            }
            *run = [relative(key as i64 - visible.end + 1), relative(last + 1)];
        }
        self.runs[keys.len()..self.len].fill([0.0; 2]);
    }

    /// The part of the block that these tokens see, and whether any of them misses a key of it.
    pub fn seen_by(
        &self,
        prefill: &Prefill<V>,
        tokens: Range<usize>,
    ) -> Option<(Range<usize>, bool)> {
        if self.seen_whole {
            return Some((0..self.len, false));
        }
        let (first, end) =
            ((tokens.start - self.first_token) as f32, (tokens.end - self.first_token) as f32);
        let runs = &self.runs[..self.len];
        let seen = |&[from, to]: &[f32; 2]| from < end && first < to;
        let start = runs.iter().position(seen)? / prefill.key_multiple * prefill.key_multiple;
        let part = start..(runs.iter().rposition(seen)? + 1).next_multiple_of(prefill.key_multiple);
        let bounded = runs[part.clone()].iter().rev().any(|&[from, to]| first < from || to < end);
        Some((part, bounded || self.has_places))
    }

    #[inline(always)]
    pub fn places(&self) -> Option<&[f32]> {
        self.has_places.then_some(self.places)
    }

    /// Whether a packed value is infinite or NaN. If so, the other [`Values`] are ready.
    pub fn separate_non_finite(&mut self, prefill: &Prefill<V>) -> bool {
        let ([packed, finite, codes], format) = (&mut self.values, prefill.pv.format);
        *self.non_finite.get_or_insert_with(|| non_finite::separate(format, packed, finite, codes))
    }

    /// Values in f32, as [`Self::keys_from`] gives the keys.
    pub fn value_rows_from(&self, first: usize) -> Words<'_> {
        let words = floats(&self.values[0][first * self.value_stride..]);
        Words { words, row_stride: self.value_stride * V::LANES, depth_stride: 1 }
    }

    pub fn keys_from(&self, first: usize) -> Words<'_> {
        let words = floats(&self.keys[first * self.key_stride..]);
        Words { words, row_stride: self.key_stride * V::LANES, depth_stride: 1 }
    }

    pub fn values_from(&self, prefill: &Prefill<V>, version: Values, first: usize) -> Words<'_> {
        let (words, stride) = (floats(self.values[version as usize]), self.value_stride * V::LANES);
        match prefill.pv.format {
            Format::Bf16 => {
                Words { words: &words[first / 2..], row_stride: stride, depth_stride: 1 }
            }
            _ => Words { words: &words[first * stride..], row_stride: 1, depth_stride: stride },
        }
    }

    /// Reads and encodes the block. Padding keys stay arbitrary, since their scores are replaced.
    /// Padding values are zeros.
    pub(super) fn pack(
        &mut self,
        prefill: &Prefill<V>,
        task: &Task,
        keys: &Keys,
        directions: &[V],
        staging: &mut Staging<V>,
    ) {
        let (problem, sequence, head) = (prefill.problem, &task.sequence, task.heads.start);
        keys.biases(sequence, head, self.biases);
        if prefill.qk.format == Format::F32 {
            widen(task, &problem.k, keys, self.keys, self.key_stride);
        } else if prefill.quantizes_keys() {
            self.quantize_keys(prefill, task, keys, directions, &mut staging.quantizer);
        } else if prefill.qk.format.is_bf16::<V>() {
            load::<V, f32>(task, &problem.k, keys, self.keys, self.key_stride);
        } else {
            self.copy_integer_keys(prefill, task, keys);
        }
        if prefill.pv.format.is_bf16::<V>() {
            self.pair_values(task, keys, staging.rows);
        } else {
            self.widen_values(task, keys);
        }
    }

    /// [`Self::pack`], where both products are known to be in f32.
    pub fn pack_floats(&mut self, task: &Task, keys: &Keys) {
        keys.biases(&task.sequence, task.heads.start, self.biases);
        widen(task, &task.sequence.problem.k, keys, self.keys, self.key_stride);
        self.widen_values(task, keys);
    }

    fn widen_values(&mut self, task: &Task, keys: &Keys) {
        let (values, stride) = (&mut *self.values[0], self.value_stride);
        widen(task, &task.sequence.problem.v, keys, values, stride);
        values[keys.len() * stride..self.len * stride].fill(V::zero());
    }

    /// Packs keys that are int8 already.
    fn copy_integer_keys(&mut self, prefill: &Prefill<V>, task: &Task, keys: &Keys) {
        let (input, format, stride) = (&prefill.problem.k, prefill.qk.format, self.key_stride);
        vectorized!(V, {
            keys.for_each(
                &task.sequence,
                &input.values,
                task.heads.start,
                #[inline(always)]
                |nth, at, _| {
                    let words = &mut self.keys[nth * stride..][..stride];
                    self.affines[nth] = encode::stored_integers(format, input, at, words);
                },
            )
        })
    }

    /// Smooths and quantises the keys, one in each lane.
    fn quantize_keys(
        &mut self,
        prefill: &Prefill<V>,
        task: &Task,
        keys: &Keys,
        directions: &[V],
        quantizer: &mut Quantizer<V>,
    ) {
        let (input, stride) = (&prefill.problem.k, self.key_stride);
        vectorized!(V, {
            for first in (0..keys.len()).step_by(V::LANES) {
                let keys = keys.part(first..first + V::LANES);
                keys.for_each(
                    &task.sequence,
                    &input.values,
                    task.heads.start,
                    #[inline(always)]
                    |lane, at, _| encode::real_values(input, at, 1.0, quantizer.row(lane)),
                );
                let (direction, length) = smoothing::smooth(quantizer.transpose(), directions);
                let (words, scale, sum) = quantizer.quantize(prefill.qk.format);
                let to = &mut self.keys[first * stride..][..V::LANES * stride];
                for (column, square) in words.chunks_exact(V::LANES).enumerate() {
                    transpose(
                        |word| square[word],
                        |lane, vector| to[lane * stride + column] = vector,
                    );
                }
                let fields = [scale, sum, length, direction];
                for (lane, key) in self.quantized[first..][..V::LANES].iter_mut().enumerate() {
                    let [scale, sum, length, direction] =
                        std::array::from_fn(|field| floats(&fields)[field * V::LANES + lane]);
                    *key = QuantizedKey { scale, sum, length, direction: direction.to_bits() };
                }
            }
        })
    }

    /// Packs V as bf16, transposed, a square of words at a time: two vectors' worth of keys, by
    /// one of channels.
    fn pair_values(&mut self, task: &Task, keys: &Keys, staging: &mut [V]) {
        let input = &task.sequence.problem.v;
        // A word of a bf16 cache is staged as it is, with its two channels.
        let per_word = if input.values.dtype == DType::Bf16 { 2 } else { 1 };
        let (vectors, stride) =
            (input.values.head_size().div_ceil(per_word * V::LANES), self.value_stride);
        let (staging, values) = (&mut staging[..2 * V::LANES * vectors], &mut *self.values[0]);
        vectorized!(V, {
            for square in 0..keys.len().div_ceil(2 * V::LANES) {
                let keys = keys.part(square * 2 * V::LANES..(square + 1) * 2 * V::LANES);
                staging[keys.len() * vectors..].fill(V::zero());
                if per_word == 2 {
                    load::<V, f32>(task, input, &keys, staging, vectors);
                } else {
                    widen(task, input, &keys, staging, vectors);
                    round_to_bf16(staging);
                }
                for column in 0..vectors {
                    for half in 0..per_word {
                        let channels =
                            &mut values[(column * per_word * V::LANES + half) * stride + square..];
                        let shift = 16 * half as u32;
                        transpose(
                            #[inline(always)]
                            |pair| {
                                let even = staging[2 * pair * vectors + column];
                                let odd = staging[(2 * pair + 1) * vectors + column];
                                even.zip_bits(odd, |even, odd| {
                                    even >> shift & 0xffff | odd >> shift << 16
                                })
                            },
                            |word, vector| channels[word * per_word * stride] = vector,
                        );
                    }
                }
            }
        })
    }
}

/// Leaves each value, as bf16, in the low half of its word.
#[inline(always)]
fn round_to_bf16<V: Vector>(values: &mut [V]) {
    // Rounding would carry a NaN's payload out of it, and the largest f32 to infinity.
    let high = V::splat(half::bf16::MAX.to_f32());
    for value in values {
        let (x, low) = (*value, V::zero() - high);
        let other = V::zero().if_below(x * x, x, V::splat(f32::NAN));
        *value = x.if_finite(high.if_below(x, high, x.max(low)), other).pack_bf16(V::zero());
    }
}

/// The real values of these keys' rows of a cache, `stride` vectors apart.
#[inline(never)]
fn widen<V: Vector>(task: &Task, input: &Input, keys: &Keys, to: &mut [V], stride: usize) {
    let (cache, vectors) = (&input.values, input.values.head_size().div_ceil(V::LANES));
    if const { V::SPECIALIZES } && !cache.dtype.is_block_format() {
        return with_stored!(cache.dtype, T => load::<V, T>(task, input, keys, to, stride));
    }
    keys.for_each(&task.sequence, cache, task.heads.start, |nth, at, row| {
        let to = &mut to[nth * stride..][..vectors];
        if cache.dtype.is_block_format() {
            return blocks::widen(cache.dtype, row, 1.0, to);
        }
        rows::widen(cache.dtype, row, to);
        if input.scales.is_some() {
            encode::dequantize(input, at, 1.0, to);
        }
    })
}

/// [`widen`], for one stored type. As f32, rows of any type are only copied.
#[inline(never)]
fn load<V: Vector, T: Stored>(
    task: &Task,
    input: &Input,
    keys: &Keys,
    to: &mut [V],
    stride: usize,
) {
    let vectors = input.values.head_size().div_ceil(V::LANES);
    vectorized!(V, {
        keys.for_each(
            &task.sequence,
            &input.values,
            task.heads.start,
            #[inline(always)]
            |nth, at, row| {
                let to = &mut to[nth * stride..][..stride];
                rows::load::<V, T>(row, to);
                if T::BYTES == 1 {
                    encode::dequantize(input, at, 1.0, &mut to[..vectors]);
                }
            },
        )
    })
}
