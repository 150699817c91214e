//! Describes a block of a cache to the register tiles.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::BLOCK;
use super::streams::Streams;
use crate::arena::Arena;
use crate::cpu::entry::Entry;
use crate::cpu::keys::Keys;
use crate::dtype::DType;
use crate::isa;
use crate::simd::engine::Fma;
use crate::simd::engine::cache_rows::{AHEAD, CacheRows, STEP};
use crate::simd::engine::dots::{self, Dots, WeightedSums};
use crate::simd::engine::many_rows::{self, Reader};
use crate::simd::stored::{ViaL2, with_stored};
use crate::simd::{Vector, floats, floats_mut, vectorised};
use crate::view::View;

/// [`with_stored!`], with the prefetches that suit this processor. Those that prefer L2 all have
/// AVX-512, and an 8-bit cache is bound by arithmetic, so no other kernel is built twice.
macro_rules! with_reader {
    ($vector:ty, $dtype:expr, $stored:ident => $body:expr) => {
        if const { <$vector>::LANES == 16 } && $dtype.size() > 1 && isa::streams_faster_into_l2() {
            with_stored!($dtype, $stored, $body;
                F32 ViaL2<f32>, F16 ViaL2<half::f16>, Bf16 ViaL2<half::bf16>)
        } else {
            with_stored!($dtype, $stored => $body)
        }
    };
}

/// Rows that are a multiple of this apart share the same sets of L1.
const L1_WAY_BYTES: usize = 4 << 10;

/// A block of keys of some heads.
pub struct Window<'a> {
    pub entry: &'a Entry<'a>,
    pub heads: Range<usize>,
    /// The block, and the one after it.
    pub keys: Keys<'a>,
    pub streams: Option<Streams>,
}

pub struct Cache<'a, V> {
    view: &'a View,
    /// The vectors that a row fills, and the bytes of the cache that make them.
    vectors: usize,
    padded_bytes: usize,
    /// If rows are shorter than that, a head's block is copied here and padded with zeros.
    padded: &'a mut [V],
    /// Of a window's keys, from the start of a head.
    offsets: &'a mut [usize],
    step: usize,
    /// For a [`Reader`].
    stage: &'a mut [V],
}

impl<'a, V: Vector> Cache<'a, V> {
    pub fn new(view: &'a View, vectors: usize, lane_bytes: usize, arena: &mut Arena<'a>) -> Self {
        let padded_bytes = vectors * V::LANES * lane_bytes;
        let whole = padded_bytes == view.shape[3] * view.dtype.size();
        let padded = arena.take(if whole { 0 } else { BLOCK * vectors * lane_bytes / 4 });
        padded.fill(V::zero());
        // A whole step of such rows overflows L1's 8 or 12 ways. The sums' order follows the step,
        // so it is not taken from the tokens' stride, which may depend on the batch.
        let (heads, side_by_side) = (view.shape[1], whole && view.byte_stride(1) == padded_bytes);
        let aliased =
            side_by_side && heads > 1 && (heads * padded_bytes).is_multiple_of(L1_WAY_BYTES);
        let step = if aliased { STEP / 2 } else { STEP };
        let (offsets, stage) = (arena.take(2 * BLOCK), arena.take(STEP * vectors));
        Self { view, vectors, padded_bytes, padded, offsets, step, stage }
    }

    fn reader(&mut self, shifted: bool) -> Reader<V> {
        let dtype = self.view.dtype;
        // SAFETY: each passes its caller's promise on.
        let widen: unsafe fn(&CacheRows, *const f32, *mut V) = unsafe {
            match shifted {
                false => with_stored!(dtype, T => |rows, zeros, to| {
                    vectorised!(V, { many_rows::widen::<V, T, false>(*rows, zeros, to) })
                }),
                true => |rows, zeros, to| {
                    vectorised!(V, { many_rows::widen::<V, i8, true>(*rows, zeros, to) })
                },
            }
        };
        let (widen, stage) = ((dtype != DType::F32).then_some(widen), self.stage.as_mut_ptr());
        Reader { element_bytes: dtype.size(), widen, stage }
    }

    /// `scores[head][row][key] = queries[head][row] · key`.
    pub fn dots(
        &mut self,
        window: &Window,
        queries: &[V],
        rows: usize,
        int8_dots: Option<unsafe fn(&Dots)>,
        scores: &mut [V],
    ) {
        let (heads, query_len, scores) =
            (window.heads.len(), rows * self.vectors, floats_mut(scores));
        assert!(queries.len() >= heads * query_len && scores.len() >= heads * rows * BLOCK);
        // SAFETY: passes its caller's promise on.
        let float_dots: unsafe fn(&Dots) = unsafe {
            with_reader!(V, self.view.dtype, T => |job| vectorised!(V, { dots::dots::<V, T, Fma>(*job) }))
        };
        let reader =
            (many_rows::pays::<V>(rows) && int8_dots.is_none()).then(|| self.reader(false));
        self.walk(window, |head, keys| {
            let (queries, scores) = (
                queries[head * query_len..].as_ptr().cast(),
                scores[head * rows * BLOCK..].as_mut_ptr(),
            );
            let job = Dots { keys, queries, rows, scores };
            // SAFETY: the buffers were checked above, and `walk` vouches for the keys.
            unsafe {
                match reader {
                    Some(reader) => vectorised!(V, { many_rows::dots(job, reader) }),
                    None => int8_dots.unwrap_or(float_dots)(&job),
                }
            }
        });
    }

    /// `outputs[head][row] += Σ weights[head][row][key] · (value - zero_points[head][key])`.
    /// The weights come with their rows for each head; `zero_points` may be empty.
    pub fn weighted_sums(
        &mut self,
        window: &Window,
        (weights, weight_rows): (&[V], usize),
        zero_points: &[V],
        rows: usize,
        outputs: &mut [V],
    ) {
        let (heads, output_len) = (window.heads.len(), rows * self.vectors);
        let (weights, zero_points) = (floats(weights), floats(zero_points));
        assert!(outputs.len() >= heads * output_len && rows <= weight_rows);
        assert!(weights.len() >= heads * weight_rows * BLOCK);
        assert!(zero_points.is_empty() || zero_points.len() >= heads * BLOCK);
        // SAFETY: each passes its caller's promise on.
        let kernel: unsafe fn(&WeightedSums<V>) = unsafe {
            match zero_points.is_empty() {
                true => {
                    with_reader!(V, self.view.dtype, T => |job| vectorised!(V, { dots::weighted_sums::<V, T, false>(*job) }))
                }
                false => |job| vectorised!(V, { dots::weighted_sums::<V, i8, true>(*job) }),
            }
        };
        let reader = many_rows::pays::<V>(rows).then(|| self.reader(!zero_points.is_empty()));
        self.walk(window, |head, values| {
            let job = WeightedSums {
                values,
                zero_points: zero_points.as_ptr().wrapping_add(head * BLOCK),
                weights: weights[head * weight_rows * BLOCK..].as_ptr(),
                weight_rows,
                rows,
                outputs: outputs[head * output_len..].as_mut_ptr(),
            };
            // SAFETY: the buffers were checked above, and `walk` vouches for the values.
            unsafe {
                match reader {
                    Some(reader) => vectorised!(V, { many_rows::weighted_sums(job, reader) }),
                    None => kernel(&job),
                }
            }
        });
    }

    /// Calls `visit(first head, rows)` until all the window's heads have been described. Every
    /// offset is a readable row's, those past the block's end too.
    #[inline(always)]
    fn walk(
        &mut self,
        Window { entry, heads, keys, streams }: &Window,
        mut visit: impl FnMut(usize, CacheRows),
    ) {
        let (view, count) = (self.view, keys.len().min(BLOCK));
        let (offsets, padded_bytes) =
            (&mut *self.offsets, (!self.padded.is_empty()).then_some(self.padded_bytes));
        vectorised!(V, {
            let (mut first, mut stride) = (0, view.byte_stride(2));
            // The first keys of the next block's streams may be in any of its pages.
            let dense = entry.problem.batch.page_table.is_none();
            let described = if streams.is_some() && !dense { 2 * BLOCK } else { BLOCK + AHEAD };
            for run in keys.part(0..described).runs(entry) {
                let mut offset = run.page * view.byte_stride(0) + run.slot * stride;
                if let Some(padded_bytes) = padded_bytes {
                    (offset, stride) = (first * padded_bytes, padded_bytes);
                }
                for slot in &mut offsets[first..first + run.len] {
                    *slot = offset;
                    offset = offset.wrapping_add(stride);
                }
                first += run.len;
            }
            let last = offsets[first - 1];
            offsets[first.min(BLOCK + AHEAD)..BLOCK + AHEAD].fill(last);
            if let Some(streams) = streams {
                let (block, next) = offsets[..first].split_at_mut(count);
                streams.reorder(block, count, dense.then_some(stride));
                streams.reorder(next, keys.len() - count, dense.then_some(stride));
            }
        });
        let rows = CacheRows {
            base: view.at([0, heads.start]),
            heads: heads.len(),
            head_stride: view.byte_stride(1),
            offsets: self.offsets.as_ptr(),
            count,
            vectors: self.vectors,
            step: self.step,
        };
        if self.padded.is_empty() {
            return visit(0, rows);
        }
        let padded: &mut [u8] = cast_slice_mut(self.padded);
        for (nth, head) in heads.clone().enumerate() {
            keys.part(0..count).for_each(entry, view, head, |key, _, row| {
                padded[key * self.padded_bytes..][..row.len()].copy_from_slice(row)
            });
            visit(nth, CacheRows { base: padded.as_ptr(), heads: 1, ..rows });
        }
    }
}

/// Fills the start of `to` with each key's scale or zero point. False if there are none.
#[inline(always)]
pub fn gather<V: Vector>(
    view: Option<&View>,
    entry: &Entry,
    head: usize,
    keys: &Keys,
    to: &mut [V],
) -> bool {
    let Some(view) = view else { return false };
    let (mut first, stride) = (0, view.strides[2]);
    for run in keys.runs(entry) {
        let (from, to) =
            (view.at([run.page, head, run.slot]), &mut floats_mut(to)[first..first + run.len]);
        // SAFETY: the run is in the cache, which these tensors were checked against.
        unsafe {
            if view.dtype == DType::F32 {
                strided_copy(from.cast::<f32>(), stride, to);
            } else {
                strided_copy(from.cast::<i8>(), stride, to);
            }
        }
        first += run.len;
    }
    true
}

/// # Safety
/// `to.len()` elements, `stride` apart, are readable.
#[inline(always)]
unsafe fn strided_copy<T: Copy + Into<f32>>(from: *const T, stride: usize, to: &mut [f32]) {
    for (i, to) in to.iter_mut().enumerate() {
        // SAFETY: the caller's promise.
        *to = unsafe { from.add(i * stride).read() }.into();
    }
}
