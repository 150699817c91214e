//! The backward kernel's vector loops. They alone are compiled for each vector type.

use std::f32::consts::LOG2_E;
use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::STAGED_ROWS;
use super::runs::{Runs, Strided};
use super::softmax::RowTerms;
use crate::cpu::keys::Keys;
use crate::cpu::microkernels::Instruction;
use crate::cpu::microkernels::matmul::{Micropanels, Session, Shape, Words};
use crate::cpu::sequence::Task;
use crate::cpu::{dropout, modifiers};
use crate::dtype::DType;
use crate::problem::Dropout;
use crate::simd::prefetch::PrefetchRange;
use crate::simd::{
    MAX_LANES, Vector, floats, floats_mut, keep_the_loop, math, rows, transpose, vectorized,
};
use crate::view::View;

/// What [`Vectors::update`] makes of each vector of its target.
#[derive(Clone, Copy)]
pub enum Update {
    Copy,
    /// A copy, with zeros for whatever is infinite or NaN.
    CopyFinite,
    Add,
    Multiply,
}

/// Every slice of floats here is whole, aligned vectors.
pub trait Vectors: Sync {
    fn lanes(&self) -> usize;

    /// The micropanels in a panel.
    fn tile_width(&self) -> usize;

    /// One product by the f32 microkernel.
    fn multiply(
        &self,
        shape: Shape,
        a: Words,
        b: Micropanels<&[f32]>,
        c: Micropanels<&mut [f32]>,
        prefetches: &[PrefetchRange],
    );

    /// Gives each of these rows, counted from the task's first, a run: its floats times `factor`.
    fn widen(&self, view: &View, task: &Task, rows: Range<usize>, factor: f32, to: &mut Runs);

    /// The dot products of so many runs, of so many vectors each.
    fn dots(&self, counts: [usize; 2], a: &Runs, b: &Runs) -> [f32; STAGED_ROWS];

    /// Likewise each run's least magnitude other than 0, and its largest.
    fn magnitudes(&self, counts: [usize; 2], of: &Runs) -> [[f32; 2]; STAGED_ROWS];

    fn store(&self, dtype: DType, from: &[f32], factor: f32, row: &mut [u8]);

    /// The first index counts squares, and the second the vectors of each.
    fn transpose(&self, squares: usize, from: Strided<&[f32]>, to: Strided<&mut [f32]>);

    fn update(
        &self,
        how: Update,
        counts: [usize; 2],
        from: Strided<&[f32]>,
        to: Strided<&mut [f32]>,
    );

    /// Turns a micropanel's logits into P and its dP into dS, and copies dS and P into `strip`. A
    /// hidden key's are 0, whatever its dP and its row. `terms` lacks the spare lanes'.
    fn differentiate(
        &self,
        terms: &[RowTerms],
        logits: &mut [f32],
        gradients: &mut [f32],
        strip: Option<[Strided<&mut [f32]>; 2]>,
    );

    /// For each of a micropanel's rows, the sums of P and of P ∘ dP over the keys that it sees here.
    fn weigh(&self, terms: &[RowTerms], logits: &[f32], gradients: &[f32])
    -> [[f32; MAX_LANES]; 2];

    fn softcap_slopes(&self, cap: f32, products: &[f32], slopes: &mut [f32]);

    fn drop_out(
        &self,
        dropout: &Dropout,
        task: &Task,
        micropanel: usize,
        keys: &Keys,
        to: &mut [f32],
    );
}

pub struct Of<V>(PhantomData<V>);

impl<V> Of<V> {
    pub const VECTORS: Self = Self(PhantomData);
}

impl<V: Vector> Vectors for Of<V> {
    fn lanes(&self) -> usize {
        V::LANES
    }

    fn tile_width(&self) -> usize {
        V::TILE_WIDTH
    }

    fn multiply(
        &self,
        shape: Shape,
        a: Words,
        b: Micropanels<&[f32]>,
        c: Micropanels<&mut [f32]>,
        prefetches: &[PrefetchRange],
    ) {
        let fma = Instruction::<V>::Fma;
        let b = Micropanels { vectors: cast_slice(b.vectors), stride: b.stride };
        let c = Micropanels { vectors: cast_slice_mut(c.vectors), stride: c.stride };
        Session::begin([fma; 2]).matmul(fma).multiply(shape, a, b, c, prefetches);
    }

    fn widen(&self, view: &View, task: &Task, rows: Range<usize>, factor: f32, to: &mut Runs) {
        let Micropanels { vectors, stride } = to.micropanels_mut([0, 0]);
        let (first, runs) = (task.rows.start, cast_slice_mut::<f32, V>(vectors).chunks_mut(stride));
        let rows = task.sequence.rows_at(task.heads.start, first + rows.start..first + rows.end);
        vectorized!(V, {
            for ((_, at), to) in rows.zip(runs) {
                if V::SPECIALIZES && view.dtype == DType::F32 {
                    rows::load_and_map::<V, f32>(
                        view.row(at),
                        to,
                        #[inline(always)]
                        |x| x * V::splat(factor),
                    );
                } else {
                    rows::widen_scaled(view.dtype, view.row(at), factor, to);
                }
            }
        })
    }

    fn dots(&self, [runs, len]: [usize; 2], a: &Runs, b: &Runs) -> [f32; STAGED_ROWS] {
        let mut dots = [0.0; STAGED_ROWS];
        vectorized!(V, {
            for (run, dot) in dots[..runs].iter_mut().enumerate() {
                let [a, b] = [a, b].map(|runs| &cast_slice::<f32, V>(runs.at([run, 0]))[..len]);
                let mut sums = V::zero();
                for (a, b) in a.iter().zip(b) {
                    sums = a.mul_add(*b, sums);
                }
                *dot = sums.sum();
            }
            dots
        })
    }

    fn magnitudes(&self, [runs, len]: [usize; 2], of: &Runs) -> [[f32; 2]; STAGED_ROWS] {
        let mut magnitudes = [[0.0; 2]; STAGED_ROWS];
        vectorized!(V, {
            let zero = V::zero();
            for (run, magnitudes) in magnitudes[..runs].iter_mut().enumerate() {
                let (mut minus_least, mut largest) = (V::splat(f32::MIN), zero);
                for &x in &cast_slice::<f32, V>(of.at([run, 0]))[..len] {
                    let size = x.max(zero - x);
                    minus_least = zero.if_below(size, minus_least.max(zero - size), minus_least);
                    largest = largest.max(size);
                    keep_the_loop();
                }
                *magnitudes = [-minus_least.max_lane(), largest.max_lane()];
            }
            magnitudes
        })
    }

    fn store(&self, dtype: DType, from: &[f32], factor: f32, row: &mut [u8]) {
        rows::store_scaled::<V>(dtype, cast_slice(from), factor, row)
    }

    fn transpose(&self, squares: usize, from: Strided<&[f32]>, to: Strided<&mut [f32]>) {
        let (source, target): (&[V], &mut [V]) =
            (cast_slice(from.floats), cast_slice_mut(to.floats));
        let ([from_square, from_step], [to_square, to_step]) = (from.strides, to.strides);
        vectorized!(V, {
            for square in 0..squares {
                transpose(
                    |i| source[square * from_square + i * from_step],
                    |i, vector| target[square * to_square + i * to_step] = vector,
                );
            }
        })
    }

    fn update(
        &self,
        how: Update,
        counts: [usize; 2],
        from: Strided<&[f32]>,
        to: Strided<&mut [f32]>,
    ) {
        let (source, target): (&[V], &mut [V]) =
            (cast_slice(from.floats), cast_slice_mut(to.floats));
        let (from, to) = (from.strides, to.strides);
        let last = |[i, j]: [usize; 2]| (counts[0] - 1) * i + (counts[1] - 1) * j;
        assert!(!counts.contains(&0) && last(from) < source.len() && last(to) < target.len());
        vectorized!(V, {
            for i in 0..counts[0] {
                for j in 0..counts[1] {
                    let (from, to) = (i * from[0] + j * from[1], i * to[0] + j * to[1]);
                    // SAFETY: the last of each was checked above.
                    let (&new, old) =
                        unsafe { (source.get_unchecked(from), target.get_unchecked_mut(to)) };
                    *old = match how {
                        Update::Copy => new,
                        Update::CopyFinite => new.if_finite(new, V::zero()),
                        Update::Add => *old + new,
                        Update::Multiply => *old * new,
                    };
                    keep_the_loop();
                }
            }
        })
    }

    fn differentiate(
        &self,
        terms: &[RowTerms],
        logits: &mut [f32],
        gradients: &mut [f32],
        strip: Option<[Strided<&mut [f32]>; 2]>,
    ) {
        let [logits, gradients] = [logits, gradients].map(cast_slice_mut::<f32, V>);
        let stride = strip.as_ref().map_or(0, |[first, _]| first.strides[1]);
        let mut strip = strip.map(|strip| strip.map(|to| cast_slice_mut::<f32, V>(to.floats)));
        let mut by_lane = [V::zero(); 3];
        spread(terms, floats_mut(&mut by_lane));
        vectorized!(V, {
            let ([shift, log2_factor, delta], lowest) = (by_lane, V::splat(f32::MIN));
            for (key, (score, gradient)) in logits.iter_mut().zip(gradients).enumerate() {
                let logit = *score;
                let weight = weight_of(logit, shift, log2_factor);
                let of_logit = logit.if_below(lowest, V::zero(), weight * (*gradient - delta));
                let weight = logit.if_below(lowest, V::zero(), weight);
                (*score, *gradient) = (weight, of_logit);
                if let Some([gradients, weights]) = &mut strip {
                    (gradients[key * stride], weights[key * stride]) = (of_logit, weight);
                }
            }
        })
    }

    fn weigh(
        &self,
        terms: &[RowTerms],
        logits: &[f32],
        gradients: &[f32],
    ) -> [[f32; MAX_LANES]; 2] {
        let [logits, gradients] = [logits, gradients].map(cast_slice::<f32, V>);
        let mut by_lane = [V::zero(); 3];
        spread(terms, floats_mut(&mut by_lane));
        vectorized!(V, {
            let ([shift, log2_factor, _], mut sums) = (by_lane, [V::zero(); 2]);
            for (&logit, &gradient) in logits.iter().zip(gradients) {
                let weight = weight_of(logit, shift, log2_factor);
                for (sum, term) in sums.iter_mut().zip([weight, weight * gradient]) {
                    *sum = logit.if_below(V::splat(f32::MIN), *sum, *sum + term);
                }
            }
            let mut by_row = [[0.0; MAX_LANES]; 2];
            for (by_row, sums) in by_row.iter_mut().zip(sums) {
                by_row[..V::LANES].copy_from_slice(floats(&[sums]));
            }
            by_row
        })
    }

    fn softcap_slopes(&self, cap: f32, products: &[f32], slopes: &mut [f32]) {
        modifiers::softcap_slopes::<V>(cap, cast_slice(products), cast_slice_mut(slopes));
    }

    fn drop_out(
        &self,
        dropout: &Dropout,
        task: &Task,
        micropanel: usize,
        keys: &Keys,
        to: &mut [f32],
    ) {
        dropout::apply::<V>(dropout, task, micropanel, keys, cast_slice_mut(to));
    }
}

#[inline(always)]
fn weight_of<V: Vector>(logit: V, shift: V, log2_factor: V) -> V {
    math::exp2((logit - shift).mul_add(V::splat(LOG2_E), log2_factor))
}

/// Fills three vectors with the rows' three terms.
#[inline(never)]
fn spread(terms: &[RowTerms], vectors: &mut [f32]) {
    let lanes = vectors.len() / 3;
    for lane in 0..lanes {
        let RowTerms { shift, log2_factor, delta, .. } =
            *terms.get(lane).unwrap_or(&RowTerms::BLIND);
        (vectors[lane], vectors[lanes + lane], vectors[2 * lanes + lane]) =
            (shift, log2_factor, delta);
    }
}
