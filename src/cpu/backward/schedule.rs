//! How a backward pass is shared among threads, without changing the order of any sum.
//!
//! A thread takes whole KV heads while there are enough. The others are cut into a grid of *cells*,
//! by rows and by keys, and run as a wavefront: a cell follows the one with the rows before its own
//! and the one with the keys after its own. A wave's cells so share no row and no key. In a long head
//! each band of rows cuts the keys that it sees evenly, so that causality and windows leave the cells
//! alike.
//!
//! An odd number of KV heads leaves one over. Its rows are in two *halves*, which sum dK and dV apart
//! and so need no waves between them.

use std::ops::Range;

use super::STRIP_ROWS;
use crate::cpu::prefill::BLOCK;
use crate::cpu::sequence::{Method, Sequence, Task};
use crate::cpu::topk::keys_without_top_k;
use crate::problem::{AttentionProblem, BackwardProblem};

/// Each cell loads its rows again, which costs over half as much as a block of keys does. So a cell
/// has this many blocks, if that leaves a column for each thread.
const BLOCKS_PER_CELL: usize = 4;

/// A chunk's rows share the cost of packing each block and of adding up its sums. Each row is kept
/// five times, as Q and dO in two layouts and as dQ, and every block reads them all from L2.
pub fn most_chunk_rows(problem: &AttentionProblem) -> usize {
    let row_bytes = 4 * (3 * problem.head_size + 2 * problem.value_size);
    ((800 << 10) / row_bytes).clamp(1, 512).next_multiple_of(STRIP_ROWS)
}

/// Fewer where a sequence would have too few chunks for threads to share. They change the bits, so
/// neither the thread count nor the rest of the batch has a say.
pub fn chunk_rows(sequence: &Sequence) -> usize {
    let eighth = sequence.rows() * sequence.problem.kv_heads / 8;
    eighth.max(2 * STRIP_ROWS).next_multiple_of(STRIP_ROWS).min(most_chunk_rows(sequence.problem))
}

/// The row before which a head has about half of its work.
fn middle_row(sequence: &Sequence) -> usize {
    const PARTS: usize = 32;
    let mut before = [0; PARTS + 1];
    for part in 0..PARTS {
        let token = sequence.tokens * (2 * part + 1) / (2 * PARTS);
        before[part + 1] = before[part] + sequence.visible.seen_by_any(token..token + 1).len() + 1;
    }
    let parts = before.partition_point(|&work| 2 * work < before[PARTS]);
    (sequence.rows() * parts / PARTS / STRIP_ROWS).max(1) * STRIP_ROWS
}

/// Some rows of a KV head, against some keys.
pub struct Cell<'a> {
    pub sequence: Sequence<'a>,
    pub head: usize,
    /// 0 if the head is not in halves.
    pub half: usize,
    /// Whole chunks, and whole blocks from the sequence's first visible key.
    pub rows: Range<usize>,
    pub keys: Range<usize>,
    /// Whether it is the first or the last of the cells that have its rows, or its keys. No half
    /// ends its keys.
    pub starts_rows: bool,
    pub ends_rows: bool,
    pub starts_keys: bool,
    pub ends_keys: bool,
}

impl<'a> Cell<'a> {
    /// The chunk that starts at a row, if the cell has it.
    #[inline(never)]
    pub fn chunk(&self, first: usize) -> Option<Task<'a>> {
        let Self { sequence, head, ref rows, .. } = *self;
        let top_k = sequence.keys().len() > keys_without_top_k(sequence.problem);
        rows.contains(&first).then(|| Task {
            sequence,
            heads: head..head + 1,
            rows: first..rows.end.min(first + chunk_rows(&sequence)),
            keys: self.keys.clone(),
            split: 0,
            splits: 1,
            takes_all_splits: false,
            method: Method { prefill: true, top_k },
            first_partial: 0,
        })
    }
}

/// Into how many parts a head's rows and keys are cut.
#[derive(Clone, Copy)]
pub struct Grid {
    pub bands: usize,
    pub columns: usize,
}

impl Grid {
    pub const WHOLE: Self = Self { bands: 1, columns: 1 };

    pub fn waves(&self) -> usize {
        self.bands + self.columns - 1
    }

    /// The bands that have a cell in a wave.
    pub fn bands_in(&self, wave: usize) -> Range<usize> {
        (wave + 1).saturating_sub(self.columns)..self.bands.min(wave + 1)
    }

    /// The keys of a band's column. No edge between columns falls as the rows rise, so a cell has
    /// only keys that the earlier bands have finished with.
    fn keys(&self, sequence: &Sequence, rows: &Range<usize>, column: usize) -> Range<usize> {
        let all = sequence.keys();
        // Few bands are sooner done if the first ones have empty cells.
        let seen = match self.bands >= 4 * self.columns {
            true => {
                let [first, last] = [rows.start, rows.end].map(|row| row / sequence.group);
                sequence.visible.seen_by_any(first..last + 1)
            }
            false => all.clone(),
        };
        let [low, high] = [seen.start, seen.end].map(|key| key.saturating_sub(all.start));
        let edge = |column: usize| match column {
            0 => all.start,
            _ if column == self.columns => all.end,
            _ => {
                let even = (low * (self.columns - column) + high * column) / self.columns;
                all.end.min(all.start + (even + BLOCK / 4) / BLOCK * BLOCK)
            }
        };
        edge(column)..edge(column + 1)
    }
}

/// The KV heads of all sequences, in *chains*. Heads that add to the same elements of the mask's
/// gradient form one, and run in turn. Any other head is a chain by itself.
#[derive(Clone, Copy)]
pub struct Chains<'a> {
    forward: &'a AttentionProblem<'a>,
    /// The sequences and the heads in each chain: one, or all.
    sequences: usize,
    heads: usize,
    can_cut: bool,
    pub can_halve: bool,
}

impl<'a> Chains<'a> {
    /// Top-k gathers its blocks from all of a head's keys, so no grid can cut it.
    pub fn new(problem: &'a BackwardProblem, has_top_k: bool) -> Self {
        let forward = &*problem.forward;
        let summed = |dim: usize| problem.grad_mask.is_some_and(|mask| mask.shape[dim] == 1);
        Self {
            forward,
            sequences: if summed(0) { forward.batch.size.max(1) } else { 1 },
            heads: if summed(1) { forward.kv_heads } else { 1 },
            can_cut: !(has_top_k || summed(3)),
            // Both halves would add to the biases' gradients.
            can_halve: forward.kv_heads % 2 == 1
                && forward.dynamic_mask.is_none()
                && problem.grad_mask.or(problem.grad_sinks).is_none(),
        }
    }

    pub fn count(&self) -> usize {
        self.forward.batch.size * self.forward.kv_heads / self.links()
    }

    /// The heads in each chain.
    pub fn links(&self) -> usize {
        self.sequences * self.heads
    }

    /// A sequence, and one of its KV heads.
    fn link(&self, chain: usize, link: usize) -> (Sequence<'a>, usize) {
        let per_sequence = self.forward.kv_heads / self.heads;
        let sequence = chain / per_sequence * self.sequences + link / self.heads;
        (
            Sequence::new(self.forward, sequence),
            chain % per_sequence * self.heads + link % self.heads,
        )
    }

    /// 1 or 2. That changes the bits, so as with the chunks, only the sequence has a say.
    pub fn halves(&self, chain: usize) -> usize {
        let (sequence, head) = self.link(chain, 0);
        let is_left_over = self.can_halve && head + 1 == self.forward.kv_heads;
        1 + usize::from(is_left_over && sequence.rows() >= 4 * STRIP_ROWS)
    }

    /// The pairs of a row and a key in a chain, before causality and masks.
    pub fn pairs(&self, chain: usize) -> usize {
        let sequences = (0..self.links()).map(|link| self.link(chain, link).0);
        sequences.fold(0, |sum: usize, sequence| {
            sum.saturating_add(sequence.rows().saturating_mul(sequence.keys().len()))
        })
    }

    /// Lists the chains in `order`, and returns how many at its start a thread takes whole. The rest
    /// would leave threads idle: they are the remainder, or far longer than the others.
    pub fn sort(&self, workers: usize, order: &mut [usize]) -> usize {
        let total = (0..order.len()).map(|chain| self.pairs(chain) as f32).sum::<f32>();
        let long = (total / (4 * workers) as f32).max(1.5 * total / order.len() as f32);
        let (cuts, mut whole, mut cut) = (self.can_cut && workers > 1, 0, order.len());
        for chain in 0..order.len() {
            if cuts && self.pairs(chain) as f32 > long {
                cut -= 1;
                order[cut] = chain;
            } else {
                order[whole] = chain;
                whole += 1;
            }
        }
        if cuts { whole - whole % workers } else { whole }
    }

    /// A grid for one link of each of these chains, fine enough to fill most of its waves.
    pub fn grid(&self, chains: &[usize], link: usize, workers: usize) -> Grid {
        let halves = chains.iter().map(|&chain| self.halves(chain)).sum();
        let (per_chain, mut grid) = (workers.div_ceil(halves), Grid::WHOLE);
        for &chain in chains {
            let (sequence, _) = self.link(chain, link);
            let blocks = sequence.keys().len().div_ceil(BLOCK);
            let bands = sequence.rows().div_ceil(chunk_rows(&sequence) * self.halves(chain));
            // Over one head's halves or its many bands, a cell for each thread keeps them all busy.
            let is_even = chains.len() == 1 && (per_chain == 1 || bands > 4 * per_chain);
            let most = if is_even { 1 } else { 16 };
            let cells = (blocks / BLOCKS_PER_CELL / per_chain).clamp(1, most);
            grid.bands = grid.bands.max(bands);
            grid.columns = grid.columns.max((cells * per_chain).min(blocks));
        }
        if grid.bands.min(grid.columns) == 1 { Grid::WHOLE } else { grid }
    }

    /// The cell that a band has in a wave.
    #[inline(never)]
    pub fn cell(
        &self,
        [chain, link, half]: [usize; 3],
        grid: Grid,
        band: usize,
        wave: usize,
    ) -> Cell<'a> {
        let (sequence, head) = self.link(chain, link);
        let column = grid.columns - 1 - (wave - band);
        let unit = chunk_rows(&sequence);
        let is_whole = self.halves(chain) == 1;
        let middle = if is_whole { sequence.rows() } else { middle_row(&sequence) };
        let own = if half == 0 { 0..middle } else { middle..sequence.rows() };
        let row = |band: usize| {
            own.end.min(own.start + own.len().div_ceil(unit) * band / grid.bands * unit)
        };
        let rows = row(band)..row(band + 1);
        Cell {
            sequence,
            head,
            half,
            keys: grid.keys(&sequence, &rows, column),
            rows,
            starts_rows: column + 1 == grid.columns,
            ends_rows: column == 0,
            starts_keys: band == 0,
            ends_keys: is_whole && band + 1 == grid.bands,
        }
    }
}
