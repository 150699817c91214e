//! The prefill kernel, for sequences with many rows.
//!
//! Query rows sit in the vector lanes. A *micropanel* is one vector's worth of rows, and a *panel*
//! the micropanels of one register tile. Q is transposed once, keys and values are broadcast, and
//! the output stays transposed until the end. So one product serves both Q·K and P·V, and the
//! softmax has no step across lanes. Each block of K and V is packed once for all a task's panels.

pub mod block;
pub mod mainloop;
mod non_finite;
pub mod prefetch;
mod products;
pub mod rows;
pub mod scores;
pub mod softmax;

use std::ffi::CStr;

use super::Target;
use super::catalogue::{self, FOLDED_SCALE, Family, Kernel, Operands};
use super::epilogue::TaskOutput;
use super::keys::Keys;
use super::{decode, encode};

use super::microkernels::matmul::Session;
use super::microkernels::{Format, Instruction, Microkernel};
use super::pass::Pass;
use super::quantize::Quantizer;
use super::schedule::Limits;
use super::sequence::Task;
use super::softmax::carry_interval;
use super::topk::Selection;
use crate::arena::Arena;
use crate::dtype::DType;
use crate::error::Result;
use crate::feature::Features;
use crate::problem::AttentionProblem;
use crate::request::Precision;
use crate::simd::{Vector, math};

use block::Block;
use mainloop::Run;
use prefetch::PrefetchQueue;
use products::Products;
use rows::{RowSet, Rows};

/// Keys for one softmax step. A panel's scores, 32 KiB at most, then stay in L1 for P·V.
pub const BLOCK: usize = 128;
/// Odd, as all strides here are, so that micropanels fall into different cache sets.
pub const SCORE_STRIDE: usize = BLOCK + 1;
/// Tiles between carries in f32. Each rounds the outputs once.
const TILES_PER_CARRY: usize = 16;
/// On AMX, f32 is split into planes from this many keys and rows on. Below, the splitting costs more
/// than the products save.
const MIN_SPLIT_KEYS: usize = 128;
const MIN_SPLIT_ROWS: usize = 64;
/// Smoothing and quantising a key costs about what decode takes for this many rows.
const ROWS_PER_QUANTIZING: usize = 32;

/// What a task takes from the pre-pass over its KV head.
#[derive(Clone, Copy)]
pub struct HeadSummary<'a, V> {
    /// The directions of K's smoothing, if keys are quantised here. Otherwise empty.
    pub directions: &'a [V],
    pub selection: Selection<'a>,
}

/// The kernel chosen for one of the two products.
#[derive(Clone, Copy)]
struct Product<V: Vector> {
    kernel: &'static Kernel,
    instruction: Instruction<V>,
    format: Format,
    /// What takes the place of a kernel that [`Self::splits`], for a short sequence.
    unsplit: &'static Kernel,
}

impl<V: Vector> Product<V> {
    #[inline(always)]
    fn splits(&self) -> bool {
        catalogue::is_avx512::<V>() && self.kernel.microkernel == Microkernel::AmxF32
    }

    fn unsplit(self) -> Self {
        if self.splits() {
            Self { kernel: self.unsplit, instruction: Instruction::Fma, ..self }
        } else {
            self
        }
    }
}

/// The kernel's products and dimensions for one problem.
#[derive(Clone, Copy)]
pub struct Prefill<'a, V: Vector> {
    problem: &'a AttentionProblem<'a>,
    qk: Product<V>,
    pv: Product<V>,
    /// The words of an encoded query or key, and the values of a row, padded to whole tiles.
    depth: usize,
    value_rows: usize,
    /// A panel trims a block to multiples of this.
    pub(super) key_multiple: usize,
    /// The most rows in a task.
    task_rows: usize,
    carry_interval: usize,
    /// Where P·V is split, it takes two rounded planes.
    rounds_values: bool,
    /// [`FOLDED_SCALE`] applies.
    folds: bool,
    /// What the exponential multiplies scores by: 1, unless it does.
    folded_scale: f32,
    interleave_streams: bool,
}

/// Whether the head sizes are padded little enough on AMX for f32 to be split.
pub fn fills_tiles(problem: &AttentionProblem) -> bool {
    [problem.head_size, problem.value_size]
        .iter()
        .all(|size| 4 * size.next_multiple_of(32) <= 5 * size)
}

/// Whether both passes split a sequence's f32 into planes, where the kernel and the head sizes allow.
/// They must agree, so that their logits round alike.
pub fn is_worth_splitting(rows: usize, keys: usize) -> bool {
    keys >= MIN_SPLIT_KEYS && rows >= MIN_SPLIT_ROWS
}

/// Otherwise a split P·V may err by 4e-6, which is within f32's bound and nothing beside the rounding of a
/// narrower V. A backward pass, which takes the log-sum-exp, would multiply that error in an f32
/// output by the keys' common offset.
fn needs_exact_values(problem: &AttentionProblem) -> bool {
    match problem.v.values.dtype {
        DType::F32 => true,
        DType::F16 | DType::Bf16 => problem.out.dtype == DType::F32 && problem.lse.is_some(),
        _ => false,
    }
}

/// Room for a few rows on their way through a transpose or a quantisation.
struct Staging<'a, V> {
    rows: &'a mut [V],
    quantizer: Quantizer<'a, V>,
}

struct Buffers<'a, V> {
    rows: Rows<'a, V>,
    block: Block<'a, V>,
    products: Products<'a, V>,
    /// A panel's scores, which become its weights.
    scores: &'a mut [V],
    /// A panel's operand and result in the second product of [`non_finite`].
    visible: &'a mut [V],
    counts: &'a mut [V],
    staging: Staging<'a, V>,
    prefetches: PrefetchQueue<'a>,
}

impl<'a, V: Vector> Prefill<'a, V> {
    const PANEL_ROWS: usize = V::TILE_WIDTH * V::LANES;

    pub fn new(problem: &'a AttentionProblem, features: Features, target: &Target) -> Result<Self> {
        Self::with_precision(problem, features, target, problem.precision == Precision::Int8)
    }

    /// As decode is, whatever the problem's precision.
    pub fn exact(
        problem: &'a AttentionProblem,
        features: Features,
        target: &Target,
    ) -> Result<Self> {
        Self::with_precision(problem, features, target, false)
    }

    fn with_precision(
        problem: &'a AttentionProblem,
        features: Features,
        target: &Target,
        int8: bool,
    ) -> Result<Self> {
        let [q, k, v] = [problem.q, problem.k, problem.v].map(|input| input.values.dtype);
        let qk = match (q, k) {
            _ if int8 || encode::multiplies_as_stored(problem) => Operands::Int8,
            (DType::Bf16, DType::Bf16) => Operands::Bf16,
            _ => Operands::Floats,
        };
        // Beside int8's error, rounding V to bf16 is nothing.
        let in_bf16 = [v, problem.out.dtype] == [DType::Bf16; 2] || int8;
        // Dropout acts on weights in f32.
        let pv =
            if in_bf16 && problem.dropout.is_none() { Operands::Bf16 } else { Operands::Floats };
        Self::with_operands(problem, features, target, [qk, pv])
    }

    /// For a choice of what Q·K and P·V multiply.
    pub fn with_operands(
        problem: &'a AttentionProblem,
        features: Features,
        target: &Target,
        [qk, pv]: [Operands; 2],
    ) -> Result<Self> {
        let product = |operands| {
            let kernels = target.kernels.candidates(Family::Prefill, operands, features)?;
            let unsplit = kernels.without(Microkernel::AmxF32).cheapest();
            let kernel = if fills_tiles(problem) { kernels.cheapest() } else { unsplit };
            let instruction = Instruction::new(kernel.microkernel, target.isa);
            Ok(Product { kernel, instruction, format: instruction.format(), unsplit })
        };
        let (qk, pv) = (product(qk)?, product(pv)?);
        let depth = qk.format.words(problem.head_size).next_multiple_of(qk.kernel.tile.depth);
        let (value_rows, key_multiple) = Self::padding(problem, &qk, &pv);
        let task_rows = (target.tuning.task_bytes / (4 * (depth + value_rows))).clamp(1, 512);
        let inexact_scale = problem.scale / math::exact_part(problem.scale);
        let folds = qk.format.is_bf16::<V>()
            && FOLDED_SCALE.supports(features)
            && (1.0..1e9).contains(&inexact_scale);
        Ok(Self {
            problem,
            qk,
            pv,
            depth,
            value_rows,
            key_multiple,
            task_rows: task_rows.next_multiple_of(Self::PANEL_ROWS),
            carry_interval: carry_interval(problem.out.dtype, TILES_PER_CARRY),
            rounds_values: !needs_exact_values(problem),
            folds,
            folded_scale: if folds { inexact_scale } else { 1.0 },
            interleave_streams: target.tuning.interleave_streams,
        })
    }

    /// The padded values of a row, and the multiple of keys.
    fn padding(problem: &AttentionProblem, qk: &Product<V>, pv: &Product<V>) -> (usize, usize) {
        let (qk, tile) = (qk.kernel.tile, pv.kernel.tile);
        let steps = if pv.splits() { tile.keys } else { 2 * tile.depth };
        (problem.value_size.next_multiple_of(tile.keys), qk.keys.max(steps))
    }

    /// The same, with its products of f32 on FMA. It needs no more scratch.
    pub fn unsplit(self) -> Self {
        let (qk, pv) = (self.qk.unsplit(), self.pv.unsplit());
        let (value_rows, key_multiple) = Self::padding(self.problem, &qk, &pv);
        Self { qk, pv, value_rows, key_multiple, ..self }
    }

    /// The kernel as a sequence of so many rows and keys gets it.
    pub fn for_size(&self, rows: usize, keys: usize) -> Self {
        if is_worth_splitting(rows, keys) { *self } else { self.unsplit() }
    }

    /// Whether the softmax leaves its weights as planes. Dropout needs them in f32.
    #[inline(always)]
    fn splits_weights(&self) -> bool {
        self.pv.splits() && self.rounds_values && self.problem.dropout.is_none()
    }

    pub fn name(&self) -> &'static CStr {
        self.qk.kernel.name
    }

    pub fn quantizes_keys(&self) -> bool {
        self.qk.format.is_integer() && self.problem.k.values.dtype != DType::I8
    }

    pub fn limits(&self) -> Limits {
        let packing_pays = self.qk.kernel.min_rows.midpoint(self.pv.kernel.min_rows);
        let prefill_from = match self.quantizes_keys() {
            false => packing_pays,
            // Decode multiplies such keys in integers as they are.
            true if self.problem.k.values.dtype.is_block_format() => decode::MAX_ROWS,
            true => (packing_pays + ROWS_PER_QUANTIZING).min(decode::MAX_ROWS),
        };
        Limits { prefill_from, panel_rows: Self::PANEL_ROWS, prefill_rows: self.task_rows }
    }

    /// A worker's scratch, for a sequence of this many rows.
    pub fn scratch_bytes(&self, rows: usize) -> usize {
        if rows == 0 {
            0
        } else {
            Arena::measure(|arena| self.buffers(rows.min(self.task_rows), arena))
        }
    }

    /// `next` is the task that this thread will probably run afterwards.
    pub fn run(
        &self,
        task: &Task,
        next: Option<&Task>,
        keys: Keys,
        summary: HeadSummary<V>,
        output: &mut TaskOutput<V>,
        arena: &mut Arena,
    ) {
        let mut kernel = self.for_size(task.sequence.rows(), task.sequence.keys().len());
        let mut only = None;
        loop {
            only = kernel.run_rows((task, only), next, &keys, summary, output, &mut arena.rest());
            if only.is_none() {
                return;
            }
            kernel = kernel.unsplit();
        }
    }

    /// Writes all of the task's rows, or `only` some. Returns those that FMA has to compute again.
    fn run_rows(
        &self,
        (task, only): (&Task, Option<RowSet>),
        next: Option<&Task>,
        keys: &Keys,
        summary: HeadSummary<V>,
        output: &mut TaskOutput<V>,
        arena: &mut Arena,
    ) -> Option<RowSet> {
        catalogue::record_use(self.qk.kernel.name);
        if self.folds {
            catalogue::record_use(FOLDED_SCALE.name);
        }
        let session = &Session::begin([self.qk.instruction, self.pv.instruction]);
        let mut buffers = self.buffers(task.rows.len(), arena);
        buffers.rows.load(self, task, summary, &mut buffers.staging);
        if let Some(rows) = &only {
            buffers.rows.write_only(rows);
        }
        buffers.products.begin_task(self, session, &buffers.rows);
        let mut pass = Pass::Fast;
        loop {
            buffers.rows.clear();
            let hid_values =
                self.mainloop(Run { task, summary, session, pass }, next, keys, &mut buffers);
            if !buffers.rows.write(self, task, pass, output, &mut buffers.staging) {
                break;
            }
            pass = pass.next(hid_values);
        }
        self.qk.splits().then(|| buffers.rows.near_underflow(self.problem))?
    }

    fn buffers<'s>(&self, rows: usize, arena: &mut Arena<'s>) -> Buffers<'s, V> {
        let value_size = self.problem.value_size;
        let longest = self.depth.max(2 * value_size.next_multiple_of(V::LANES)).max(BLOCK);
        Buffers {
            rows: Rows::new(self, rows, arena),
            block: Block::new(self, arena),
            products: Products::new(self, rows, arena),
            prefetches: PrefetchQueue::new(rows, self.interleave_streams, arena),
            scores: arena.take(V::TILE_WIDTH * SCORE_STRIDE),
            visible: arena.take(V::TILE_WIDTH * SCORE_STRIDE),
            counts: arena.take(V::TILE_WIDTH * self.value_rows),
            staging: Staging {
                rows: arena.take(longest.next_multiple_of(V::LANES)),
                quantizer: Quantizer::new(
                    self.problem,
                    if self.problem.precision == Precision::Int8 { self.depth } else { 0 },
                    arena,
                ),
            },
        }
    }
}
