//! Standard, untiled attention: Q·Kᵀ and scores·V by BLAS, with a three-pass softmax between them.
//! It is what the flash kernels are compared with, and takes what `custom_sdpa_gemm_out` can ask.

mod blas;
mod weighted_sum;

use crate::addends;
use crate::arena::Arena;
use crate::dtype::DType;
use crate::error::{Result, error, require};
use crate::feature::{Feature, Features};
use crate::host::Host;
use crate::problem::AttentionProblem;
use crate::simd::{Vector, WithVector, dispatch, floats_mut, math, vectorized};
use crate::view::View;
use blas::Matrix;
use weighted_sum::{HIDDEN, WeightedSum};

const FEATURES: Features =
    Features::NONE.with(&[Feature::RightBound, Feature::Mask, Feature::NonPositiveScale]);
const MAX_SCORE_BYTES: usize = 1 << 30;
/// Debian's OpenBLAS has buffers for 128 callers at once, its own threads among them.
const MAX_WORKERS: usize = 32;

pub fn attention(host: &mut Host, problem: &AttentionProblem) -> Result<()> {
    let (dtype, tokens, keys) = (problem.out.dtype, problem.batch.tokens, problem.max_kv_len);
    if dtype != DType::F32 {
        return Err(error!(
            Unsupported,
            "q has dtype {dtype}; the GEMM algorithm is for f32 alone"
        ));
    }
    let missing = problem.features().outside(FEATURES);
    if missing != Features::NONE {
        return Err(error!(Unsupported, "the GEMM algorithm does not support {missing}"));
    }
    if problem.is_empty() {
        return Ok(());
    }
    require!(
        tokens * keys <= MAX_SCORE_BYTES / 4,
        "q has {tokens} rows for {keys} keys, whose scores pass the GEMM algorithm's limit of 1 GiB; \
         expected fewer, or use custom_sdpa_out"
    );
    dispatch(host.isa, (Untiled::new(problem), host))
}

impl WithVector for (Untiled<'_>, &mut Host) {
    type Output = Result<()>;

    fn call<V: Vector>(self) -> Result<()> {
        self.0.run::<V>(self.1)
    }
}

struct Untiled<'a> {
    problem: &'a AttentionProblem<'a>,
    /// With one token, a group's heads are the rows of one product, which reads K and V once.
    heads_per_task: usize,
}

struct Buffers<'a, V> {
    scores: &'a mut [V],
    addends: &'a mut [V],
    weighted_sum: WeightedSum<'a>,
    /// Dense stand-ins for q, and for k, v and out where their strides don't suit BLAS.
    copies: [&'a mut [f32]; 4],
}

impl<'a> Untiled<'a> {
    fn new(problem: &'a AttentionProblem) -> Self {
        let fits = problem.group() * problem.max_kv_len <= MAX_SCORE_BYTES / 4;
        Self {
            problem,
            heads_per_task: if problem.batch.tokens == 1 && fits { problem.group() } else { 1 },
        }
    }

    fn run<V: Vector>(&self, host: &mut Host) -> Result<()> {
        let per_sequence = self.problem.q_heads / self.heads_per_task;
        let tasks = self.problem.batch.size * per_sequence;
        let workers = host.threads.count().min(tasks).min(MAX_WORKERS);
        let bytes = Arena::measure(|arena| self.buffers::<V>(arena));
        let total = bytes.saturating_mul(workers);
        let scratch = Arena::new(host.scratch.get(total, None)?).share::<u8>(total);
        let _serial = blas::Serial::enter();
        host.threads.for_each(workers, tasks, &|worker, task| {
            // SAFETY: no two tasks that run at once have the same worker.
            let buffers =
                self.buffers::<V>(&mut Arena::new(unsafe { scratch.chunk(worker, bytes) }));
            let (sequence, head) = (task / per_sequence, task % per_sequence * self.heads_per_task);
            // SAFETY: each task has heads of its own.
            unsafe { self.attend(sequence, head, buffers) };
        })
    }

    /// q, k, v and out of the task that starts at this query head.
    fn matrices(&self, sequence: usize, head: usize) -> [Matrix; 4] {
        let AttentionProblem { q, k, v, out, batch, max_kv_len, .. } = self.problem;
        let matrix = |view: &View, head: usize, rows: usize, dim: usize| Matrix {
            data: view.at([sequence, head]).cast(),
            rows,
            columns: view.shape[3],
            stride: view.strides[dim],
        };
        let (rows, dim) =
            if self.heads_per_task > 1 { (self.heads_per_task, 1) } else { (batch.tokens, 2) };
        let cache = |view| matrix(view, head / self.problem.group(), *max_kv_len, 2);
        [
            matrix(&q.values, head, rows, dim),
            cache(&k.values),
            cache(&v.values),
            matrix(out, head, rows, dim),
        ]
    }

    fn buffers<'s, V: Vector>(&self, arena: &mut Arena<'s>) -> Buffers<'s, V> {
        let matrices = self.matrices(0, 0);
        // An odd stride keeps the rows out of each other's cache sets.
        let stride = self.problem.max_kv_len.div_ceil(V::LANES) | 1;
        Buffers {
            scores: arena.take(matrices[0].rows * stride),
            addends: arena.take(stride),
            weighted_sum: WeightedSum::new(
                matrices[0].rows,
                self.problem.max_kv_len,
                self.problem.value_size,
                arena,
            ),
            copies: std::array::from_fn(|nth| {
                let matrix = matrices[nth];
                arena.take(if nth > 0 && matrix.suits_blas() {
                    0
                } else {
                    matrix.rows * matrix.columns
                })
            }),
        }
    }

    /// # Safety
    /// No other thread uses the rows of `out` of the task that starts at this query head.
    unsafe fn attend<V: Vector>(
        &self,
        sequence: usize,
        head: usize,
        Buffers { scores, addends, mut weighted_sum, copies }: Buffers<V>,
    ) {
        let (problem, stride) = (self.problem, addends.len());
        let given = self.matrices(sequence, head);
        let mut used = given;
        for (matrix, copy) in used.iter_mut().zip(copies).filter(|(_, copy)| !copy.is_empty()) {
            *matrix = Matrix::over(copy, matrix.rows, matrix.columns, matrix.columns);
        }
        let [q, k, v, out] = used;
        let exact_scale = math::exact_part(problem.scale);
        let as_matrix =
            |scores: &mut [V]| Matrix::over(floats_mut(scores), q.rows, k.rows, stride * V::LANES);
        // SAFETY: the matrices are a validated problem's or their stand-ins, and these rows of
        // `out` are this task's alone.
        unsafe {
            for (given, used) in
                given[..3].iter().zip(&used).filter(|(given, used)| given.data != used.data)
            {
                given.copy_to(used);
            }
            for row in 0..q.rows {
                q.row(row).iter_mut().for_each(|query| *query *= exact_scale);
            }
            blas::multiply(q, k, true, as_matrix(scores), false);
        }
        let visible = problem.visible_keys(sequence);
        for (row, scores) in scores.chunks_mut(stride).enumerate() {
            let (head, token) = if self.heads_per_task > 1 { (head + row, 0) } else { (head, row) };
            let keys = visible.seen_by_any(token..token + 1).end;
            softmax(
                problem,
                problem.scale / exact_scale,
                [sequence, head, token],
                keys,
                scores,
                addends,
            );
        }
        // SAFETY: as above.
        unsafe {
            weighted_sum.run::<V>(as_matrix(scores), v, out);
            if !given[3].suits_blas() {
                out.copy_to(&given[3]);
            }
        }
    }
}

/// Turns the products of a row's first `keys` keys into probabilities, and the rest into
/// [`HIDDEN`].
fn softmax<V: Vector>(
    problem: &AttentionProblem,
    scale: f32,
    at: [usize; 3],
    keys: usize,
    row: &mut [V],
    addends: &mut [V],
) {
    vectorized!(V, {
        let (scores, unseen) = row.split_at_mut(keys.div_ceil(V::LANES));
        unseen.fill(V::splat(HIDDEN));
        let addends = &mut addends[..scores.len()];
        match &problem.mask {
            Some(mask) => addends::span(mask, at, 0..keys, addends),
            None => addends.fill(V::zero()),
        }
        floats_mut(scores)[keys..].fill(0.0);
        floats_mut(addends)[keys..].fill(f32::NEG_INFINITY);

        // The scale is not sgemm's alpha: at 0, BLAS would not read the inputs and their NaNs.
        let (scale, mut highest) = (V::splat(scale), V::splat(f32::MIN));
        for (score, &addend) in scores.iter_mut().zip(&*addends) {
            *score = addends::add(*score * scale, addend);
            highest = score.max(highest);
        }
        let (highest, mut sum) = (V::splat(highest.max_lane()), 0.0);
        for scores in scores.chunks_mut(64) {
            let mut sums = V::zero();
            for score in scores {
                let weight = math::exp(*score - highest);
                *score = score.if_below(V::splat(f32::MIN), V::splat(HIDDEN), weight);
                sums = sums + *score;
            }
            sum += f64::from(sums.sum());
        }
        let reciprocal = V::splat(if sum == 0.0 { 0.0 } else { sum.recip() as f32 });
        for score in scores {
            *score = *score * reciprocal;
        }
    })
}
