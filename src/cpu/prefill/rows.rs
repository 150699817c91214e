//! A task's rows, transposed into micropanels: the way in for queries and the way out for results.

use bytemuck::{Pod, Zeroable};

use super::{Prefill, Staging};
use crate::arena::Arena;
use crate::cpu::encode;
use crate::cpu::epilogue::TaskOutput;
use crate::cpu::microkernels::matmul::Micropanels;
use crate::cpu::sequence::Task;
use crate::cpu::softmax::SoftmaxState;
use crate::simd::{Vector, floats, floats_mut, transpose, vectorized};

/// What a micropanel knows of its rows, a lane each.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct State<V> {
    /// The running [`SoftmaxState`].
    pub row_max: V,
    pub sum: V,
    /// The row's token, counted from the task's first.
    pub token: V,
    /// The queries' [`encode::Affine`].
    pub query_scale: V,
    pub query_zero: V,
    pub query_sum: V,
    /// What the keys' mean would have added to every score.
    pub mean_score: V,
}

// SAFETY: fields of one `Pod` type, so there is no padding.
unsafe impl<V: Pod> Pod for State<V> {}

pub struct Rows<'a, V> {
    pub states: &'a mut [State<V>],
    /// For each panel, whether a product has written its outputs. Until then they are arbitrary.
    pub started: &'a mut [u8],
    queries: &'a mut [V],
    query_stride: usize,
    outputs: &'a mut [V],
    output_stride: usize,
}

impl<'a, V: Vector> Rows<'a, V> {
    pub fn new(prefill: &Prefill<V>, rows: usize, arena: &mut Arena<'a>) -> Self {
        let micropanels = rows.div_ceil(V::LANES);
        let stride = |len: usize| len.next_multiple_of(V::LANES) + 1;
        let (query_stride, output_stride) = (stride(prefill.depth), stride(prefill.value_rows));
        Self {
            states: arena.take(micropanels),
            started: arena.take(micropanels.div_ceil(V::TILE_WIDTH)),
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

    pub fn load(
        &mut self,
        prefill: &Prefill<V>,
        task: &Task,
        key_mean: Option<&[V]>,
        staging: &mut Staging<V>,
    ) {
        vectorized!(V, {
            let (problem, sequence) = (prefill.problem, &task.sequence);
            let (vectors, first_token) =
                (prefill.depth.div_ceil(V::LANES), sequence.tokens_of(&task.rows).start);
            let factor = problem.scale / prefill.folded_scale;
            let (mut rows, mut row) =
                (sequence.rows_at(task.heads.start, task.rows.clone()), Default::default());
            self.started.fill(0);
            for (state, queries) in
                self.states.iter_mut().zip(self.queries.chunks_mut(self.query_stride))
            {
                *state = State { row_max: V::splat(SoftmaxState::NONE.row_max), ..State::zeroed() };
                for (lane, words) in staging.rows.chunks_mut(vectors).take(V::LANES).enumerate() {
                    // Spare lanes repeat the last row, so they never decide anything alone.
                    row = rows.next().unwrap_or(row);
                    let (token, at) = row;
                    let affine = encode::query(
                        prefill.qk.format,
                        &problem.q,
                        at,
                        factor,
                        &mut staging.quantizer,
                        words,
                    );
                    *lane_of(&mut state.token, lane) = (token - first_token) as f32;
                    *lane_of(&mut state.query_scale, lane) = affine.scale;
                    *lane_of(&mut state.query_zero, lane) = affine.zero;
                    *lane_of(&mut state.query_sum, lane) = affine.sum;
                    if let Some(mean) = key_mean {
                        encode::real_values(&problem.q, at, factor, staging.quantizer.floats);
                        let mut products = V::zero();
                        for (&query, &mean) in staging.quantizer.floats.iter().zip(mean) {
                            products = query.mul_add(mean, products);
                        }
                        *lane_of(&mut state.mean_score, lane) = products.sum();
                    }
                }
                for (column, square) in queries.chunks_exact_mut(V::LANES).enumerate() {
                    transpose(
                        |lane| staging.rows[lane * vectors + column],
                        |i, vector| square[i] = vector,
                    );
                }
            }
        })
    }

    pub fn write(
        &self,
        prefill: &Prefill<V>,
        task: &Task,
        output: &mut TaskOutput<V>,
        staging: &mut Staging<V>,
    ) {
        vectorized!(V, {
            let vectors = prefill.problem.value_size.div_ceil(V::LANES);
            for (micropanel, (state, outputs)) in
                self.states.iter().zip(self.outputs.chunks(self.output_stride)).enumerate()
            {
                for (column, square) in outputs.chunks_exact(V::LANES).take(vectors).enumerate() {
                    transpose(
                        |i| square[i],
                        |lane, vector| staging.rows[lane * vectors + column] = vector,
                    );
                }
                let rows = (task.rows.start + micropanel * V::LANES..task.rows.end).take(V::LANES);
                let (row_maxima, sums) =
                    ([state.row_max * V::splat(prefill.folded_scale)], [state.sum]);
                for (lane, (row, values)) in rows.zip(staging.rows.chunks_mut(vectors)).enumerate()
                {
                    let state_of_row = SoftmaxState {
                        row_max: floats(&row_maxima)[lane],
                        sum: floats(&sums)[lane],
                    };
                    let state_of_row =
                        if state_of_row.sum == 0.0 { SoftmaxState::NONE } else { state_of_row };
                    output.write(task.heads.start, row, task.split, state_of_row, values);
                }
            }
        })
    }
}

#[inline(always)]
fn lane_of<V: Vector>(vector: &mut V, lane: usize) -> &mut f32 {
    &mut floats_mut(std::slice::from_mut(vector))[lane]
}
