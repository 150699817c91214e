//! Decode's products on a cache in a block format, in integers.
//!
//! Both multiply a [`Tile`] by 32 int8 of each row: a block of its query, or its weights for a step
//! after they have taken in a block's scales.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::block_rows::{BLOCKS_AT_ONCE, clear_scores, scores, weights};
use super::block_rows_product::{Int8Rows, Product, first_columns, holds_columns, width};
use super::block_rows_tile::{Column, KEYS, Scales, Step, Tile, WORDS, steps};
use super::gemv::{Dots, SCORE_STRIDE, WeightedSums};
use crate::dtype::{BLOCK_VALUES, DType};
use crate::simd::blocks::{BlockFormat, vectors_per_block, with_block_format};
use crate::simd::dot::Dot;
use crate::simd::{ROUNDER, Vector, floats, keep_the_loop, rows};

/// A block of a query, in the place of its floats.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct QueryBlock {
    words: [f32; WORDS],
    scale: f32,
    /// See [`start_of_sum`].
    start: f32,
    unused: [f32; BLOCK_VALUES - WORDS - 2],
}

/// The same block of each query.
struct Queries {
    first: *const QueryBlock,
    stride: usize,
}

impl Int8Rows for Queries {
    #[inline(always)]
    unsafe fn word(&self, row: usize, nth: usize) -> f32 {
        // SAFETY: the caller's promise.
        unsafe { (*self.first.add(row * self.stride)).words[nth] }
    }

    #[inline(always)]
    unsafe fn start_and_scale(&self, row: usize) -> (f32, f32) {
        // SAFETY: the caller's promise.
        let block = unsafe { &*self.first.add(row * self.stride) };
        (block.start, block.scale)
    }
}

/// The weights of four rows, for one block of a step's values.
#[derive(Clone, Copy, Zeroable)]
struct Weights {
    words: [[f32; 4]; WORDS],
    /// Not finite if a key's scale is not.
    scales: [f32; 4],
    starts: [f32; 4],
}

impl Int8Rows for Weights {
    #[inline(always)]
    unsafe fn word(&self, row: usize, nth: usize) -> f32 {
        self.words[nth][row]
    }

    #[inline(always)]
    unsafe fn start_and_scale(&self, row: usize) -> (f32, f32) {
        (self.starts[row], self.scales[row])
    }
}

/// The bias and the unit of the codes that `S` reads.
const fn code_terms<V: Vector, F: BlockFormat, S: Dot<V>>() -> (u8, f32) {
    if S::UNSIGNED_B { (F::BIAS, 1.0) } else { (0, F::UNIT) }
}

/// Whether P·V gives the instruction's unsigned side to the weights. They so gain a bit, which brings
/// their error below that of 8-bit codes. Keys with a negative scale then take a second pass.
const fn has_unsigned_weights<V: Vector, F: BlockFormat, S: Dot<V>>() -> bool {
    S::UNSIGNED_B && !F::NIBBLES
}

/// The bits that a sum starts from, so that it ends without what the codes' bias adds.
#[inline(always)]
fn start_of_sum<V: Vector, S: Dot<V>>(added: u32) -> u32 {
    added.wrapping_neg() & if S::NIBBLES_ONLY { 0xffff } else { u32::MAX }
}

/// Quantises float queries in place, for [`dots`] with the same instruction and format.
pub fn quantize_queries<V: Vector, S: Dot<V>>(dot: S, format: DType, queries: &mut [V]) {
    let (bias, unit) = with_block_format!(format, F => code_terms::<V, F, S>());
    dot.run(
        #[inline(always)]
        || {
            let blocks = cast_slice_mut::<V, QueryBlock>(queries);
            for block in &mut *blocks {
                let values: [f32; BLOCK_VALUES] = bytemuck::cast(*block);
                let scale = rows::symmetric_scale(DType::I8, &values);
                rows::quantize(DType::I8, &values, scale, cast_slice_mut(&mut block.words));
                block.scale = scale * unit;
            }
            // In one loop with the above, the compiler would extract each code from its vector.
            for block in blocks {
                let codes: [i8; BLOCK_VALUES] = bytemuck::cast(block.words);
                let added = i32::from(bias) * codes.into_iter().map(i32::from).sum::<i32>();
                block.start = f32::from_bits(start_of_sum::<V, S>(added as u32));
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
    run_as!(dot: S, format: F, unsafe { dot_steps::<V, F, S>(dot, *job) })
}

/// # Safety
/// All that the job describes is in bounds.
#[inline(always)]
pub unsafe fn weighted_sums<V: Vector, S: Dot<V>>(dot: S, format: DType, job: &WeightedSums<V>) {
    // SAFETY: the caller's promise.
    run_as!(dot: S, format: F, unsafe { weighted_steps::<V, F, S>(dot, *job) })
}

#[inline(always)]
unsafe fn dot_steps<V: Vector, F: BlockFormat, S: Dot<V>>(dot: S, job: Dots) {
    // SAFETY: the promise of `dots`.
    unsafe {
        steps::<V, F>(
            job.keys,
            #[inline(always)]
            |head, first_key, step| {
                let job = job.of_step::<V>(head, first_key, step.rows);
                clear_scores::<V>(job);
                match holds_columns::<V>() {
                    true => dots_in_registers::<V, F, S>(dot, job, step),
                    false => dots_through_tiles::<V, F, S>(dot, job, step),
                }
            },
        )
    }
}

#[inline(always)]
unsafe fn dots_in_registers<V: Vector, F: BlockFormat, S: Dot<V>>(dot: S, job: Dots, step: Step) {
    // SAFETY: the promise of `dots`.
    unsafe {
        for block in 0..step.blocks {
            for first in first_columns::<V>(step.rows.count) {
                let mut scales = Scales::UNSET;
                let columns = [
                    step.key_column::<V, F>(block, first, S::UNSIGNED_B, &mut scales),
                    step.key_column::<V, F>(block, first + 1, S::UNSIGNED_B, &mut scales),
                ];
                if first == 0 {
                    step.prefetch::<F>(block, 2);
                }
                add_to_scores(dot, job, (columns.as_ptr(), &scales), block, first);
            }
            step.prefetch::<F>(block, 3);
        }
    }
}

#[inline(always)]
unsafe fn dots_through_tiles<V: Vector, F: BlockFormat, S: Dot<V>>(dot: S, job: Dots, step: Step) {
    let mut tiles = [Tile::UNSET; BLOCKS_AT_ONCE];
    // SAFETY: the promise of `dots`.
    unsafe {
        for first in (0..step.blocks).step_by(BLOCKS_AT_ONCE) {
            for (tile, block) in tiles.iter_mut().zip(first..step.blocks) {
                step.load_keys::<V, F>(block, S::UNSIGNED_B, tile);
            }
            for (tile, block) in tiles.iter().zip(first..step.blocks) {
                step.prefetch::<F>(block, 2);
                for column in first_columns::<V>(step.rows.count) {
                    add_to_scores::<V, S>(
                        dot,
                        job,
                        (tile.columns(column), &tile.scales),
                        block,
                        column,
                    );
                }
                step.prefetch::<F>(block, 3);
            }
        }
    }
}

/// One block's share of all rows' scores, for some `columns` from the `first` on.
#[inline(always)]
unsafe fn add_to_scores<V: Vector, S: Dot<V>>(
    dot: S,
    job: Dots,
    (columns, stored): (*const Column<V>, &Scales),
    block: usize,
    first: usize,
) {
    let (stride, mut scales) = (job.keys.vectors / vectors_per_block::<V>(), [V::zero(); 4]);
    // SAFETY: the promise of `dots`.
    unsafe {
        for i in 0..width::<V>() {
            scales[i] = stored.finite_or_nan(first + i);
        }
        let product = Product {
            rows: &Queries { first: job.queries.cast::<QueryBlock>().add(block), stride },
            unsigned_rows: false,
            columns,
            column_scales: Some(scales),
            sums: scores(job, 0, first),
            stride: SCORE_STRIDE / V::LANES,
        };
        product.add(dot, job.rows)
    }
}

#[inline(always)]
unsafe fn weighted_steps<V: Vector, F: BlockFormat, S: Dot<V>>(dot: S, job: WeightedSums<V>) {
    let mut tiles = [Tile::UNSET; BLOCKS_AT_ONCE];
    let mut quantized = [Weights::zeroed(); BLOCKS_AT_ONCE];
    // SAFETY: the promise of `weighted_sums`.
    unsafe {
        steps::<V, F>(
            job.values,
            #[inline(always)]
            |head, first_key, step| {
                let job = job.of_step(head, first_key, step.rows);
                for first in (0..step.blocks).step_by(BLOCKS_AT_ONCE) {
                    let blocks = BLOCKS_AT_ONCE.min(step.blocks - first);
                    let unsigned = has_unsigned_weights::<V, F, S>();
                    for (nth, tile) in tiles[..blocks].iter_mut().enumerate() {
                        step.load_values::<V, F>(first + nth, S::UNSIGNED_B && !unsigned, tile);
                    }
                    let mut negatives = 0;
                    for tile in tiles[..blocks].iter().filter(|_| unsigned) {
                        negatives |= tile.scales.negative_lanes::<V>();
                    }
                    let row_tiles = job.rows.div_ceil(4);
                    for pass in 0..if negatives == 0 { row_tiles } else { 2 * row_tiles } {
                        let negative = pass >= row_tiles;
                        let first_row = 4 * if negative { pass - row_tiles } else { pass };
                        let weights = StepWeights::load(job, first_row);
                        for nth in 0..blocks {
                            if pass == 0 {
                                step.prefetch::<F>(first + nth, 2);
                            }
                            quantized[nth] =
                                weights.quantize::<F, S>(dot, &tiles[nth].scales, negative);
                            keep_the_loop();
                        }
                        for nth in 0..blocks {
                            if pass == 0 {
                                step.prefetch::<F>(first + nth, 3);
                            }
                            let (tile, weights) = (&tiles[nth], &quantized[nth]);
                            add_to_outputs::<V, F, S>(
                                dot,
                                job,
                                tile,
                                weights,
                                first + nth,
                                first_row,
                            );
                            keep_the_loop();
                        }
                    }
                }
            },
        )
    }
}

/// Adds to one block of the outputs of up to four rows.
#[inline(always)]
unsafe fn add_to_outputs<V: Vector, F: BlockFormat, S: Dot<V>>(
    dot: S,
    job: WeightedSums<V>,
    tile: &Tile,
    weights: &Weights,
    block: usize,
    first_row: usize,
) {
    // SAFETY: the promise of `weighted_sums`.
    unsafe {
        let vectors = job.values.vectors;
        let outputs = job.outputs.add(first_row * vectors + block * vectors_per_block::<V>());
        for first in first_columns::<V>(BLOCK_VALUES) {
            let product = Product {
                rows: weights,
                unsigned_rows: has_unsigned_weights::<V, F, S>(),
                columns: tile.columns(first),
                column_scales: None,
                sums: outputs.add(first),
                stride: vectors,
            };
            product.add(dot, 4.min(job.rows - first_row));
        }
    }
}

/// The weights of four rows for a step. Each quad has a row in each lane, so that all rows are
/// quantised at once: `0[n][j]` has key `n * LANES + 4 * quad + j`.
struct StepWeights<V>([[V; 4]; WORDS]);

impl<V: Vector> StepWeights<V> {
    const VECTORS: usize = KEYS / V::LANES;

    /// The job's last row stands in for those that it lacks.
    #[inline(always)]
    unsafe fn load(job: WeightedSums<V>, first_row: usize) -> Self {
        let mut all = [[V::zero(); 4]; WORDS];
        for nth in 0..Self::VECTORS {
            for row in 0..4 {
                // SAFETY: the promise of `weighted_sums`.
                all[nth][row] = unsafe { weights(job, (first_row + row).min(job.rows - 1), nth) };
            }
            all[nth] = V::transpose_quads(all[nth]);
        }
        Self(all)
    }

    /// The weights times the scales of one block of each key. Unsigned weights take only the scales
    /// that are `negative`, or only the others.
    #[inline(always)]
    unsafe fn quantize<F: BlockFormat, S: Dot<V>>(
        &self,
        dot: S,
        scales: &Scales,
        negative: bool,
    ) -> Weights {
        let (unsigned, sign) =
            (has_unsigned_weights::<V, F, S>(), if negative { -1.0 } else { 1.0 });
        let (top, (bias, unit)) =
            if unsigned { (255.0, (0, sign * F::UNIT)) } else { (127.0, code_terms::<V, F, S>()) };
        // As integers, magnitudes keep their order and a NaN is above them all. The floor keeps
        // the inverse finite.
        let larger = |a: V, b: V| a.zip_bits(b, |a, b| a.max(b));
        let (mut products, mut largest) = (self.0, V::splat(256.0 * f32::MIN_POSITIVE));
        for nth in 0..Self::VECTORS {
            // SAFETY: the promise of `weighted_sums`.
            let mut scales: V = unsafe { scales.vector(nth) };
            if unsigned {
                scales = scales * V::splat(sign);
                scales = scales.if_below(V::zero(), V::zero(), scales);
            }
            let scales = V::transpose_quads([scales; 4]);
            for j in 0..4 {
                products[nth][j] = products[nth][j] * scales[j];
                largest = larger(largest, products[nth][j].map_bits(|bits| bits & 0x7fff_ffff));
            }
        }
        let largest = across_quads(largest, larger);

        let inverse = V::splat(top) / largest;
        let (mut words, mut added) = ([V::zero(); WORDS], V::zero());
        for nth in 0..Self::VECTORS {
            for j in 0..4 {
                let rounded = products[nth][j].mul_add(inverse, V::splat(ROUNDER));
                words[nth] =
                    words[nth].zip_bits(rounded, |word, code| word | code << 24 >> (24 - 8 * j));
            }
            if bias != 0 {
                added = dot.accumulate(added, words[nth], V::splat(f32::from_ne_bytes([bias; 4])));
            }
        }
        let added = across_quads(dot.widen_sum(added), |a, b| a.zip_bits(b, u32::wrapping_add));
        Weights {
            words: bytemuck::cast::<[f32; KEYS], _>(first_floats(&words)),
            scales: first_floats(&[largest * V::splat(unit / top)]),
            starts: first_floats(&[added.map_bits(start_of_sum::<V, S>)]),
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
