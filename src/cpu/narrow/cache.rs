//! Describes a block of a cache to the register tiles.

use bytemuck::cast_slice_mut;

use super::BLOCK;
use super::offsets::{Offsets, Side, Window};
use crate::arena::Arena;
use crate::cpu::entry::Entry;
use crate::cpu::keys::Keys;
use crate::dtype::DType;
use crate::isa;
use crate::simd::engine::cache_rows::{CacheRows, STEP};
use crate::simd::engine::dots::{self, Dots, Tiles, WeightedSums};
use crate::simd::engine::many_rows::{self, Reader};
use crate::simd::engine::short_rows;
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
const L1_BYTES: usize = 8 * L1_WAY_BYTES;

pub struct Cache<'a, V> {
    view: &'a View,
    /// The vectors that a row fills, and the bytes of the cache that make them.
    vectors: usize,
    padded_bytes: usize,
    /// If rows are shorter than that, a head's block is copied here and padded with zeros.
    padded: &'a mut [V],
    offsets: Offsets<'a>,
    tiles: Tiles<V>,
    step: usize,
    /// For a [`Reader`].
    stage: &'a mut [V],
}

impl<'a, V: Vector> Cache<'a, V> {
    /// For this many rows of each head.
    pub fn new(
        view: &'a View,
        rows: usize,
        vectors: usize,
        lane_bytes: usize,
        arena: &mut Arena<'a>,
    ) -> Self {
        let padded_bytes = vectors * V::LANES * lane_bytes;
        let whole = padded_bytes == view.shape[3] * view.dtype.size();
        let padded = arena.take(if whole { 0 } else { BLOCK * vectors * lane_bytes / 4 });
        padded.fill(V::zero());
        // A whole step of such rows overflows L1's 8 or 12 ways. The sums' order follows the step,
        // so it is not taken from the tokens' stride, which may depend on the batch.
        let (heads, side_by_side) = (view.shape[1], whole && view.byte_stride(1) == padded_bytes);
        let aliased =
            side_by_side && heads > 1 && (heads * padded_bytes).is_multiple_of(L1_WAY_BYTES);
        // Two steps of long rows, one read and one prefetched, fill L1. Many queries would rather
        // have their sums stored half as often.
        let crowded = 2 * STEP * padded_bytes >= L1_BYTES && rows <= 16;
        let step = if aliased || crowded { STEP / 2 } else { STEP };
        let tiles = with_reader!(V, view.dtype, T => {
            short_rows::tiles::<V, T>(rows, vectors).unwrap_or(Tiles::general::<T>())
        });
        let (offsets, stage) = (Offsets::new(arena), arena.take(STEP * vectors));
        Self { view, vectors, padded_bytes, padded, offsets, tiles, step, stage }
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
        let reader =
            (many_rows::pays::<V>(rows) && int8_dots.is_none()).then(|| self.reader(false));
        let kernel = int8_dots.unwrap_or(self.tiles.dots);
        self.walk(Side::Keys, window, |head, keys| {
            let (queries, scores) = (
                queries[head * query_len..].as_ptr().cast(),
                scores[head * rows * BLOCK..].as_mut_ptr(),
            );
            let job = Dots { keys, queries, rows, scores };
            // SAFETY: the buffers were checked above, and `walk` vouches for the keys.
            unsafe {
                match reader {
                    Some(reader) => vectorised!(V, { many_rows::dots(job, reader) }),
                    None => kernel(&job),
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
        let kernel = match zero_points.is_empty() {
            true => self.tiles.weighted_sums,
            // SAFETY: passes its caller's promise on.
            false => |job: &WeightedSums<V>| unsafe {
                vectorised!(V, { dots::weighted_sums::<V, i8, true>(*job) })
            },
        };
        let reader = many_rows::pays::<V>(rows).then(|| self.reader(!zero_points.is_empty()));
        self.walk(Side::Values, window, |head, values| {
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

    /// Calls `visit(first head, rows)` until all the window's heads have been described. The
    /// block's rows are readable, and so are those that round their count up to a tile.
    #[inline(always)]
    fn walk(&mut self, side: Side, window: &Window, mut visit: impl FnMut(usize, CacheRows)) {
        let (Window { entry, heads, keys, .. }, view) = (window, self.view);
        let count = keys.len().min(BLOCK);
        // The plan gives such a task one head, whatever the thread count.
        let alone = window.long && !entry.problem.heads_are_interleaved();
        let step = if alone && self.tiles.span_rows { BLOCK } else { self.step };
        let (vectors, head_stride) = (self.vectors, view.byte_stride(1));
        let rows = |base, heads, offsets| CacheRows {
            base,
            heads,
            head_stride,
            offsets,
            count,
            vectors,
            step,
        };
        if self.padded.is_empty() {
            let base = self.offsets.locate::<V>(view, side, window);
            return visit(0, rows(base, heads.len(), self.offsets.as_ptr()));
        }
        self.offsets.of_copy::<V>(self.padded_bytes);
        let padded: &mut [u8] = cast_slice_mut(self.padded);
        for (nth, head) in heads.clone().enumerate() {
            keys.part(0..count).for_each(entry, view, head, |key, _, row| {
                padded[key * self.padded_bytes..][..row.len()].copy_from_slice(row)
            });
            visit(nth, rows(padded.as_ptr(), 1, self.offsets.as_ptr()));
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
