//! Decode's Q·K on q8_0 in 16-bit integers, for AVX2 without VNNI.
//!
//! Lanes run along a block's channels, so the codes are widened as they are loaded and need no
//! transpose. With 16 bits, one scale serves a whole query.

#![allow(clippy::needless_range_loop, reason = "the indices are the maths")]

use bytemuck::cast_slice_mut;

use super::block_rows::scores;
use super::block_rows_tile::{KEYS, QUARTER, Step, steps};
use super::gemv::{Dots, SCORE_STRIDE, for_row_tiles, store_scores};
use crate::dtype::BLOCK_VALUES;
use crate::simd::blocks::{BlockFormat, Q8, SCALE_BYTES, scale_of, vectors_per_block};
use crate::simd::{ROUNDER, Vector, floats_mut, in_a_register, keep_the_loop, rows};

/// Quantises a query in place. The first half of each block's floats takes its codes, and the next
/// float the query's scale.
#[inline(always)]
pub fn quantize_query<V: Vector>(query: &mut [V]) {
    let query = floats_mut(query);
    // Unlike `max`, this keeps a NaN. The floor spares a query of zeros a division by 0.
    let scale = rows::largest_magnitude(query) / f32::from(i16::MAX);
    let scale = if scale < f32::MIN_POSITIVE { f32::MIN_POSITIVE } else { scale };
    for block in query.as_chunks_mut::<BLOCK_VALUES>().0 {
        let values = *block;
        for (code, value) in cast_slice_mut::<_, u16>(block).iter_mut().zip(values) {
            *code = (value / scale + ROUNDER).to_bits() as u16;
        }
        block[BLOCK_VALUES / 2] = scale;
        keep_the_loop();
    }
}

/// # Safety
/// All that the job describes is in bounds.
#[inline(always)]
pub unsafe fn dots<V: Vector>(job: Dots) {
    // SAFETY: the caller's promise.
    unsafe {
        steps::<V, Q8>(
            job.keys,
            #[inline(always)]
            |head, first_key, step| {
                let job = job.of_step::<V>(head, first_key, step.rows);
                for quarter in 0..step.rows.count.div_ceil(QUARTER) {
                    for block in 0..step.blocks {
                        step.prefetch::<Q8>(block, quarter);
                        keep_the_loop();
                    }
                    for_row_tiles!(job.rows, |row, ROWS| dot_tiles::<V, ROWS>(
                        job, step, quarter, row
                    ));
                }
                for row in 0..job.rows {
                    let query = job.queries.cast::<f32>().add(row * step.blocks * BLOCK_VALUES);
                    let scale = V::splat(*query.add(BLOCK_VALUES / 2));
                    for column in 0..KEYS / V::LANES {
                        // Only a key's scale makes a sum infinite. It becomes NaN, or the key could
                        // score -inf and go unnoticed.
                        let score = scores::<V>(job, row, column);
                        *score = (*score).mul_add(V::zero(), *score) * scale;
                    }
                    keep_the_loop();
                }
            },
        )
    }
}

/// The scores of `ROWS` rows from `first_row` on for a quarter of a step, two keys at a time. They
/// lack their queries' scales.
#[inline(always)]
unsafe fn dot_tiles<V: Vector, const ROWS: usize>(
    job: Dots,
    step: Step,
    quarter: usize,
    first_row: usize,
) {
    let (per_block, vectors) = (vectors_per_block::<V>(), job.keys.vectors);
    let first_query = job.queries.cast::<V>().wrapping_add(first_row * vectors);
    for tile in
        quarter * QUARTER / 2..((quarter + 1) * QUARTER / 2).min(step.rows.count.div_ceil(2))
    {
        let mut sums = [[V::zero(); 2]; ROWS];
        // SAFETY: the promise of `dots`.
        unsafe {
            let offsets = step.rows.offsets.cast::<[usize; 2]>().add(tile).read();
            let (mut from, mut queries) = (step.rows.base, first_query);
            loop {
                for key in 0..2 {
                    let block = from.add(offsets[key]);
                    let (scale, mut codes) = (scale_of::<V>(block), [V::zero(); 4]);
                    for nth in 0..per_block / 2 {
                        codes[nth] = V::load_i8_pairs(block.add(SCALE_BYTES + 2 * nth * V::LANES));
                    }
                    for row in 0..ROWS {
                        let mut sum = V::zero();
                        for nth in 0..per_block / 2 {
                            sum = sum.dot_i16(codes[nth], *queries.add(row * vectors + nth));
                        }
                        sums[row][key] = sum.ints_to_floats().mul_add(scale, sums[row][key]);
                    }
                    // Or the queries are loaded once for both keys, which takes more instructions.
                    keep_the_loop();
                }
                from = in_a_register(from.wrapping_add(Q8::BYTES));
                queries = in_a_register(queries.add(per_block));
                if queries == first_query.add(vectors) {
                    break;
                }
            }
            store_scores(job.scores.add(first_row * SCORE_STRIDE + 2 * tile), &sums);
        }
    }
}
