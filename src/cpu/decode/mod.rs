//! The decode kernel, for sequences with few rows.
//!
//! It is bound by memory, so it reads the cache in place, and once: a block's scores for all the
//! task's heads, then their softmax, then the values.

mod cache;
mod non_finite;
mod offsets;
mod scores;
mod softmax;
mod streams;

use std::ffi::CStr;
use std::marker::PhantomData;

use bytemuck::cast_slice_mut;

use super::catalogue::{self, Family, INTERLEAVED_STREAMS, Kernel, Kernels, Operands};
use super::encode::{self, Affine};
use super::epilogue::TaskOutput;
use super::keys::Keys;
use super::mask::{self, Coverage};
use super::microkernels::gemv::SCORE_STRIDE;
use super::microkernels::many_rows::{self, pack_rows};
use super::microkernels::{Format, Instruction, Microkernel};
use super::pass::Pass;
use super::sequence::{Task, split_of};
use super::softmax::carry_interval;
use super::{Target, modifiers};
use crate::arena::Arena;
use crate::dtype::DType;
use crate::error::Result;
use crate::feature::Features;
use crate::problem::{AttentionProblem, Input};
use crate::request::Precision;
use crate::simd::{Vector, floats, non_finite_lanes, vectorized};

use cache::CacheReader;
use offsets::KvBlock;
use scores::{KeysInLanes, PerKey};
use softmax::Accumulators;
use streams::Streams;

/// The most heads times rows in a task: their queries, or their outputs, then fit in L1 at a head size of
/// 128. The prefill kernel takes over from here at the latest.
pub const MAX_ROWS: usize = 60;
/// Keys for one softmax step.
const BLOCK: usize = SCORE_STRIDE;
/// Blocks between carries in f32: up to 64 steps, each of which rounds the outputs once.
const BLOCKS_PER_CARRY: usize = 4;

#[derive(Clone, Copy)]
pub struct Decode<'a, V> {
    problem: &'a AttentionProblem<'a>,
    target: Target,
    /// The candidates for Q·K and for P·V, among which a task's rows decide.
    qk: Kernels,
    pv: Kernels,
    /// The queries' format: f32, unless they and the keys are multiplied as int8.
    format: Format,

    /// The vectors of an encoded query, and of an output.
    query_vectors: usize,
    value_vectors: usize,
    streams: Option<Streams>,
    vector: PhantomData<V>,
}

/// What a block needs beyond the plain products and softmax.
#[derive(Clone, Copy)]
struct BlockMode {
    /// The mask has something to add.
    masked: bool,
    /// Causality or a window hides some key from some row.
    bounded: bool,
    pass: Pass,
}

/// A task's scratch. Each buffer is laid out by head, and then by row.
struct Buffers<'a, V: Vector> {
    /// The kernel for Q·K, and the rows of `queries` and `scores` that it takes for each head.
    qk: &'static Kernel,
    query_rows: usize,
    /// Integer queries have one more row for each head, of ones, whose scores are the keys' sums.
    /// Many rows of floats are filled up to whole packs.
    queries: &'a mut [V],
    /// A block's worth for each query.
    scores: &'a mut [V],
    affines: &'a mut [Affine],
    /// A copy of the logits, and room for one value, for [`non_finite::add_to_rows`].
    logits: &'a mut [V],
    value: &'a mut [V],
    recent: Accumulators<'a, V>,
    /// The second level of the accumulation.
    totals: Accumulators<'a, V>,
    /// V's zero points: a block's worth for each head.
    value_zeros: &'a mut [V],
    per_key: PerKey<'a, V>,
    /// Room for a pack of queries, while they are interleaved.
    pack: &'a mut [V],

    keys: CacheReader<'a, V>,
    values: CacheReader<'a, V>,
}

impl<'a, V: Vector> Decode<'a, V> {
    const BLOCK_VECTORS: usize = BLOCK / V::LANES;

    pub fn new(problem: &'a AttentionProblem, features: Features, target: &Target) -> Result<Self> {
        let widened = |cache: &Input| match cache.values.dtype {
            DType::Bf16 => Operands::Bf16,
            DType::F32 | DType::F16 => Operands::Floats,
            DType::Q8_0 | DType::Q4_0 => Operands::Blocks,
            _ => Operands::Bytes,
        };
        let integer = encode::multiplies_as_stored(problem);
        let keys = match widened(&problem.k) {
            _ if integer => Operands::Int8,
            Operands::Blocks if problem.precision == Precision::Int8 => Operands::Int8Blocks,
            operands => operands,
        };
        let qk = target.kernels.candidates(Family::Decode, keys, features)?;
        let format = match integer {
            true => Instruction::<V>::new(qk.cheapest().microkernel, target.isa).format(),
            false => Format::F32,
        };
        Ok(Self {
            problem,
            target: *target,
            qk,
            pv: target.kernels.candidates(Family::Decode, widened(&problem.v), features)?,
            format,
            query_vectors: format.words(problem.head_size).div_ceil(V::LANES),
            value_vectors: problem.value_size.div_ceil(V::LANES),
            streams: Streams::of::<V>(problem, features, &target.tuning),
            vector: PhantomData,
        })
    }

    /// The name of the kernel for Q·K, with this many rows of each head.
    pub fn name(&self, rows: usize) -> &'static CStr {
        self.qk.cheapest_for(rows, self.query_vectors).name
    }

    /// A worker's scratch, for a sequence of this many rows.
    pub fn scratch_bytes(&self, rows: usize) -> usize {
        let most = self.problem.kv_heads.saturating_mul(rows).min(MAX_ROWS);
        // One row for each head takes the most room, and filling up packs adds under a quarter.
        if rows == 0 { 0 } else { Arena::measure(|arena| self.buffers(most + most / 4, 1, arena)) }
    }

    pub fn run<'s>(
        &self,
        task: &Task,
        keys: Keys,
        output: &mut TaskOutput<V>,
        arena: &mut Arena<'s>,
    ) where
        'a: 's,
    {
        let mut buffers = self.buffers(task.heads.len(), task.rows.len(), arena);
        catalogue::record_use(buffers.qk.name);
        self.load_queries(task, &mut buffers);
        if task.takes_all_splits {
            for split in 0..task.splits {
                let keys = keys.part(split_of(keys.len(), split, task.splits));
                self.attend(task, split, keys, output, &mut buffers);
            }
        } else {
            self.attend(task, task.split, keys, output, &mut buffers);
        }
    }

    /// Computes and writes one split.
    fn attend(
        &self,
        task: &Task,
        split: usize,
        keys: Keys,
        output: &mut TaskOutput<V>,
        buffers: &mut Buffers<V>,
    ) {
        const { assert!(MAX_ROWS < u64::BITS as usize) };
        let mut unwritten = (1 << (task.heads.len() * task.rows.len())) - 1;
        let mut pass = Pass::Fast;
        while unwritten != 0 {
            let hid_floats = self.main_loop(task, &keys, pass, buffers);
            unwritten = self.write(task, split, pass, unwritten, output, buffers);
            pass = pass.next(hid_floats);
        }
    }

    /// Returns whether a block hid values that could be infinite or NaN from some row.
    fn main_loop(&self, task: &Task, keys: &Keys, pass: Pass, buffers: &mut Buffers<V>) -> bool {
        buffers.recent.clear();
        let interval = carry_interval(self.problem.out.dtype, BLOCKS_PER_CARRY);
        let (mut blocks, mut hid_floats) = (0usize, false);
        let seen_by_all = task.sequence.visible.seen_by_all(task.sequence.tokens_of(&task.rows));
        // Short caches are read several heads to a task, which makes streams enough.
        let long = keys.len() > BLOCK;

        for first in (0..keys.len()).step_by(BLOCK) {
            let block = &keys.part(first..first + BLOCK);
            // A task has several heads only where they share the mask.
            let coverage = match self.problem.mask {
                Some(_) => vectorized!(V, {
                    mask::coverage(
                        &task.sequence,
                        task.heads.start,
                        task.sequence.tokens_of(&task.rows),
                        block,
                    )
                }),
                None => Coverage::Full,
            };
            if coverage == Coverage::Empty {
                continue;
            }
            let bounded = block.numbers_in(seen_by_all.clone()).len() < block.len();
            let mode = BlockMode { masked: coverage != Coverage::Full, bounded, pass };
            let hides_floats = (mode.masked || bounded) && self.problem.v.values.dtype != DType::I8;
            hid_floats |= hides_floats;
            let kv = KvBlock {
                sequence: &task.sequence,
                heads: task.heads.clone(),
                keys: keys.part(first..first + 2 * BLOCK),
                streams: self.streams.filter(|_| long && !mode.masked && !bounded),
                long,
                finite_only: hides_floats && pass != Pass::Fast,
            };
            if kv.streams.is_some() {
                catalogue::record_use(INTERLEAVED_STREAMS.name);
            }
            if blocks > 0 && blocks & (interval - 1) == 0 {
                self.carry(blocks == interval, false, buffers);
            }
            buffers.recent.first_block = blocks == 0;
            self.attend_block(task, block, &kv, mode, buffers);
            blocks += 1;
        }
        if blocks > interval {
            self.carry(false, true, buffers);
        }
        hid_floats
    }

    fn carry(&self, first: bool, last: bool, Buffers { recent, totals, .. }: &mut Buffers<V>) {
        vectorized!(V, {
            if first {
                totals.clear();
            }
            recent.carry(totals, last)
        })
    }

    fn buffers<'s>(&self, heads: usize, rows: usize, arena: &mut Arena<'s>) -> Buffers<'s, V>
    where
        'a: 's,
    {
        let (problem, target) = (self.problem, &self.target);
        let qk = self.qk.cheapest_for(rows, self.query_vectors);
        let pv = self.pv.cheapest_for(rows, self.value_vectors);
        let query_rows = match qk.microkernel {
            Microkernel::ManyRows => rows.next_multiple_of(pack_rows::<V>()),
            _ => rows + usize::from(self.format.is_integer()),
        };
        let queries = heads * query_rows;
        Buffers {
            qk,
            query_rows,
            queries: arena.take(queries * self.query_vectors),
            scores: arena.take(queries * Self::BLOCK_VECTORS),
            affines: arena.take(heads * rows),
            logits: arena.take(heads * rows * Self::BLOCK_VECTORS),
            value: arena.take(self.value_vectors),
            recent: Accumulators::new(heads * rows, self.value_vectors, arena),
            totals: Accumulators::new(heads * rows, self.value_vectors, arena),
            value_zeros: arena.take(if problem.v.zero_points.is_some() {
                heads * Self::BLOCK_VECTORS
            } else {
                0
            }),
            per_key: PerKey::new(arena),
            pack: arena.take(pack_rows::<V>() * self.query_vectors),

            keys: CacheReader::new(
                &problem.k.values,
                qk,
                target,
                query_rows,
                self.query_vectors,
                arena,
            ),
            values: CacheReader::new(
                &problem.v.values,
                pv,
                target,
                rows,
                self.value_vectors,
                arena,
            ),
        }
    }

    fn load_queries(&self, task: &Task, buffers: &mut Buffers<V>) {
        vectorized!(V, {
            let (problem, rows, vectors) = (self.problem, task.rows.len(), self.query_vectors);
            let queries = buffers.queries.chunks_mut(buffers.query_rows * vectors);
            let affines = buffers.affines.chunks_mut(rows);
            for ((head, queries), affines) in task.heads.clone().zip(queries).zip(affines) {
                let places = task.sequence.rows_at(head, task.rows.clone());
                for (((_, at), query), affine) in
                    places.zip(queries.chunks_mut(vectors)).zip(affines)
                {
                    *affine = encode::query(self.format, &problem.q, at, problem.scale, query);
                    if self.format == Format::F32 && problem.k.zero_points.is_some() {
                        affine.sum = floats(query).iter().sum();
                    }
                }
                let spare = &mut queries[rows * vectors..];
                match self.format {
                    Format::I16 => cast_slice_mut(spare).fill(1i16),
                    Format::I8 { .. } => cast_slice_mut(spare).fill(1u8),
                    _ if buffers.qk.microkernel == Microkernel::ManyRows => {
                        spare.fill(V::zero());
                        for pack in queries.chunks_exact_mut(buffers.pack.len()) {
                            buffers.pack.copy_from_slice(pack);
                            many_rows::interleave(buffers.pack, pack);
                        }
                    }
                    _ => buffers.keys.quantize_queries(queries),
                }
            }
        })
    }

    fn attend_block(
        &self,
        task: &Task,
        keys: &Keys,
        block: &KvBlock,
        mode: BlockMode,
        buffers: &mut Buffers<V>,
    ) {
        buffers.keys.dots(block, buffers.queries, buffers.scores);
        for head in task.heads.clone() {
            self.softmax(task, head, keys, mode, block.finite_only, buffers);
        }
        let weights = (&*buffers.scores, buffers.query_rows);
        buffers.values.weighted_sums(block, weights, buffers.value_zeros, buffers.recent.outputs);
        if block.finite_only {
            vectorized!(V, {
                let logits = buffers.logits.chunks(task.rows.len() * Self::BLOCK_VECTORS);
                let outputs =
                    buffers.recent.outputs.chunks_mut(task.rows.len() * self.value_vectors);
                for ((head, logits), outputs) in task.heads.clone().zip(logits).zip(outputs) {
                    non_finite::add_to_rows(
                        &task.sequence,
                        head,
                        keys,
                        logits,
                        buffers.value,
                        outputs,
                    );
                }
            })
        }
    }

    /// Turns a head's products into weights: one step of the online softmax for each row.
    fn softmax(
        &self,
        task: &Task,
        head: usize,
        keys: &Keys,
        mode: BlockMode,
        keep_logits: bool,
        buffers: &mut Buffers<V>,
    ) {
        vectorized!(V, {
            let (problem, sequence, n) = (self.problem, &task.sequence, Self::BLOCK_VECTORS);
            let (nth_head, rows, used) =
                (head - task.heads.start, task.rows.len(), keys.len().div_ceil(V::LANES));
            let value_zeros = buffers.value_zeros.get_mut(nth_head * n..).unwrap_or_default();
            buffers.per_key.load(sequence, head, keys, mode.pass.unit(), value_zeros);

            let head_len = buffers.query_rows * n;
            let (scores, key_sums) =
                buffers.scores[nth_head * head_len..][..head_len].split_at_mut(rows * n);
            let key_sums = if self.format.is_integer() { &*key_sums } else { &[] };
            for (nth_row, scores) in scores.chunks_exact_mut(n).enumerate() {
                let (index, row, scores) =
                    (nth_head * rows + nth_row, task.rows.start + nth_row, &mut scores[..used]);
                let bounds = || sequence.visible.seen_by_any(sequence.tokens_of(&(row..row + 1)));
                let layout = KeysInLanes {
                    sequence,
                    keys,
                    per_key: &mut buffers.per_key,
                    query: buffers.affines[index],
                    key_sums,
                    mask_row: mode.masked.then(|| sequence.row_at(head, row)),
                    seen: if mode.bounded { keys.numbers_in(bounds()) } else { 0..keys.len() },
                };
                modifiers::apply(problem, layout, scores);
                if keep_logits {
                    buffers.logits[index * n..][..used].copy_from_slice(scores);
                }
                buffers.recent.step(index, scores, buffers.per_key.value_scales());
            }
        })
    }

    /// Writes those of the `unwritten` rows, a bit each, that need no further pass. Returns the rest.
    fn write(
        &self,
        task: &Task,
        split: usize,
        pass: Pass,
        mut unwritten: u64,
        output: &mut TaskOutput<V>,
        buffers: &mut Buffers<V>,
    ) -> u64 {
        vectorized!(V, {
            let mut index = 0;
            buffers.recent.add_lanes();
            for head in task.heads.clone() {
                for row in task.rows.clone() {
                    let (state, values) = buffers.recent.row(index, pass.unit());
                    // A sum of 0 gives zeros and one of NaN gives NaN, whatever the values.
                    let again =
                        non_finite_lanes(values) != 0 && state.sum > 0.0 && pass != Pass::Rescaled;
                    if unwritten >> index & 1 != 0 && !again {
                        output.write(head, row, split, state, values);
                        unwritten ^= 1 << index;
                    }
                    index += 1;
                }
            }
            unwritten
        })
    }
}
