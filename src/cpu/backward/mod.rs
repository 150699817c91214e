//! The backward kernel.
//!
//! It recomputes each tile's logits as prefill does, with rows in the lanes, and takes five products
//! at f32's accuracy:
//!
//! ```text
//! S = Q·Kᵀ      P  = exp(score_modifiers(S) - lse)      dV += Pᵀ·dO
//! dP = dO·Vᵀ    dS = P ∘ (dP - delta)                   dK += dSᵀ·Q      dQ += dS·K
//! ```
//!
//! A KV head's rows are cut into *chunks*, and its keys into blocks. dQ adds up the blocks from last
//! to first, and dK and dV the chunks from first to last, however `schedule` shares them out.
//!
//! On AMX, a chunk takes a second *pass*, on FMA, for any rows that `underflow` sets aside.
//!
//! Only `vectors` and `logits` know the vector type, and only `products` and `split` the microkernel.
//! The rest runs once for a tile or a row, and one copy of it serves every instruction set.

mod driver;
mod logits;
mod mainloop;
mod output;
mod prefetch;
mod products;
mod rows;
mod runs;
mod schedule;
mod softmax;
#[cfg(target_arch = "x86_64")]
mod split;
mod tile;
mod underflow;
mod vectors;

pub use driver::Driver;

use super::Target;
use super::catalogue::{self, Family, Kernel, Operands};
use super::keys::Keys;
use super::microkernels::Microkernel;
use super::prefill::{BLOCK, fills_tiles, is_worth_splitting};
use super::sequence::Sequence;
use super::topk::{Selection, Selector, keys_without_top_k};
use crate::arena::Arena;
use crate::error::Result;
use crate::problem::BackwardProblem;
use crate::simd::Vector;

use logits::{Lend, Logits};
use mainloop::{Chunk, blocks};
use output::CellOutput;
use prefetch::Prefetches;
use products::{InF32, Products};
use runs::Runs;
use schedule::Cell;
use softmax::RowTerms;
use vectors::Vectors;

/// The rows that one product sums into dK or dV: whole panels, for every vector type.
const STRIP_ROWS: usize = 64;
/// The rows that are read together: the steps of one of AMX's tiles.
const STAGED_ROWS: usize = 32;

/// The kernel's code for one vector type.
#[derive(Clone, Copy)]
pub struct Instance {
    vectors: &'static dyn Vectors,
    lend_logits: Lend,
}

impl Instance {
    pub fn new<V: Vector>() -> Self {
        Self { vectors: &vectors::Of::<V>::VECTORS, lend_logits: logits::lend::<V> }
    }
}

/// The kernel's dimensions for one problem.
#[derive(Clone, Copy)]
struct Backward<'a> {
    problem: &'a BackwardProblem<'a>,
    target: Target,
    kernel: &'static Kernel,
    /// The kernel on FMA, for heads too short to pay for splitting their operands, and for rows too
    /// near 0.
    unsplit: &'static Kernel,
    vectors: &'static dyn Vectors,
    lend_logits: Lend,
    lanes: usize,
    panel_rows: usize,
    /// The most that any sequence has.
    chunk_rows: usize,
    /// The vectors of a query or key, and of a value.
    key_vectors: usize,
    value_vectors: usize,
    /// dQ's channels, padded to whole tiles and vectors.
    channels: usize,
    /// The most keys that top-k selects among in one sequence.
    top_k_keys: usize,
}

/// A cell's part of the running sums of its head.
struct Sums<'a> {
    terms: &'a mut [RowTerms],
    /// Micropanels.
    grad_q: &'a mut [f32],
    /// For each key: dK, and then dV.
    grad_kv: &'a mut [f32],
    /// For each query head of the group. Empty unless they are wanted and the cell starts its rows.
    grad_sinks: &'a mut [f64],
}

struct Buffers<'a> {
    /// A block's dK and dV: a run for each vector of channels, with that of every key.
    sums: Runs<'a>,
    /// A panel's S, which becomes its logits and then P, and its dP, which becomes dS.
    scores: [Runs<'a>; 2],
    /// dS and P of [`STRIP_ROWS`] rows, with a run for each key, as the f32 microkernel
    /// broadcasts them for dK and dV.
    strip: Option<[Runs<'a>; 2]>,
    /// A micropanel's slopes of softcap, and its factors of dropout.
    slopes: Runs<'a>,
    factors: Runs<'a>,
    /// Rows on their way in or out.
    staging: [Runs<'a>; 2],
    prefetches: Prefetches<'a>,
}

/// A thread at work on a cell.
struct Worker<'a, 's> {
    backward: &'a Backward<'a>,
    cell: &'a Cell<'a>,
    output: CellOutput<'a>,
    logits: &'a mut dyn Logits,
    products: &'a mut dyn Products,
    buffers: &'a mut Buffers<'s>,
}

impl<'a> Backward<'a> {
    fn new(problem: &'a BackwardProblem, target: Target, instance: Instance) -> Result<Self> {
        let (forward, Instance { vectors, lend_logits }) = (&*problem.forward, instance);
        let kernels =
            target.kernels.candidates(Family::Backward, Operands::Floats, forward.features())?;
        catalogue::check_top_k_in_prefill(forward)?;
        let keys = (0..forward.batch.size).map(|index| Sequence::new(forward, index).keys().len());
        let lanes = vectors.lanes();
        let unsplit = kernels.without(Microkernel::AmxF32).cheapest();
        let kernel = if fills_tiles(forward) { kernels.cheapest() } else { unsplit };
        Ok(Self {
            problem,
            target,
            kernel,
            unsplit,
            vectors,
            lend_logits,
            lanes,
            panel_rows: vectors.tile_width() * lanes,
            chunk_rows: schedule::most_chunk_rows(forward),
            key_vectors: forward.head_size.div_ceil(lanes),
            value_vectors: forward.value_size.div_ceil(lanes),
            channels: forward.head_size.next_multiple_of(kernel.tile.keys.max(lanes)),
            top_k_keys: keys.max().filter(|&keys| keys > keys_without_top_k(forward)).unwrap_or(0),
        })
    }

    /// The kernel as a sequence gets it.
    fn for_sequence(&self, sequence: &Sequence) -> Self {
        let splits = is_worth_splitting(sequence.rows(), sequence.keys().len());
        if splits { *self } else { self.on_fma() }
    }

    fn on_fma(&self) -> Self {
        Self { kernel: self.unsplit, ..*self }
    }

    fn splits(&self) -> bool {
        cfg!(target_arch = "x86_64") && self.kernel.microkernel == Microkernel::AmxF32
    }

    /// The floats that [`Sums`] has for each micropanel's dQ, and for each key.
    fn sums_per_micropanel(&self) -> usize {
        Runs::floats_per_run(self.channels, self.lanes)
    }

    fn sums_per_key(&self) -> usize {
        (self.key_vectors + self.value_vectors) * self.lanes
    }

    fn worker_bytes(&self) -> Result<usize> {
        let mut most = 0;
        for backward in [*self, self.on_fma()] {
            let mut outcome = Ok(());
            most = most.max(Arena::measure(|arena| {
                backward.top_k_buffers(arena);
                backward.buffers(arena);
                outcome = backward.with_parts(arena, &mut |_, _| {});
            }));
            outcome?;
        }
        Ok(most)
    }

    /// Top-k's summary of a head, and its selector's memory.
    fn top_k_buffers<'s>(&self, arena: &mut Arena<'s>) -> (&'s mut [u32], &'s mut [u8]) {
        let selector_bytes = Arena::measure(|arena| self.selector(arena));
        (arena.take(self.top_k_keys), arena.take(selector_bytes))
    }

    #[inline(never)]
    fn buffers<'s>(&self, arena: &mut Arena<'s>) -> Buffers<'s> {
        let (lanes, width) = (self.lanes, self.panel_rows / self.lanes);
        Buffers {
            sums: Runs::new(self.key_vectors + self.value_vectors, BLOCK, lanes, arena),
            scores: [(); 2].map(|()| Runs::new(width, BLOCK, lanes, arena)),
            strip: (self.kernel.microkernel == Microkernel::Fma)
                .then(|| [(); 2].map(|()| Runs::new(BLOCK, STRIP_ROWS / lanes, lanes, arena))),
            slopes: Runs::new(1, BLOCK, lanes, arena),
            factors: Runs::new(1, BLOCK, lanes, arena),
            staging: [self.key_vectors.max(self.value_vectors); 2]
                .map(|len| Runs::new(STAGED_ROWS, len, lanes, arena)),
            prefetches: Prefetches::new(self.chunk_rows, arena),
        }
    }

    /// Calls `body` with the parts of a worker whose types depend on the instruction set.
    #[inline(never)]
    fn with_parts(
        &self,
        arena: &mut Arena,
        body: &mut dyn FnMut(&mut dyn Logits, &mut dyn Products),
    ) -> Result<()> {
        let products: &mut dyn Products = match self.kernel.microkernel {
            #[cfg(target_arch = "x86_64")]
            Microkernel::AmxF32 => {
                let amx = crate::simd::amx::Amx::detect(self.target.isa).expect("its path has it");
                &mut split::Split::new(self, amx, arena)
            }
            Microkernel::Fma => &mut InF32::new(self, arena),
            _ => unreachable!("the catalogue has no other backward kernel"),
        };
        let (forward, sizes) = (&self.problem.forward, [self.chunk_rows, self.kernel.tile.keys]);
        (self.lend_logits)(forward, &self.target, sizes, arena, &mut |logits| {
            body(logits, products)
        })
    }

    #[inline(never)]
    fn selector<'s>(&self, arena: &mut Arena<'s>) -> Selector<'s> {
        Selector::new(&self.problem.forward, self.top_k_keys, self.chunk_rows, arena)
    }

    /// Calls `body` with a worker on this kernel, in memory from `arena`.
    #[inline(never)]
    fn with_worker(
        &self,
        cell: &Cell,
        output: &mut CellOutput,
        mut arena: Arena,
        body: &mut dyn FnMut(&mut Worker),
    ) {
        catalogue::record_use(self.kernel.name);
        let buffers = &mut self.buffers(&mut arena);
        let outcome = self.with_parts(&mut arena, &mut |logits, products| {
            let output = output.reborrow();
            body(&mut Worker { backward: self, cell, output, logits, products, buffers });
        });
        outcome.expect("prefill took this problem when the scratch was measured");
    }

    /// Adds a cell's tiles to the sums, and writes the gradients that the cell completes.
    fn run(
        &self,
        cell @ &Cell { sequence, head, .. }: &Cell,
        next: Option<&Cell>,
        sums: Sums,
        mut output: CellOutput,
        memory: &mut [u8],
    ) {
        let arena = &mut Arena::new(memory);
        let (summary, selector) = self.top_k_buffers(arena);
        let top_k = sequence.keys().len() > keys_without_top_k(sequence.problem);
        let summary = &mut summary[..if top_k { sequence.keys().len() } else { 0 }];
        if top_k {
            self.selector(&mut Arena::new(selector)).summarize(&sequence, head, summary);
        }
        if cell.starts_keys {
            sums.grad_kv.fill(0.0);
        }
        if cell.starts_rows {
            sums.grad_q.fill(0.0);
        }
        let (rows, lanes) = (schedule::chunk_rows(&sequence), self.lanes);
        let grad_q = sums.grad_q.chunks_mut(rows / lanes * self.sums_per_micropanel());
        let tasks = cell.rows.clone().step_by(rows).filter_map(|first| cell.chunk(first));
        for (task, (terms, grad_q)) in tasks.zip(sums.terms.chunks_mut(rows).zip(grad_q)) {
            let next = cell.chunk(task.rows.end).or_else(|| next?.chunk(next?.rows.start));
            let next = next.map(|next| {
                let keys = Keys::Span(next.sequence.keys());
                let first = blocks(&next, &keys, next.keys.clone()).next();
                (next, keys.part(first.unwrap_or_default()))
            });
            let (task, next) = (&task, next.as_ref());
            for (pass, backward) in [*self, self.on_fma()].iter().enumerate() {
                backward.with_worker(cell, &mut output, arena.rest(), &mut |worker| {
                    let (keys, selection) = if top_k {
                        let selector = self.selector(&mut Arena::new(selector));
                        let (kept, selection) = worker.logits.select(selector, task, summary);
                        (Keys::List(kept), selection)
                    } else {
                        (Keys::Span(sequence.keys()), Selection::All)
                    };
                    let grad_q = Runs::over(grad_q, self.channels, lanes);
                    let chunk =
                        &mut Chunk { task, next, keys, selection, terms, grad_q, is_loaded: false };
                    if cell.starts_rows {
                        if pass == 0 {
                            worker.find_terms(chunk);
                        }
                        worker.finish_terms(chunk, sums.grad_sinks);
                    }
                    worker.mainloop(chunk, sums.grad_kv);
                    if cell.ends_rows {
                        worker.write_grad_q(chunk);
                    }
                });
                if pass == 0 && !terms.iter().any(RowTerms::is_in_other_pass) {
                    break;
                }
                terms.iter_mut().for_each(RowTerms::switch_pass);
            }
        }
        if cell.ends_keys {
            output.write_keys(sums.grad_kv, self.sums_per_key(), self.key_vectors * lanes);
        }
    }
}
