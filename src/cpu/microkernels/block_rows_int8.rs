//! Decode's products on a cache in a block format, in integers.
//!
//! In Q·K, queries are quantised block by block too. Each lane holds a key of its own, so a block's
//! scales multiply a whole vector of sums, and no sum goes across lanes. In P·V, a step's weights
//! take in a block's scales and are then quantised, and each lane holds a channel of four keys.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::block_rows::{for_row_tiles, prefetch, scales_of_keys, steps};
use super::cache_rows::{CacheRows, Lookahead, STEP};
use super::gemv::{Dots, SCORE_STRIDE, WeightedSums};
use crate::dtype::{BLOCK_VALUES, DType};
use crate::simd::blocks::{BlockFormat, SCALE_BYTES, vectors_per_block, with_block_format};
use crate::simd::dot::Dot;
use crate::simd::{Vector, floats, keep_the_loop, rows};

/// A block of a query, in the place of its floats.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct QueryBlock {
    /// Four int8 each.
    words: [f32; BLOCK_VALUES / 4],
    scale: f32,
    /// What the bias of the keys' codes adds to a sum.
    offset: f32,
    unused: [f32; BLOCK_VALUES * 3 / 4 - 2],
}

/// Quantises float queries in place, for [`dots`] with the same instruction and format.
pub fn quantize_queries<V: Vector, S: Dot<V>>(dot: S, format: DType, queries: &mut [V]) {
    let bias = with_block_format!(format, F => F::bias(S::UNSIGNED_B));
    dot.run(
        #[inline(always)]
        || {
            for block in cast_slice_mut::<V, QueryBlock>(queries) {
                let values: [f32; BLOCK_VALUES] = bytemuck::cast(*block);
                block.scale = rows::symmetric_scale(DType::I8, &values);
                rows::quantize(DType::I8, &values, block.scale, cast_slice_mut(&mut block.words));
                let codes: [i8; BLOCK_VALUES] = bytemuck::cast(block.words);
                block.offset = (bias * codes.into_iter().map(i32::from).sum::<i32>()) as f32;
            }
        },
    )
}

/// Runs `$body` with the instruction of `$dot`, and with `$F` as the block format that `$format`
/// names. No code is made for a pair that the catalogue never chooses.
macro_rules! run_as {
    ($dot:ident: $S:ty, $format:ident: $F:ident, $body:expr) => {
        with_block_format!($format, $F => match const { <$S>::NIBBLES_ONLY && !$F::NIBBLES } {
            true => unreachable!("this instruction takes 4-bit codes alone"),
            false => $dot.run(#[inline(always)] move || $body),
        })
    };
}

/// # Safety
/// All that the job describes is in bounds.
#[inline(always)]
pub unsafe fn dots<V: Vector, S: Dot<V>>(dot: S, format: DType, job: &Dots) {
    // SAFETY: the caller's promise.
    unsafe {
        run_as!(dot: S, format: F, steps::<V, F>(
            job.keys,
            #[inline(always)]
            |head, first_key, keys, blocks, next| {
                let job = job.of_step::<V>(head, first_key, keys);
                for_row_tiles!(job.rows, |row, ROWS| {
                    dot_tiles::<V, F, S, ROWS>(dot, job, blocks, next, row)
                })
            },
        ))
    }
}

/// # Safety
/// All that the job describes is in bounds.
#[inline(always)]
pub unsafe fn weighted_sums<V: Vector, S: Dot<V>>(dot: S, format: DType, job: &WeightedSums<V>) {
    // SAFETY: the caller's promise.
    unsafe {
        run_as!(dot: S, format: F, steps::<V, F>(
            job.values,
            #[inline(always)]
            |head, first_key, values, blocks, next| {
                let job = job.of_step(head, first_key, values);
                for_row_tiles!(job.rows, |row, ROWS| {
                    weighted_tiles::<V, F, S, ROWS>(dot, job, blocks, next, row)
                })
            },
        ))
    }
}

/// The scores of `ROWS` rows from `first_row` on, a vector of keys at a time.
#[inline(always)]
unsafe fn dot_tiles<V: Vector, F: BlockFormat, S: Dot<V>, const ROWS: usize>(
    dot: S,
    job: Dots,
    blocks: usize,
    next: Lookahead,
    first_row: usize,
) {
    let CacheRows { base, offsets, count, .. } = job.keys;
    // SAFETY: the promise of `dots`.
    unsafe {
        let queries = job.queries.cast::<QueryBlock>().add(first_row * blocks);
        for tile in 0..count.div_ceil(V::LANES) {
            let first_key = tile * V::LANES;
            let mut scores = [V::zero(); ROWS];
            for block in 0..blocks {
                let of_key =
                    |key: usize| base.add(block * F::BYTES).add(*offsets.add(first_key + key));
                let of_row = |row: usize| &*queries.add(row * blocks + block);
                prefetch::<F>(next, first_key..first_key + V::LANES, block, blocks);
                // Otherwise each key gets a running pointer, and there are too few registers.
                keep_the_loop();

                let mut sums = [V::zero(); ROWS];
                for quad in 0..F::QUADS {
                    let mut stored = [V::zero(); 4];
                    for i in 0..4 {
                        stored[i] = V::load_quads(
                            #[inline(always)]
                            |nth| of_key(4 * nth + i).add(SCALE_BYTES + 16 * quad),
                        );
                    }
                    let stored = V::transpose_quads(stored);
                    for word in 0..4 {
                        // A quad holds one half of a block's values, or both.
                        for half in quad..quad + 2 / F::QUADS {
                            let codes = F::codes(stored[word], half, S::UNSIGNED_B);
                            for row in 0..ROWS {
                                let query = V::splat(of_row(row).words[4 * half + word]);
                                sums[row] = dot.accumulate(sums[row], query, codes);
                            }
                        }
                    }
                }

                let scales = scales_of_keys::<V, F>(job.keys, first_key, block);
                for row in 0..ROWS {
                    let scales = scales * V::splat(of_row(row).scale);
                    let sum =
                        dot.widen_sum(sums[row]).ints_to_floats() - V::splat(of_row(row).offset);
                    scores[row] = sum.mul_add(scales, scores[row]);
                }
            }
            for row in 0..ROWS {
                let to = job.scores.add((first_row + row) * SCORE_STRIDE + first_key);
                to.cast::<V>().write_unaligned(scores[row]);
            }
        }
    }
}

/// The outputs of `ROWS` rows from `first_row` on.
#[inline(always)]
unsafe fn weighted_tiles<V: Vector, F: BlockFormat, S: Dot<V>, const ROWS: usize>(
    dot: S,
    job: WeightedSums<V>,
    blocks: usize,
    next: Lookahead,
    first_row: usize,
) {
    // SAFETY: the promise of `weighted_sums`.
    unsafe {
        let weights = StepWeights::load::<ROWS>(job, first_row);
        let mut quantized = [Quantized::zeroed(); BLOCKS_AT_ONCE];
        for first in (0..blocks).step_by(BLOCKS_AT_ONCE) {
            for (to, block) in quantized.iter_mut().zip(first..blocks) {
                *to = weights.quantize::<F, S>(dot, job, block);
                keep_the_loop();
            }
            for (weights, block) in quantized.iter().zip(first..blocks) {
                prefetch::<F>(next, 0..STEP, block, blocks);
                weighted_block::<V, F, S, ROWS>(dot, job, weights, block, first_row);
                keep_the_loop();
            }
        }
    }
}

#[inline(always)]
unsafe fn weighted_block<V: Vector, F: BlockFormat, S: Dot<V>, const ROWS: usize>(
    dot: S,
    job: WeightedSums<V>,
    Quantized { words, scales, biases }: &Quantized,
    block: usize,
    first_row: usize,
) {
    let CacheRows { base, offsets, vectors, .. } = job.values;
    let (per_block, halves) = (vectors_per_block::<V>(), 2 / F::QUADS);
    // SAFETY: the promise of `weighted_sums`.
    unsafe {
        for part in 0..per_block / halves {
            let codes = base.add(block * F::BYTES + SCALE_BYTES + part * V::LANES);
            let mut sums = [[V::zero(); 2]; ROWS];
            for word in 0..STEP / 4 {
                let stored = V::load_byte_columns(std::array::from_fn(
                    #[inline(always)]
                    |key| codes.add(*offsets.add(4 * word + key)),
                ));
                for half in 0..halves {
                    let codes = F::codes(stored, half, S::UNSIGNED_B);
                    for row in 0..ROWS {
                        let weights = V::splat(words[4 * word + row]);
                        sums[row][half] = dot.accumulate(sums[row][half], weights, codes);
                    }
                }
            }
            for row in 0..ROWS {
                for half in 0..halves {
                    let column = block * per_block + half * per_block / 2 + part;
                    let output = job.outputs.add((first_row + row) * vectors + column);
                    let sum =
                        dot.widen_sum(sums[row][half]).ints_to_floats() - V::splat(biases[row]);
                    *output = sum.mul_add(V::splat(scales[row]), *output);
                }
            }
        }
    }
}

/// The weights of up to four rows for a step. Each quad has a row in each lane, so that all rows
/// are quantised at once: `0[n][j]` has key `n * LANES + 4 * quad + j`.
struct StepWeights<V>([[V; 4]; STEP / 4]);

/// Quantising is one long chain of latencies, so the chains of this many blocks run side by side.
const BLOCKS_AT_ONCE: usize = 4;

#[derive(Clone, Copy, Zeroable)]
struct Quantized {
    /// Word `4 * w + row` holds a row's int8 weights for keys `4 * w` to `4 * w + 3`.
    words: [f32; STEP],
    /// For each row. Not finite if a key's scale is not.
    scales: [f32; 4],
    /// What the bias of the values' codes adds to each row's sums.
    biases: [f32; 4],
}

impl<V: Vector> StepWeights<V> {
    const VECTORS: usize = STEP / V::LANES;

    /// Zeros in the lanes past the last key, which may hold anything.
    #[inline(always)]
    fn of_keys(job: WeightedSums<V>, nth: usize, lanes: V) -> V {
        let left = V::splat(job.values.count as f32 - (nth * V::LANES) as f32);
        V::lane_numbers().if_below(left, lanes, V::zero())
    }

    #[inline(always)]
    unsafe fn load<const ROWS: usize>(job: WeightedSums<V>, first_row: usize) -> Self {
        let mut weights = [[V::zero(); 4]; STEP / 4];
        for nth in 0..Self::VECTORS {
            for row in 0..ROWS {
                // SAFETY: the promise of `weighted_sums`. A row of weights is whole steps.
                let lanes = unsafe {
                    let from = job.weights.add((first_row + row) * SCORE_STRIDE + nth * V::LANES);
                    from.cast::<V>().read_unaligned()
                };
                weights[nth][row] = Self::of_keys(job, nth, lanes);
            }
            weights[nth] = V::transpose_quads(weights[nth]);
        }
        Self(weights)
    }

    /// The weights times the scales of one block of each key.
    #[inline(always)]
    unsafe fn quantize<F: BlockFormat, S: Dot<V>>(
        &self,
        dot: S,
        job: WeightedSums<V>,
        block: usize,
    ) -> Quantized {
        /// Adding this rounds to an integer, and leaves it in the low bits.
        const ROUNDER: f32 = 12_582_912.0;
        // As integers, magnitudes keep their order and a NaN is above them all. The floor keeps
        // the inverse finite.
        let larger = |a: V, b: V| a.zip_bits(b, |a, b| a.max(b & 0x7fff_ffff));
        let (mut products, mut largest) = (self.0, V::splat(256.0 * f32::MIN_POSITIVE));
        for nth in 0..Self::VECTORS {
            // SAFETY: the promise of `weighted_sums`.
            let scales = unsafe { scales_of_keys::<V, F>(job.values, nth * V::LANES, block) };
            let scales = V::transpose_quads([Self::of_keys(job, nth, scales); 4]);
            for j in 0..4 {
                products[nth][j] = products[nth][j] * scales[j];
                largest = larger(largest, products[nth][j]);
            }
        }
        let largest = across_quads(largest, larger);

        let (inverse, bias) = (V::splat(127.0) / largest, F::bias(S::UNSIGNED_B));
        let (mut words, mut biases) = ([V::zero(); STEP / 4], V::zero());
        for nth in 0..Self::VECTORS {
            for j in 0..4 {
                let rounded = products[nth][j].mul_add(inverse, V::splat(ROUNDER));
                words[nth] =
                    words[nth].zip_bits(rounded, |word, code| word | code << 24 >> (24 - 8 * j));
            }
            let codes = V::splat(f32::from_ne_bytes([bias as u8; 4]));
            biases = dot.accumulate(biases, words[nth], codes);
        }
        let biases = across_quads(dot.widen_sum(biases).ints_to_floats(), |a, b| a + b);
        Quantized {
            words: first_floats(&words),
            scales: first_floats(&[largest * V::splat(1.0 / 127.0)]),
            biases: first_floats(&[biases]),
        }
    }
}

#[inline(always)]
fn first_floats<V: Vector, const N: usize>(vectors: &[V]) -> [f32; N] {
    floats(vectors).as_chunks().0[0]
}

/// Fills every quad with the fold of them all.
#[inline(always)]
fn across_quads<V: Vector>(vector: V, fold: impl Fn(V, V) -> V) -> V {
    let quads = floats(std::slice::from_ref(&vector)).as_chunks::<4>().0;
    let mut folded = V::splat_quad(quads[0]);
    for quad in 1..V::LANES / 4 {
        folded = fold(folded, V::splat_quad(quads[quad]));
    }
    folded
}
