//! The prefill kernel, for sequences with many rows.
//!
//! Query rows sit in the vector lanes. A *micropanel* is one vector's worth of rows, and a *panel*
//! the micropanels of one register tile. Q is transposed once, keys and values are broadcast, and
//! the output stays transposed until the end. So one product serves both Q·K and P·V, and the
//! softmax has no step across lanes. Each block of K and V is packed once for all a task's panels.

mod block;
mod prefetch;
mod rows;
mod scores;
mod softmax;

use std::ffi::CStr;
use std::ops::Range;

use super::Target;
use super::catalogue::{self, FOLDED_SCALE, Family, Kernel, Operands};
use super::encode::{self, Quantizer};
use super::epilogue::TaskOutput;
use super::keys::Keys;
use super::mask::{self, ABOVE_NEGLIGIBLE, Coverage};
use super::microkernels::matmul::{Micropanels, Session, Shape};
use super::microkernels::{Format, Instruction};
use super::schedule::Limits;
use super::sequence::Task;
use crate::arena::Arena;
use crate::dtype::DType;
use crate::error::Result;
use crate::feature::Features;
use crate::problem::AttentionProblem;
use crate::request::Precision;
use crate::simd::{Vector, floats, vectorized};

use block::Block;
use prefetch::PrefetchQueue;
use rows::Rows;

/// Keys for one softmax step. A panel's scores, 32 KiB at most, then stay in L1 for P·V.
const BLOCK: usize = 128;
/// Odd, as all strides here are, so that micropanels fall into different cache sets.
const SCORE_STRIDE: usize = BLOCK + 1;

/// What the pre-pass over a whole KV head has found.
#[derive(Clone, Copy)]
pub struct HeadSummary<'a, V> {
    /// Subtracted from keys that are quantised on the fly.
    pub key_mean: Option<&'a [V]>,
    /// See `topk::evictions`.
    pub evictions: Option<&'a [u32]>,
}

/// The kernel chosen for one of the two products.
#[derive(Clone, Copy)]
struct Product<V: Vector> {
    kernel: &'static Kernel,
    instruction: Instruction<V>,
    format: Format,
}

/// The kernel's products and dimensions for one problem.
#[derive(Clone, Copy)]
pub struct Prefill<'a, V: Vector> {
    problem: &'a AttentionProblem,
    qk: Product<V>,
    pv: Product<V>,
    /// The words of an encoded query or key, and the values of a row, padded to whole tiles.
    depth: usize,
    value_rows: usize,
    /// A panel trims a block to multiples of this.
    key_multiple: usize,
    /// The most rows in a task.
    task_rows: usize,
    /// What the exponential multiplies scores by: 1, except under [`FOLDED_SCALE`].
    folded_scale: f32,
    interleave_streams: bool,
}

/// Room for a few rows on their way through a transpose or a quantisation.
struct Staging<'a, V> {
    rows: &'a mut [V],
    quantizer: Quantizer<'a, V>,
}

struct Buffers<'a, V> {
    rows: Rows<'a, V>,
    block: Block<'a, V>,
    /// A panel's scores, which become its weights.
    scores: &'a mut [V],
    staging: Staging<'a, V>,
    prefetches: PrefetchQueue<'a>,
}

impl<'a, V: Vector> Prefill<'a, V> {
    const PANEL_ROWS: usize = V::TILE_WIDTH * V::LANES;

    pub fn new(problem: &'a AttentionProblem, features: Features, target: &Target) -> Result<Self> {
        let [q, k, v] = [problem.q, problem.k, problem.v].map(|input| input.values.dtype);
        let int8 = problem.precision == Precision::Int8;
        let product = |operands| {
            let kernel = target.kernels.candidates(Family::Prefill, operands, features)?.cheapest();
            let instruction = Instruction::new(kernel.microkernel, target.isa);
            Ok(Product { kernel, instruction, format: instruction.format() })
        };
        let qk = product(match (q, k) {
            _ if int8 || encode::multiplies_as_stored(problem) => Operands::Int8,
            (DType::Bf16, DType::Bf16) => Operands::Bf16,
            _ => Operands::Floats,
        })?;
        // Beside int8's error, rounding V to bf16 is nothing.
        let in_bf16 = [v, problem.out.dtype] == [DType::Bf16; 2];
        let pv = product(if in_bf16 || int8 { Operands::Bf16 } else { Operands::Floats })?;
        let depth = qk.format.words(problem.head_size).next_multiple_of(qk.kernel.tile.depth);
        let value_rows = problem.value_size.next_multiple_of(pv.kernel.tile.keys);
        let task_rows = (target.tuning.task_bytes / (4 * (depth + value_rows))).clamp(1, 512);
        let folds = qk.format == Format::Bf16
            && FOLDED_SCALE.supports(features)
            && (1e-9..1e9).contains(&problem.scale);
        Ok(Self {
            problem,
            qk,
            pv,
            depth,
            value_rows,
            key_multiple: qk.kernel.tile.keys.max(2 * pv.kernel.tile.depth),
            task_rows: task_rows.next_multiple_of(Self::PANEL_ROWS),
            folded_scale: if folds { problem.scale } else { 1.0 },
            interleave_streams: target.tuning.interleave_streams,
        })
    }

    pub fn name(&self) -> &'static CStr {
        self.qk.kernel.name
    }

    pub fn quantizes_keys(&self) -> bool {
        self.qk.format.is_integer() && self.problem.k.values.dtype != DType::I8
    }

    pub fn limits(&self) -> Limits {
        Limits {
            prefill_from: self.qk.kernel.min_rows.midpoint(self.pv.kernel.min_rows),
            panel_rows: Self::PANEL_ROWS,
            prefill_rows: self.task_rows,
        }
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
        catalogue::record_use(self.qk.kernel.name);
        if self.folded_scale != 1.0 {
            catalogue::record_use(FOLDED_SCALE.name);
        }
        let session = Session::begin([self.qk.instruction, self.pv.instruction]);
        let mut buffers = self.buffers(task.rows.len(), arena);
        buffers.rows.load(self, task, summary.key_mean, &mut buffers.staging);

        let blocks = self.blocks(task, &keys);
        for (nth, block) in blocks.clone().enumerate() {
            let (prefetches, mut later) = (&mut buffers.prefetches, blocks.clone().skip(nth + 1));
            prefetches.clear();
            if later.len() == 1 || blocks.len() == 1 {
                prefetches.rows(task, &self.problem.out);
            }
            if let Some(following) = later.next() {
                prefetches.keys_and_values(task, &keys.part(following));
            } else if let Some(next) = next {
                prefetches.rows(next, &self.problem.q.values);
                let keys = Keys::Span(next.keys.clone());
                prefetches.keys_and_values(
                    next,
                    &keys.part(self.blocks(next, &keys).next().unwrap_or_default()),
                );
            }
            self.attend_block(task, &keys.part(block), summary, &session, &mut buffers);
        }
        buffers.rows.write(self, task, output, &mut buffers.staging);
    }

    /// The blocks of `keys` that the task's rows see. They are counted from the first of `keys`,
    /// whether or not it is seen: a row's bits must not depend on its neighbours.
    fn blocks(
        &self,
        task: &Task,
        keys: &Keys,
    ) -> impl ExactSizeIterator<Item = Range<usize>> + Clone + use<V> {
        let seen =
            keys.numbers_in(task.sequence.visible.seen_by_any(task.sequence.tokens_of(&task.rows)));
        let end = seen.end.next_multiple_of(self.key_multiple);
        (seen.start / BLOCK..seen.end.div_ceil(BLOCK))
            .map(move |block| block * BLOCK..end.min((block + 1) * BLOCK))
    }

    fn buffers<'s>(&self, rows: usize, arena: &mut Arena<'s>) -> Buffers<'s, V> {
        let AttentionProblem { head_size, value_size, .. } = *self.problem;
        let longest = self.depth.max(2 * value_size.next_multiple_of(V::LANES)).max(BLOCK);
        Buffers {
            rows: Rows::new(self, rows, arena),
            block: Block::new(self, arena),
            prefetches: PrefetchQueue::new(rows, self.interleave_streams, arena),
            scores: arena.take(V::TILE_WIDTH * SCORE_STRIDE),
            staging: Staging {
                rows: arena.take(longest.next_multiple_of(V::LANES)),
                quantizer: Quantizer {
                    floats: arena.take(head_size.div_ceil(V::LANES)),
                    bytes: arena.take(head_size),
                },
            },
        }
    }

    fn attend_block(
        &self,
        task: &Task,
        keys: &Keys,
        summary: HeadSummary<V>,
        session: &Session,
        buffers: &mut Buffers<V>,
    ) {
        let (sequence, head) = (&task.sequence, task.heads.start);
        buffers.block.begin(self, task, keys, summary.evictions);
        let panels = task.rows.len().div_ceil(Self::PANEL_ROWS);
        let mut packed = false;
        for panel in 0..panels {
            let first_row = task.rows.start + panel * Self::PANEL_ROWS;
            let rows = first_row..(first_row + Self::PANEL_ROWS).min(task.rows.end);
            let micropanels =
                panel * V::TILE_WIDTH..panel * V::TILE_WIDTH + rows.len().div_ceil(V::LANES);
            let tokens = sequence.tokens_of(&rows);
            let Some((part, bounded)) = buffers.block.seen_by(self, tokens.clone()) else {
                continue;
            };
            let part_keys = &keys.part(part.clone());
            let coverage = match self.problem.mask {
                Some(_) => vectorized!(V, { mask::coverage(sequence, head, tokens, part_keys) }),
                None => Coverage::Full,
            };
            let outweighed = || {
                buffers.rows.states[micropanels.clone()].iter().all(|state| {
                    floats(&[state.row_max]).iter().all(|&row_max| row_max >= ABOVE_NEGLIGIBLE)
                })
            };
            if coverage == Coverage::Empty || coverage == Coverage::Negligible && outweighed() {
                continue;
            }
            if !std::mem::replace(&mut packed, true) {
                buffers.block.pack(self, task, keys, summary.key_mean, &mut buffers.staging);
            }

            let tile = Tile {
                task,
                micropanels,
                part,
                bounded,
                masked: (coverage != Coverage::Full).then_some(part_keys),
            };
            self.attend_tile(&tile, panels - panel, session, buffers);
        }
    }

    /// The main loop's body: scores, their softmax, and the values by those weights.
    fn attend_tile(
        &self,
        tile: &Tile,
        panels_left: usize,
        session: &Session,
        buffers: &mut Buffers<V>,
    ) {
        let Buffers { rows, block, scores, staging, prefetches } = buffers;
        let (micropanels, keys, stride) = (tile.micropanels.len(), tile.part.len(), SCORE_STRIDE);
        let started =
            std::mem::replace(&mut rows.started[tile.micropanels.start / V::TILE_WIDTH], 1) != 0;
        session.matmul(self.qk.instruction).multiply(
            Shape { micropanels, rows: keys, depth: self.depth, accumulate: false },
            block.keys_from(tile.part.start),
            rows.queries_from(tile.micropanels.start),
            Micropanels { vectors: scores, stride },
            prefetches.take(2 * panels_left),
        );
        for (micropanel, scores) in tile.micropanels.clone().zip(scores.chunks_mut(stride)) {
            let scores = &mut scores[..keys];
            let (state, outputs) = rows.micropanel(micropanel);
            scores::modify(self, tile, micropanel, state, block, scores, staging.rows);
            softmax::step(self, state, scores, if started { outputs } else { &mut [] });
        }
        session.matmul(self.pv.instruction).multiply(
            Shape {
                micropanels,
                rows: self.value_rows,
                depth: self.pv.format.words(keys),
                accumulate: started,
            },
            block.values_from(self, tile.part.start),
            Micropanels { vectors: scores, stride },
            rows.outputs_from(tile.micropanels.start),
            prefetches.take(2 * panels_left - 1),
        );
    }
}

/// One panel against part of one block.
struct Tile<'a> {
    task: &'a Task<'a>,
    /// The panel's micropanels, counted from the task's first.
    micropanels: Range<usize>,
    /// The keys, counted from the block's first. They may end in padding.
    part: Range<usize>,
    /// Causality, a window, top-k or padding hides some key from some row.
    bounded: bool,
    /// The part's keys, if the mask has something to add.
    masked: Option<&'a Keys<'a>>,
}
