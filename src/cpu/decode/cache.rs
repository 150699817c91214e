//! Reads blocks of K or V for the microkernels, behind a safe interface.

use bytemuck::cast_slice_mut;

use super::offsets::{KvBlock, Offsets, Side};
use super::{BLOCK, lookahead, non_finite};
use crate::arena::Arena;
use crate::cpu::Target;
use crate::cpu::catalogue::{Kernel, is_avx2, is_avx512};
use crate::cpu::microkernels::cache_rows::{CacheRows, STEP, extra_distance};
use crate::cpu::microkernels::gemv::{self, Dots, Tiles, WeightedSums};
use crate::cpu::microkernels::many_rows::{self, Widener, pack_rows};
use crate::cpu::microkernels::{
    Instruction, Microkernel, bf16_rows, block_rows, block_rows_int8, block_rows_int16,
    few_registers, long_rows, short_rows, word_pairs,
};
use crate::dtype::DType;
use crate::simd::blocks::{self, with_block_format};
use crate::simd::dot::{Dot, DotI16, Extension, Fma};
use crate::simd::prefetch::{Level, RowGroup};
use crate::simd::stored::{I8Pairs, Stored, with_stored};
use crate::simd::{Vector, floats, floats_mut, rows, vectorized};
use crate::view::View;

/// The microkernel that multiplies a cache.
#[derive(Clone, Copy)]
enum Multiplier<V: Vector> {
    Floats(Tiles<V>),
    ManyRows,
    Bf16(V::Bf16Dot),
    Int16,
    /// P·V gains nothing by 16 bits, and takes these tiles.
    Int16Blocks(Tiles<V>),
    Int8(V::Int8Dot),
    Int8Blocks(V::Int8Dot),
    MaddubsBlocks(V::Maddubs),
}

impl<V: Vector> Multiplier<V> {
    fn new(kernel: &Kernel, target: &Target, dtype: DType, rows: usize, vectors: usize) -> Self {
        if kernel.microkernel == Microkernel::Maddubs {
            return Self::MaddubsBlocks(V::Maddubs::detect(target.isa).expect("a path has it"));
        }
        match Instruction::<V>::new(kernel.microkernel, target.isa) {
            Instruction::Bf16(dot) => Self::Bf16(dot),
            Instruction::Int16 if const { is_avx2::<V>() } && dtype == DType::Q8_0 => {
                Self::Int16Blocks(block_rows::tiles::<V, blocks::Q8>())
            }
            Instruction::Int16 => Self::Int16,
            Instruction::Int8(dot) if dtype.is_block_format() => Self::Int8Blocks(dot),
            Instruction::Int8(dot) => Self::Int8(dot),
            _ if const { !V::SPECIALIZES } => Self::Floats(Tiles::general::<f32>()),
            _ if kernel.microkernel == Microkernel::ManyRows => {
                assert!(is_avx512::<V>() && rows >= many_rows::MIN_ROWS);
                Self::ManyRows
            }
            _ if dtype.is_block_format() => {
                Self::Floats(with_block_format!(dtype, F => block_rows::tiles::<V, F>()))
            }
            _ => with_stored!(dtype, T => Self::floats::<T>(kernel.microkernel, rows, vectors)),
        }
    }

    fn floats<T: Stored>(microkernel: Microkernel, rows: usize, vectors: usize) -> Self {
        Self::Floats(match microkernel {
            Microkernel::ShortRows if const { is_avx512::<V>() && T::BYTES > 1 } => {
                short_rows::tiles::<V, T>(rows, vectors)
            }
            Microkernel::FewRegisters if const { is_avx2::<V>() && T::BYTES > 1 } => {
                few_registers::tiles::<V, T>()
            }
            _ => Tiles::general::<T>(),
        })
    }
}

pub struct CacheReader<'a, V: Vector> {
    view: &'a View<'a>,
    multiplier: Multiplier<V>,
    /// The rows of each head that the cache is multiplied with.
    rows: usize,
    /// The vectors that a row of the cache fills, and the bytes that make them.
    vectors: usize,
    /// See [`CacheRows::overlap`].
    overlap: usize,
    padded_bytes: usize,
    /// The cache's rows are that long. Otherwise they are read from `copy`.
    whole: bool,
    /// The type that the microkernel reads: the cache's, or f32 if `copy` widens it.
    dtype: DType,
    /// A head's block, padded with zeros, or without the values that are not finite.
    copy: &'a mut [V],
    offsets: Offsets<'a>,
    /// See [`CacheRows::step`].
    step: usize,
    lookahead_bytes: usize,
    prefetch: Level,
    prefetches_streams: bool,
    /// For a [`Widener`].
    staging: &'a mut [V],
    /// What a product on long rows prefetches.
    later: &'a mut [RowGroup],
}

impl<'a, V: Vector> CacheReader<'a, V> {
    /// A reader for `rows` rows of each head, which widens a row of the cache to `vectors`.
    pub fn new(
        view: &'a View,
        kernel: &Kernel,
        target: &Target,
        rows: usize,
        vectors: usize,
        arena: &mut Arena<'a>,
    ) -> Self {
        let multiplier = Multiplier::new(kernel, target, view.dtype, rows, vectors);
        let widens = !V::SPECIALIZES && matches!(multiplier, Multiplier::Floats(_));
        let dtype = if widens { DType::F32 } else { view.dtype };
        let (blocks, in_pairs) =
            (dtype.is_block_format(), matches!(multiplier, Multiplier::Bf16(_)));
        let (lanes, row_bytes) = (vectors * V::LANES, view.shape[3] * dtype.size());
        let (padded_bytes, overlap) = match multiplier {
            _ if blocks || in_pairs => (row_bytes, 0),
            Multiplier::Floats(tiles) if !tiles.span_rows && !widens && vectors > 1 => {
                (row_bytes, lanes - view.shape[3])
            }
            Multiplier::Int16 => (2 * lanes, 0),
            Multiplier::Int8(_) => (4 * lanes, 0),
            _ => (lanes * dtype.size(), 0),
        };
        let whole = dtype == view.dtype && padded_bytes == row_bytes;
        // The scratch is measured with one kernel, so the copy has room for any other's padding.
        let copy = arena.take(BLOCK * (padded_bytes + overlap * dtype.size()) / size_of::<V>());
        if !whole {
            copy.fill(V::zero());
        }
        // A whole step of tokens that share their sets overflows L1's 8 or 12 ways. The sums' order
        // follows the step, so it is not taken from the tokens' stride, which may depend on the
        // batch.
        let (heads, side_by_side) = (view.shape[1], whole && view.byte_stride(1) == padded_bytes);
        let aliased = side_by_side
            && heads > 1
            && (heads * padded_bytes).is_multiple_of(target.tuning.l1_way_bytes);
        // Two steps of long rows, one read and one prefetched, fill L1. Many queries, and pairs
        // of keys, would rather have their sums stored half as often.
        let crowded = 2 * STEP * padded_bytes >= target.tuning.l1_bytes && rows <= 16 && !in_pairs;
        let step = if (aliased || crowded) && !blocks { STEP / 2 } else { STEP };
        let prefetch = match multiplier {
            Multiplier::Floats(tiles) => tiles.prefetch.min(target.tuning.decode_prefetch),
            Multiplier::Bf16(_) => target.tuning.decode_prefetch,
            _ => Level::L1,
        };
        let lookahead_bytes = match prefetch {
            Level::L2 => target.tuning.task_bytes / 2,
            Level::L1 => target.tuning.l1_lookahead_bytes,
        };
        let (offsets, staging) = (Offsets::new(arena), arena.take(STEP * vectors));
        Self {
            view,
            multiplier,
            rows,
            vectors,
            overlap,
            padded_bytes,
            whole,
            dtype,
            copy,
            offsets,
            step,
            lookahead_bytes,
            prefetch,
            prefetches_streams: target.tuning.prefetches_streams,
            staging,
            later: arena.take(if long_rows::fits(vectors) { lookahead::MAX_GROUPS } else { 0 }),
        }
    }

    /// `shifted` subtracts zero points, which only int8 has.
    fn widener(&mut self, shifted: bool) -> Widener<V> {
        let dtype = self.view.dtype;
        // SAFETY: each passes its caller's promise on.
        let widen: unsafe fn(&CacheRows, *const f32, *mut V) = unsafe {
            match shifted {
                false if dtype.is_block_format() => with_block_format!(dtype, F => |rows, _, to| {
                    vectorized!(V, { many_rows::decode::<V, F>(*rows, to) })
                }),
                false => with_stored!(dtype, T => |rows, zeros, to| {
                    vectorized!(V, { many_rows::widen::<V, T, false>(*rows, zeros, to) })
                }),
                true => |rows, zeros, to| {
                    vectorized!(V, { many_rows::widen::<V, i8, true>(*rows, zeros, to) })
                },
            }
        };
        let (widen, staging) = ((dtype != DType::F32).then_some(widen), self.staging.as_mut_ptr());
        Widener { dtype, row_bytes: self.padded_bytes, widen, staging }
    }

    /// Finishes float queries for [`Self::dots`], if that takes them in another form.
    #[inline(always)]
    pub fn finish_queries(&self, queries: &mut [V]) {
        match self.multiplier {
            Multiplier::Int8Blocks(dot) => {
                block_rows_int8::quantize_queries(dot, self.dtype, queries)
            }
            Multiplier::MaddubsBlocks(dot) => {
                block_rows_int8::quantize_queries(dot, self.dtype, queries)
            }
            Multiplier::Int16Blocks(_) if is_avx2::<V>() => {
                for query in queries.chunks_mut(self.vectors) {
                    block_rows_int16::quantize_query(query);
                }
            }
            Multiplier::Floats(_) if self.dtype.is_block_format() => {
                block_rows::scale_queries(queries)
            }
            Multiplier::Floats(_)
                if self.dtype == DType::Bf16 && word_pairs::applies::<V, half::bf16>() =>
            {
                let whole = self.vectors - usize::from(self.overlap > 0);
                for query in queries.chunks_mut(self.vectors) {
                    word_pairs::separate(&mut query[..whole]);
                }
            }
            _ => {}
        }
    }

    /// Finishes a row's weights for [`Self::weighted_sums`], if that takes them in another form.
    #[inline(always)]
    pub fn finish_weights(&self, weights: &mut [V]) {
        if let Multiplier::Bf16(_) = self.multiplier {
            bf16_rows::pair_weights(weights);
        }
    }

    /// `scores[head][row][key] = queries[head][row] · key`.
    pub fn dots(&mut self, block: &KvBlock, queries: &[V], scores: &mut [V]) {
        let (heads, rows, multiplier) = (block.heads.len(), self.rows, self.multiplier);
        let (query_len, scores) = (rows * self.vectors, floats_mut(scores));
        assert!(queries.len() >= heads * query_len && scores.len() >= heads * rows * BLOCK);
        let in_packs = matches!(multiplier, Multiplier::ManyRows | Multiplier::Bf16(_));
        let widener = in_packs.then(|| self.widener(false));
        assert!(!in_packs || rows.is_multiple_of(pack_rows::<V>()) && rows > pack_rows::<V>());
        let dtype = self.view.dtype;
        self.for_each_part(Side::Keys, block, &mut |head, keys, later| {
            let (queries, scores) = (
                queries[head * query_len..].as_ptr().cast(),
                scores[head * rows * BLOCK..].as_mut_ptr(),
            );
            let job = Dots { keys, queries, rows, scores };
            // SAFETY: the buffers were checked above, and `for_each_part` vouches for the keys.
            unsafe {
                match (multiplier, widener) {
                    (Multiplier::Floats(tiles), _) => (tiles.dots)(&job),
                    (Multiplier::Int16, _) => gemv::dots::<V, I8Pairs, _>(DotI16, &job),
                    (Multiplier::Int16Blocks(_), _) if const { is_avx2::<V>() } => {
                        vectorized!(V, { block_rows_int16::dots::<V>(job) })
                    }
                    // Four stored int8 are a word as they are, like an f32.
                    (Multiplier::Int8(dot), _) => gemv::dots::<V, f32, _>(dot, &job),
                    (Multiplier::Int8Blocks(dot), _) => block_rows_int8::dots(dot, dtype, &job),
                    (Multiplier::MaddubsBlocks(dot), _) => block_rows_int8::dots(dot, dtype, &job),
                    (Multiplier::Bf16(dot), Some(widener)) if const { is_avx512::<V>() } => dot
                        .run(
                            #[inline(always)]
                            move || many_rows::dots(dot, job, Widener { widen: None, ..widener }),
                        ),
                    (_, Some(widener)) if const { is_avx512::<V>() } => match later {
                        Some(later) => vectorized!(V, { long_rows::dots(&job, &widener, later) }),
                        None => vectorized!(V, { many_rows::dots(Fma, job, widener) }),
                    },
                    _ => unreachable!("many rows have a widener, and AVX-512"),
                }
            }
        });
    }

    /// `outputs[head][row] += Σ weights[head][row][key] · (value - zero_points[head][key])`.
    /// The weights come with their rows for each head; `zero_points` may be empty.
    pub fn weighted_sums(
        &mut self,
        block: &KvBlock,
        (weights, weight_rows): (&[V], usize),
        zero_points: &[V],
        outputs: &mut [V],
    ) {
        let (heads, rows, multiplier) = (block.heads.len(), self.rows, self.multiplier);
        let (output_len, shifted) = (rows * self.vectors, !zero_points.is_empty());
        let (weights, zero_points) = (floats(weights), floats(zero_points));
        assert!(outputs.len() >= heads * output_len && rows <= weight_rows);
        assert!(weights.len() >= heads * weight_rows * BLOCK);
        assert!(!shifted || zero_points.len() >= heads * BLOCK && self.view.dtype == DType::I8);
        let widener = matches!(multiplier, Multiplier::ManyRows).then(|| self.widener(shifted));
        let dtype = self.dtype;
        self.for_each_part(Side::Values, block, &mut |head, values, later| {
            let job = WeightedSums {
                values,
                zero_points: zero_points.as_ptr().wrapping_add(head * BLOCK),
                weights: weights[head * weight_rows * BLOCK..].as_ptr(),
                weight_rows,
                rows,
                outputs: outputs[head * output_len..].as_mut_ptr(),
            };
            // SAFETY: the buffers were checked above, and `for_each_part` vouches for the values.
            unsafe {
                match (multiplier, widener) {
                    (Multiplier::Floats(_), _) if shifted && const { !V::SPECIALIZES } => {
                        vectorized!(V, { gemv::weighted_sums::<V, f32, true>(job) })
                    }
                    (Multiplier::Floats(_), _) if shifted && const { V::SPECIALIZES } => {
                        vectorized!(V, { gemv::weighted_sums::<V, i8, true>(job) })
                    }
                    (Multiplier::Floats(tiles) | Multiplier::Int16Blocks(tiles), _) => {
                        (tiles.weighted_sums)(&job)
                    }
                    (Multiplier::Bf16(dot), _) => bf16_rows::weighted_sums(dot, &job),
                    (Multiplier::Int8Blocks(dot), _) => {
                        block_rows_int8::weighted_sums(dot, dtype, &job)
                    }
                    (Multiplier::MaddubsBlocks(dot), _) => {
                        block_rows_int8::weighted_sums(dot, dtype, &job)
                    }
                    (_, Some(widener)) if const { is_avx512::<V>() } => match later {
                        Some(later) => {
                            vectorized!(V, { long_rows::weighted_sums(&job, &widener, later) })
                        }
                        None => vectorized!(V, { many_rows::weighted_sums(job, widener) }),
                    },
                    _ => unreachable!("a cache of bytes is multiplied by float weights"),
                }
            }
        });
    }

    /// [`Self::describe`]. Long rows go head by head, each with what it is to prefetch.
    #[inline(always)]
    fn for_each_part(
        &mut self,
        side: Side,
        block: &KvBlock,
        visit: &mut impl FnMut(usize, CacheRows, Option<&[RowGroup]>),
    ) {
        if !(matches!(self.multiplier, Multiplier::ManyRows) && long_rows::fits(self.vectors)) {
            return self.describe(side, block, &mut |head, rows| visit(head, rows, None));
        }
        let room = std::mem::take(&mut self.later);
        for (nth, head) in block.heads.clone().enumerate() {
            let part = &KvBlock { heads: head..head + 1, ..block.clone() };
            let later = lookahead::rows_after(side, part, room);
            self.describe(side, part, &mut |_, rows| visit(nth, rows, Some(later)));
        }
        self.later = room;
    }

    /// Calls `visit(first head, rows)` until all the block's heads have been described. The
    /// block's rows are readable, and so are those that round their count up to a tile.
    #[inline(never)]
    fn describe(&mut self, side: Side, block: &KvBlock, visit: &mut dyn FnMut(usize, CacheRows)) {
        let (KvBlock { sequence, heads, keys, .. }, view) = (block, self.view);
        let count = keys.len().min(BLOCK);
        // The schedule gives such a task one head, whatever the thread count.
        let alone = block.long && !sequence.problem.heads_are_interleaved();
        let span_rows = matches!(self.multiplier, Multiplier::Floats(tiles) if tiles.span_rows);
        let step = if alone && span_rows { BLOCK } else { self.step };
        let (vectors, overlap, head_stride) = (self.vectors, self.overlap, view.byte_stride(1));
        let Self { lookahead_bytes, prefetch, padded_bytes, .. } = *self;
        let in_streams = self.prefetches_streams && block.streams.is_some();
        let part = |base, heads, offsets| CacheRows {
            base,
            heads,
            head_stride,
            offsets,
            count,
            vectors,
            overlap,
            step,
            lookahead_bytes,
            extra_distance: extra_distance(heads, padded_bytes),
            prefetch,
            in_streams,
        };
        let finite_only = block.finite_only && matches!(side, Side::Values);
        if self.whole && !finite_only {
            let base = self.offsets.locate::<V>(view, side, block);
            return visit(0, part(base, heads.len(), self.offsets.as_ptr()));
        }
        self.offsets.of_copy::<V>(self.padded_bytes);
        for (nth, head) in heads.clone().enumerate() {
            self.copy_rows(block, head, count, finite_only);
            visit(nth, part(self.copy.as_ptr().cast(), 1, self.offsets.as_ptr()));
        }
    }

    fn copy_rows(&mut self, block: &KvBlock, head: usize, count: usize, finite_only: bool) {
        let Self { view, dtype, vectors, padded_bytes, .. } = *self;
        let copy = &mut *self.copy;
        block.keys.part(0..count).for_each(block.sequence, view, head, |key, _, row| {
            if V::SPECIALIZES || dtype == view.dtype {
                cast_slice_mut(copy)[key * padded_bytes..][..row.len()].copy_from_slice(row)
            } else if view.dtype.is_block_format() {
                blocks::widen(view.dtype, row, 1.0, &mut copy[key * vectors..])
            } else {
                rows::widen(view.dtype, row, &mut copy[key * vectors..])
            }
        });
        if finite_only {
            non_finite::zero(dtype, &mut cast_slice_mut(copy)[..count * padded_bytes]);
        }
    }
}
