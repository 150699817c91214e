//! The decode kernel, for sequences with few rows.
//!
//! It is bound by memory, so it reads the cache in place, and once: a block's scores for all the
//! task's heads, then their softmax, then the values.

mod cache;
mod lookahead;
mod mainloop;
mod non_finite;
mod offsets;
mod scores;
mod softmax;
mod streams;

use std::ffi::CStr;
use std::marker::PhantomData;

use bytemuck::cast_slice_mut;

use super::catalogue::{self, Family, Kernel, Kernels, Operands, is_avx2};
use super::encode::{self, Affine};
use super::epilogue::TaskOutput;
use super::keys::Keys;

use super::microkernels::gemv::SCORE_STRIDE;
use super::microkernels::many_rows::{self, pack_rows};
use super::microkernels::{Format, Instruction, Microkernel, few_registers, long_rows};

use super::sequence::{Task, split_of};

use super::Target;
use crate::arena::Arena;
use crate::dtype::DType;
use crate::error::Result;
use crate::feature::Features;
use crate::problem::{AttentionProblem, Input};
use crate::request::Precision;
use crate::simd::{Vector, floats, vectorized};

use cache::CacheReader;

use scores::PerKey;
use softmax::Accumulators;
use streams::Streams;

/// The most heads times rows in a task: their queries, or their outputs, then fit in L1 at a head
/// size of 128. The prefill kernel takes over from here at the latest.
pub const MAX_ROWS: usize = 60;
/// Keys for one softmax step.
const BLOCK: usize = SCORE_STRIDE;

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

/// A task's scratch. Each buffer is laid out by head, and then by row.
struct Buffers<'a, V: Vector> {
    /// The kernel for Q·K, and the rows of `queries` and `scores` that it takes for each head.
    qk: &'static Kernel,
    query_rows: usize,
    /// As in [`Decode`], unless this kernel takes the queries in bf16.
    format: Format,
    query_vectors: usize,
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

/// What a product on this cache multiplies. `other` is the type of the queries, or of the output.
fn operands<V: Vector>(problem: &AttentionProblem, cache: &Input, other: DType) -> Operands {
    let fills_words = cache.values.shape[3].is_multiple_of(2 * V::LANES);
    match cache.values.dtype {
        DType::Bf16 if other == DType::Bf16 && fills_words => Operands::Bf16Pairs,
        DType::Bf16 => Operands::Bf16,
        DType::F32 | DType::F16 => Operands::Floats,
        DType::Q8_0 if problem.precision == Precision::Int8 => Operands::Int8Blocks,
        DType::Q4_0 if problem.precision == Precision::Int8 => Operands::Int8Nibbles,
        DType::Q8_0 | DType::Q4_0 => Operands::Blocks,
        _ => Operands::Bytes,
    }
}

/// Whether a kernel's queries are interleaved: see [`many_rows`].
fn takes_packs(kernel: &Kernel) -> bool {
    matches!(kernel.microkernel, Microkernel::ManyRows | Microkernel::Bf16)
}

impl<'a, V: Vector> Decode<'a, V> {
    const BLOCK_VECTORS: usize = BLOCK / V::LANES;

    pub fn new(problem: &'a AttentionProblem, features: Features, target: &Target) -> Result<Self> {
        let integer = encode::multiplies_as_stored(problem);
        let keys = if integer {
            Operands::Int8
        } else {
            operands::<V>(problem, &problem.k, problem.q.values.dtype)
        };
        let candidates = |operands, head_size: usize| {
            // Only the general tiles read a row in place that ends within a vector.
            let kernels = match head_size.is_multiple_of(V::LANES) {
                true => target.kernels,
                false => target
                    .kernels
                    .without(Microkernel::ShortRows)
                    .without(Microkernel::FewRegisters),
            };
            kernels.candidates(Family::Decode, operands, features)
        };
        let qk = candidates(keys, problem.head_size)?;
        let format = match integer {
            true => Instruction::<V>::new(qk.cheapest().microkernel, target.isa).format(),
            false => Format::F32,
        };
        let values = operands::<V>(problem, &problem.v, problem.out.dtype);
        Ok(Self {
            problem,
            target: *target,
            qk,
            pv: candidates(values, problem.value_size)?,
            format,
            query_vectors: format.words(problem.head_size).div_ceil(V::LANES),
            value_vectors: problem.value_size.div_ceil(V::LANES),
            streams: Streams::of::<V>(problem, features, &target.tuning),
            vector: PhantomData,
        })
    }

    /// The name of the kernel for Q·K, with this many rows of each head.
    pub fn name(&self, rows: usize) -> &'static CStr {
        self.kernels_for(rows)[0].name
    }

    /// Below this many rows it is faster than prefill, even where that kernel would take them.
    pub fn leads_below(&self) -> usize {
        let fills_registers = |kernel: &&Kernel| kernel.microkernel == Microkernel::FewRegisters;
        // Widening bf16 takes a register, which leaves those tiles too small.
        let leads = is_avx2::<V>()
            && self.problem.k.values.dtype != DType::Bf16
            && self.kernels_for(1).iter().all(fills_registers);
        if leads { few_registers::LEADS_BELOW } else { 0 }
    }

    /// The kernels for Q·K and P·V, with this many rows of each head.
    fn kernels_for(&self, rows: usize) -> [&'static Kernel; 2] {
        let choose = |kernels: Kernels, cache: &Input, vectors| {
            let in_registers = rows <= self.target.tuning.rows_that_widen
                && matches!(cache.values.dtype, DType::F16 | DType::Bf16)
                && !long_rows::fits(vectors);
            let kernels =
                if in_registers { kernels.without(Microkernel::ManyRows) } else { kernels };
            kernels.cheapest_for(rows, vectors)
        };
        [
            choose(self.qk, &self.problem.k, self.query_vectors),
            choose(self.pv, &self.problem.v, self.value_vectors),
        ]
    }

    /// A worker's scratch, for a sequence of this many rows.
    pub fn scratch_bytes(&self, rows: usize) -> usize {
        let most = self.problem.kv_heads.saturating_mul(rows).min(MAX_ROWS);
        // One row for each head takes the most room, and filling up packs makes 8 rows of 5 at worst.
        let padded = (8 * most).div_ceil(5);
        if rows == 0 { 0 } else { Arena::measure(|arena| self.buffers(padded, 1, arena)) }
    }

    /// `resumes` says that the arena's last use was for the split before, of the same rows.
    pub fn run<'s>(
        &self,
        task: &Task,
        keys: Keys,
        resumes: bool,
        output: &mut TaskOutput<V>,
        arena: &mut Arena<'s>,
    ) where
        'a: 's,
    {
        let mut buffers = self.buffers(task.heads.len(), task.rows.len(), arena);
        catalogue::record_use(buffers.qk.name);
        output.prefetch();
        if !resumes {
            self.load_queries(task, &mut buffers);
        }
        if task.takes_all_splits {
            for split in 0..task.splits {
                let keys = keys.part(split_of(keys.len(), split, task.splits));
                self.attend(task, (split, split > 0), keys, output, &mut buffers);
            }
        } else {
            self.attend(task, (task.split, resumes), keys, output, &mut buffers);
        }
    }

    fn buffers<'s>(&self, heads: usize, rows: usize, arena: &mut Arena<'s>) -> Buffers<'s, V>
    where
        'a: 's,
    {
        let (problem, target) = (self.problem, &self.target);
        let [qk, pv] = self.kernels_for(rows);
        let (format, query_vectors) = match qk.microkernel {
            Microkernel::Bf16 => (Format::Bf16, self.query_vectors / 2),
            _ => (self.format, self.query_vectors),
        };
        let query_rows = match takes_packs(qk) {
            true => rows.next_multiple_of(pack_rows::<V>()),
            false => rows + usize::from(format.is_integer()),
        };
        let queries = heads * query_rows;
        Buffers {
            qk,
            query_rows,
            format,
            query_vectors,
            queries: arena.take(queries * query_vectors),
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
            pack: arena.take(pack_rows::<V>() * query_vectors),

            keys: CacheReader::new(&problem.k.values, qk, target, query_rows, query_vectors, arena),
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
            let (problem, rows, vectors) = (self.problem, task.rows.len(), buffers.query_vectors);
            let format = buffers.format;
            let queries = buffers.queries.chunks_mut(buffers.query_rows * vectors);
            let affines = buffers.affines.chunks_mut(rows);
            for ((head, queries), affines) in task.heads.clone().zip(queries).zip(affines) {
                let places = task.sequence.rows_at(head, task.rows.clone());
                for (((_, at), query), affine) in
                    places.zip(queries.chunks_mut(vectors)).zip(affines)
                {
                    if format == Format::F32 {
                        encode::real_values(&problem.q, at, problem.scale, query);
                        let shifted = problem.k.zero_points.is_some();
                        let sum = if shifted { floats(query).iter().sum() } else { 0.0 };
                        *affine = Affine { scale: 1.0, zero: 0.0, sum };
                    } else {
                        *affine = encode::query(format, &problem.q, at, problem.scale, query);
                    }
                }
                let spare = &mut queries[rows * vectors..];
                match format {
                    Format::I16 => cast_slice_mut(spare).fill(1i16),
                    Format::I8 { .. } => cast_slice_mut(spare).fill(1u8),
                    _ if takes_packs(buffers.qk) => {
                        spare.fill(V::zero());
                        for pack in queries.chunks_exact_mut(buffers.pack.len()) {
                            buffers.pack.copy_from_slice(pack);
                            many_rows::interleave(buffers.pack, pack);
                        }
                    }
                    _ => buffers.keys.finish_queries(queries),
                }
            }
        })
    }
}
