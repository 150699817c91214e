//! A task's rows, transposed into micropanels: the way in for queries and the way out for results.

use std::f32::consts::LOG2_E;
use std::ops::Range;
use std::slice::from_mut;

use bytemuck::{Pod, Zeroable};

use super::{HeadSummary, Prefill, Staging};
use crate::arena::Arena;
use crate::cpu::encode;
use crate::cpu::epilogue::TaskOutput;
use crate::cpu::microkernels::matmul::Micropanels;
use crate::cpu::pass::Pass;
use crate::cpu::sequence::Task;
use crate::cpu::smoothing::{self, DIRECTIONS};
use crate::cpu::softmax::{SoftmaxState, carry, end_carry};
use crate::cpu::topk::Selection;
use crate::dtype::DType;
use crate::problem::AttentionProblem;
use crate::simd::{Vector, floats, floats_mut, math, non_finite_lanes, transpose, vectorized};

/// What a micropanel knows of its rows, a lane each.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct State<V> {
    /// The running [`SoftmaxState`].
    pub row_max: V,
    pub sum: V,
    /// That state at the last carry, for the second level of the accumulation.
    total_max: V,
    total_sum: V,
    /// The row's token, counted from the task's first.
    pub token: V,
    /// The row's threshold, under [`Selection::Thresholds`].
    pub threshold: V,
    /// The queries' [`encode::Affine`].
    pub query_scale: V,
    pub query_zero: V,
    pub query_sum: V,
    /// The queries' scaled products with the directions of K's smoothing.
    pub along_directions: [V; DIRECTIONS],
}

// SAFETY: fields of one `Pod` type, so there is no padding.
unsafe impl<V: Pod> Pod for State<V> {}

/// For each micropanel of a task on AMX, a bit for each row.
pub type RowSet = [u32; 64];

pub struct Rows<'a, V> {
    pub states: &'a mut [State<V>],
    /// For each panel, the tiles that it has had. Before the first, its outputs are arbitrary.
    pub tiles: &'a mut [u32],
    /// For each micropanel, a bit for each row that is still to be written.
    unwritten: &'a mut [u32],
    queries: &'a mut [V],
    query_stride: usize,
    outputs: &'a mut [V],
    /// The second level of `outputs`.
    totals: &'a mut [V],
    output_stride: usize,
}

impl<'a, V: Vector> Rows<'a, V> {
    pub fn new(prefill: &Prefill<V>, rows: usize, arena: &mut Arena<'a>) -> Self {
        let micropanels = rows.div_ceil(V::LANES);
        let stride = |len: usize| len.next_multiple_of(V::LANES) + 1;
        let (query_stride, output_stride) = (stride(prefill.depth), stride(prefill.value_rows));
        Self {
            states: arena.take(micropanels),
            unwritten: arena.take(micropanels),
            totals: arena.take(micropanels * output_stride),
            tiles: arena.take(micropanels.div_ceil(V::TILE_WIDTH)),
            queries: arena.take(micropanels * query_stride),
            query_stride,
            outputs: arena.take(micropanels * output_stride),
            output_stride,
        }
    }

    pub fn queries_from(&self, micropanel: usize) -> Micropanels<&[V]> {
        Micropanels {
            vectors: &self.queries[micropanel * self.query_stride..],
            stride: self.query_stride,
        }
    }

    pub fn outputs_from(&mut self, micropanel: usize) -> Micropanels<&mut [V]> {
        Micropanels {
            vectors: &mut self.outputs[micropanel * self.output_stride..],
            stride: self.output_stride,
        }
    }

    pub fn micropanel(&mut self, micropanel: usize) -> (&mut State<V>, &mut [V]) {
        (
            &mut self.states[micropanel],
            &mut self.outputs[micropanel * self.output_stride..][..self.output_stride - 1],
        )
    }

    /// Encodes and transposes the task's queries.
    pub(super) fn load(
        &mut self,
        prefill: &Prefill<V>,
        task: &Task,
        summary: HeadSummary<V>,
        staging: &mut Staging<V>,
    ) {
        vectorized!(V, {
            let (problem, sequence, format) = (prefill.problem, &task.sequence, prefill.qk.format);
            let (vectors, first_token) =
                (prefill.depth.div_ceil(V::LANES), sequence.tokens_of(&task.rows).start);
            let quantizes = format.is_integer() && problem.q.values.dtype != DType::I8;
            let (mut rows, mut row) =
                (sequence.rows_at(task.heads.start, task.rows.clone()), Default::default());
            self.unwritten.fill(u32::MAX);
            for (state, queries) in
                self.states.iter_mut().zip(self.queries.chunks_mut(self.query_stride))
            {
                *state = State::zeroed();
                for (lane, words) in staging.rows.chunks_mut(vectors).take(V::LANES).enumerate() {
                    // Spare lanes repeat the last row, so they never decide anything alone.
                    row = rows.next().unwrap_or(row);
                    let (token, at) = row;
                    *lane_of(&mut state.token, lane) = (token - first_token) as f32;
                    if quantizes || prefill.quantizes_keys() {
                        encode::real_values(
                            &problem.q,
                            at,
                            problem.scale,
                            staging.quantizer.row(lane),
                        );
                    }
                    if !quantizes {
                        let affine = encode::query(format, &problem.q, at, problem.scale, words);
                        *lane_of(&mut state.query_scale, lane) = affine.scale;
                        *lane_of(&mut state.query_zero, lane) = affine.zero;
                        *lane_of(&mut state.query_sum, lane) = affine.sum;
                    }
                }
                if quantizes || prefill.quantizes_keys() {
                    let channels = staging.quantizer.transpose();
                    if prefill.quantizes_keys() {
                        state.along_directions =
                            smoothing::components(channels, summary.directions);
                    }
                }
                if quantizes {
                    let ((words, scale, sum), offset) =
                        (staging.quantizer.quantize(format), format.query_offset());
                    (state.query_scale, state.query_sum) = (scale, sum);
                    state.query_zero = V::splat(offset.into());
                    for (query, word) in queries.iter_mut().zip(words) {
                        *query = word.map_bits(|bytes| bytes ^ u32::from_ne_bytes([offset; 4]));
                    }
                } else {
                    for (column, square) in queries.chunks_exact_mut(V::LANES).enumerate() {
                        transpose(
                            |lane| staging.rows[lane * vectors + column],
                            |i, vector| square[i] = vector,
                        );
                    }
                }
            }
            if let Selection::Thresholds { of_rows, .. } = summary.selection {
                for row in 0..self.states.len() * V::LANES {
                    let threshold = &mut self.states[row / V::LANES].threshold;
                    *lane_of(threshold, row % V::LANES) = of_rows[row.min(task.rows.len() - 1)];
                }
            }
        })
    }

    /// The rows, if any, for which AMX may have flushed planes that matter: those of a tiny query, of
    /// the tiny keys that a huge query brings to size, or of the values behind a tiny output.
    pub(super) fn near_underflow(&self, problem: &AttentionProblem) -> Option<RowSet> {
        const LIMIT: f32 = 1e28;
        vectorized!(V, {
            let (mut rows, zero) = ([0; _], V::zero());
            let (small, large) = (V::splat(1.0 / LIMIT), V::splat(LIMIT));
            for (nth, state) in self.states.iter().enumerate() {
                let (mut extreme, mut largest) = (0, zero);
                for &query in &self.queries[nth * self.query_stride..][..problem.head_size] {
                    let size = query.max(zero - query);
                    extreme |= zero.lanes_below(size) & size.lanes_below(small);
                    extreme |= large.lanes_below(size);
                }
                for &output in &self.outputs[nth * self.output_stride..][..problem.value_size] {
                    largest = largest.max(output.max(zero - output));
                }
                // A row that has seen no key has arbitrary outputs, and a sum of 0.
                let tiny = zero.lanes_below(largest) & (largest * large).lanes_below(state.sum);
                rows[nth] = extreme | tiny;
            }
            rows.iter().any(|&bits| bits != 0).then_some(rows)
        })
    }

    pub(super) fn write_only(&mut self, rows: &RowSet) {
        self.unwritten.copy_from_slice(&rows[..self.states.len()]);
    }

    /// Starts the rows' softmax afresh.
    pub fn clear(&mut self) {
        vectorized!(V, {
            self.tiles.fill(0);
            for state in self.states.iter_mut() {
                (state.row_max, state.sum) = (V::splat(SoftmaxState::NONE.row_max), V::zero());
            }
        })
    }

    /// [`carry`] for a panel's micropanels.
    pub fn carry(&mut self, prefill: &Prefill<V>, micropanels: Range<usize>, first: bool) {
        vectorized!(V, {
            for micropanel in micropanels {
                let (state, start) =
                    (&mut self.states[micropanel], micropanel * self.output_stride);
                let totals = &mut self.totals[start..][..prefill.problem.value_size];
                if first {
                    totals.fill(V::zero());
                    (state.total_max, state.total_sum) = (state.row_max, V::zero());
                }
                let shrink = state.total_shrink(prefill);
                carry(totals, shrink, &mut self.outputs[start..]);
                carry(from_mut(&mut state.total_sum), shrink, from_mut(&mut state.sum));
                state.total_max = state.row_max;
            }
        })
    }

    /// Writes the rows that are not yet written. It leaves those that need a further pass, and
    /// returns whether it left any.
    pub(super) fn write(
        &mut self,
        prefill: &Prefill<V>,
        task: &Task,
        pass: Pass,
        output: &mut TaskOutput<V>,
        staging: &mut Staging<V>,
    ) -> bool {
        vectorized!(V, {
            let (size, mut left_any) = (prefill.problem.value_size, false);
            let vectors = size.div_ceil(V::LANES);
            for (micropanel, state) in self.states.iter_mut().enumerate() {
                let start = micropanel * self.output_stride;
                let outputs = &mut self.outputs[start..][..self.output_stride];
                if self.tiles[micropanel / V::TILE_WIDTH] as usize > prefill.carry_interval {
                    let shrink = state.total_shrink(prefill);
                    end_carry(&self.totals[start..][..size], shrink, outputs);
                    end_carry(&[state.total_sum], shrink, from_mut(&mut state.sum));
                }
                let spoilt = non_finite_lanes(&outputs[..size]);
                for (column, square) in outputs.chunks_exact(V::LANES).take(vectors).enumerate() {
                    transpose(
                        |i| square[i],
                        |lane, vector| staging.rows[lane * vectors + column] = vector,
                    );
                }
                // A sum of 0 gives zeros and one of NaN gives NaN, whatever the outputs.
                let suspect = V::zero().lanes_below(state.sum) & spoilt;
                let left =
                    if pass == Pass::Rescaled { 0 } else { suspect & self.unwritten[micropanel] };
                let ready = std::mem::replace(&mut self.unwritten[micropanel], left) & !left;
                left_any |= left != 0;

                let rows = (task.rows.start + micropanel * V::LANES..task.rows.end).take(V::LANES);
                let (row_maxima, sums) =
                    ([state.row_max * V::splat(prefill.folded_scale)], [state.sum]);
                for (lane, (row, values)) in rows.zip(staging.rows.chunks_mut(vectors)).enumerate()
                {
                    let state = match floats(&sums)[lane] {
                        0.0 => SoftmaxState::NONE,
                        sum => SoftmaxState {
                            row_max: floats(&row_maxima)[lane],
                            sum,
                            unit: pass.unit(),
                        },
                    };
                    if ready >> lane & 1 != 0 {
                        output.write(task.heads.start, row, task.split, state, values);
                    }
                }
            }
            left_any
        })
    }
}

impl<V: Vector> State<V> {
    /// What brings the second level of the accumulation to the present maximum.
    #[inline(always)]
    fn total_shrink(&self, prefill: &Prefill<V>) -> V {
        math::exp2((self.total_max - self.row_max) * V::splat(prefill.folded_scale * LOG2_E))
    }
}

#[inline(always)]
pub fn lane_of<V: Vector>(vector: &mut V, lane: usize) -> &mut f32 {
    &mut floats_mut(std::slice::from_mut(vector))[lane]
}
