//! Decode's main loop: for each block of keys, Q·K for all the task's heads, the softmax and P·V.

use super::offsets::KvBlock;
use super::scores::KeysInLanes;
use super::{BLOCK, Buffers, Decode, MAX_ROWS, non_finite};
use crate::cpu::catalogue::{self, INTERLEAVED_STREAMS};
use crate::cpu::epilogue::TaskOutput;
use crate::cpu::keys::Keys;
use crate::cpu::mask::{self, Coverage};
use crate::cpu::modifiers;
use crate::cpu::pass::Pass;
use crate::cpu::sequence::Task;
use crate::cpu::softmax::carry_interval;
use crate::dtype::DType;
use crate::simd::{Vector, non_finite_lanes, vectorized};

/// Blocks between carries in f32: up to 64 steps, each of which rounds the outputs once.
const BLOCKS_PER_CARRY: usize = 4;

/// What a block needs beyond the plain products and softmax.
#[derive(Clone, Copy)]
struct BlockMode {
    /// The mask has something to add.
    masked: bool,
    /// Causality or a window hides some key from some row.
    bounded: bool,
    pass: Pass,
}

impl<V: Vector> Decode<'_, V> {
    /// Computes and writes one split. It `resumes` if this thread has just read the keys before.
    pub(super) fn attend(
        &self,
        task: &Task,
        (split, resumes): (usize, bool),
        keys: Keys,
        output: &mut TaskOutput<V>,
        buffers: &mut Buffers<V>,
    ) {
        const { assert!(MAX_ROWS < u64::BITS as usize) };
        let mut unwritten = (1 << (task.heads.len() * task.rows.len())) - 1;
        let mut pass = Pass::Fast;
        while unwritten != 0 {
            let hid_floats = self.mainloop(task, &keys, resumes, pass, buffers);
            unwritten = self.write(task, split, pass, unwritten, output, buffers);
            pass = pass.next(hid_floats);
        }
    }

    /// Returns whether a block hid values that could be infinite or NaN from some row.
    fn mainloop(
        &self,
        task: &Task,
        keys: &Keys,
        resumes: bool,
        pass: Pass,
        buffers: &mut Buffers<V>,
    ) -> bool {
        buffers.recent.clear();
        let interval = carry_interval(self.problem.out.dtype, BLOCKS_PER_CARRY);
        let (mut blocks, mut hid_floats) = (0usize, false);
        let seen_by_all = task.sequence.visible.seen_by_all(task.sequence.tokens_of(&task.rows));
        // Short caches are read several heads to a task, which makes streams enough.
        let long = keys.len() > BLOCK;

        for first in (0..keys.len()).step_by(BLOCK) {
            let block = &keys.part(first..first + BLOCK);
            // A task has several heads only where they share the mask.
            let tokens = task.sequence.tokens_of(&task.rows);
            let coverage = mask::coverage_in::<V>(&task.sequence, task.heads.start, tokens, block);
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
                cold: blocks == 0 && !resumes,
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
                buffers.values.finish_weights(scores);
            }
        })
    }

    /// Writes those of the `unwritten` rows, a bit each, that need no further pass. Returns the
    /// rest.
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
