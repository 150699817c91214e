//! Prefill's main loop: for each block of keys, for each panel of rows, Q·K, the softmax and P·V.

use std::ops::Range;

use super::block::Values;
use super::{BLOCK, Buffers, HeadSummary, Prefill, SCORE_STRIDE, non_finite, scores, softmax};
use crate::cpu::dropout;
use crate::cpu::keys::Keys;
use crate::cpu::mask::{self, ABOVE_NEGLIGIBLE};
use crate::cpu::microkernels::matmul::{Micropanels, Session};
use crate::cpu::pass::Pass;
use crate::cpu::sequence::Task;
use crate::simd::{Vector, floats};

/// One run of the main loop over a task's keys.
#[derive(Clone, Copy)]
pub(super) struct Run<'a, V> {
    pub task: &'a Task<'a>,
    pub summary: HeadSummary<'a, V>,
    pub session: &'a Session,
    pub pass: Pass,
}

/// One panel against part of one block.
pub struct Tile<'a> {
    pub task: &'a Task<'a>,
    /// The panel's micropanels, counted from the task's first.
    pub micropanels: Range<usize>,
    /// The keys, counted from the block's first. They may end in padding.
    pub part: Range<usize>,
    /// Causality, a window, top-k or padding hides some key from some row.
    pub bounded: bool,
    /// The part's keys, if the mask has something to add.
    pub masked: Option<&'a Keys<'a>>,
}

impl Tile<'_> {
    fn may_hide(&self) -> bool {
        self.bounded || self.masked.is_some()
    }
}

impl<V: Vector> Prefill<'_, V> {
    /// Returns whether some tile hid keys from some of its rows.
    pub(super) fn mainloop(
        &self,
        run: Run<V>,
        next: Option<&Task>,
        keys: &Keys,
        buffers: &mut Buffers<V>,
    ) -> bool {
        let (task, mut hid_values) = (run.task, false);
        let blocks = self.blocks(task, keys);
        for (nth, block) in blocks.clone().enumerate() {
            let (prefetches, mut later) = (&mut buffers.prefetches, blocks.clone().skip(nth + 1));
            prefetches.clear();
            if later.len() == 1 || blocks.len() == 1 {
                prefetches.rows(task, task.rows.clone(), &self.problem.out);
            }
            if let Some(following) = later.next() {
                let following = &keys.part(following);
                prefetches.keys_and_values(task, following);
                prefetches.mask(task, following);
            } else if let Some(next) = next {
                prefetches.rows(next, next.rows.clone(), &self.problem.q.values);
                let keys = Keys::Span(next.keys.clone());
                prefetches.keys_and_values(
                    next,
                    &keys.part(self.blocks(next, &keys).next().unwrap_or_default()),
                );
            }
            hid_values |= self.attend_block(run, &keys.part(block), buffers);
        }
        hid_values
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

    /// Returns what [`Self::mainloop`] does.
    fn attend_block(&self, run: Run<V>, keys: &Keys, buffers: &mut Buffers<V>) -> bool {
        let Run { task, summary, .. } = run;
        let (sequence, head) = (&task.sequence, task.heads.start);
        buffers.block.begin(self, task, keys, summary.selection);
        let panels = task.rows.len().div_ceil(Self::PANEL_ROWS);
        let (mut packed, mut hid_values) = (false, false);
        for panel in 0..panels {
            let first_row = task.rows.start + panel * Self::PANEL_ROWS;
            let rows = first_row..(first_row + Self::PANEL_ROWS).min(task.rows.end);
            let micropanels =
                panel * V::TILE_WIDTH..panel * V::TILE_WIDTH + rows.len().div_ceil(V::LANES);
            let tokens = sequence.tokens_of(&rows);
            let Some((part, bounded)) = buffers.block.seen_by(self, tokens.clone()) else {
                continue;
            };
            let coverage =
                |part| mask::coverage_in::<V>(sequence, head, tokens.clone(), &keys.part(part));
            let outweighed = || {
                buffers.rows.states[micropanels.clone()].iter().all(|state| {
                    floats(&[state.row_max]).iter().all(|&row_max| row_max >= ABOVE_NEGLIGIBLE)
                })
            };
            let shown = mask::shown_part(part, self.key_multiple, &coverage, &outweighed);
            let Some((part, masked)) = shown else { continue };
            let part_keys = &keys.part(part.clone());
            if !std::mem::replace(&mut packed, true) {
                buffers.block.pack(self, task, keys, summary.directions, &mut buffers.staging);
                buffers.products.begin_block();
            }

            let tile =
                Tile { task, micropanels, part, bounded, masked: masked.then_some(part_keys) };
            let tiles = buffers.rows.tiles[panel] as usize;
            if tiles > 0 && tiles & (self.carry_interval - 1) == 0 {
                buffers.rows.carry(self, tile.micropanels.clone(), tiles == self.carry_interval);
            }
            self.attend_tile(run, &tile, part_keys, panels - panel, buffers);
            buffers.rows.tiles[panel] += 1;
            hid_values |= tile.may_hide();
        }
        hid_values
    }

    /// The main loop's body: scores, their softmax, and the values by those weights.
    fn attend_tile(
        &self,
        run: Run<V>,
        tile: &Tile,
        positions: &Keys,
        panels_left: usize,
        buffers: &mut Buffers<V>,
    ) {
        let Buffers { rows, block, products, scores, visible, counts, staging, prefetches } =
            buffers;
        let (kernel, keys, stride) = ((self, run.session), tile.part.len(), SCORE_STRIDE);
        let started = rows.tiles[tile.micropanels.start / V::TILE_WIDTH] > 0;
        let careful = run.pass != Pass::Fast && tile.may_hide() && block.separate_non_finite(self);
        products.scores(kernel, (tile, block), rows, scores, prefetches.take(2 * panels_left));
        for (nth, micropanel) in tile.micropanels.clone().enumerate() {
            let scores = &mut scores[nth * stride..][..keys];
            let (state, outputs) = rows.micropanel(micropanel);
            scores::modify(self, tile, micropanel, state, block, scores, staging.rows);
            if careful {
                non_finite::mark_visible(self.pv.format, scores, &mut visible[nth * stride..]);
            }
            softmax::step(
                self,
                state,
                scores,
                if started { outputs } else { &mut [] },
                run.pass.unit(),
            );
            if let Some(dropout) = &self.problem.dropout {
                dropout::apply(dropout, tile.task, micropanel, positions, scores);
            }
        }
        products.outputs(
            kernel,
            (tile, block),
            (scores, if careful { Values::Finite } else { Values::Packed }),
            (rows.outputs_from(tile.micropanels.start), started),
            prefetches.take(2 * panels_left - 1),
        );
        if careful {
            let to = Micropanels { vectors: &mut **counts, stride: self.value_rows };
            products.outputs(kernel, (tile, block), (visible, Values::Codes), (to, false), &[]);
            for (micropanel, counts) in tile.micropanels.clone().zip(counts.chunks(self.value_rows))
            {
                non_finite::add_counted(counts, rows.micropanel(micropanel).1);
            }
        }
    }
}
