//! The GEMM algorithm's second product, P·V, kept accurate at any length and free of hidden values.

use super::blas::{self, Matrix};
use crate::arena::Arena;
use crate::simd::{Vector, vectorized};

/// The keys of one `sgemm`. Some of its kernels add all their terms to one f32, which then loses
/// the small ones.
const CHUNK: usize = 128;
/// The chunks that are added up in f32 before their sum joins an f64.
const CHUNKS_PER_CARRY: usize = 16;

/// The probability of a hidden key. Unlike a visible key's 0, it keeps out a NaN.
pub const HIDDEN: f32 = -0.0;

pub struct WeightedSum<'a> {
    totals: &'a mut [f64],
    /// A chunk of V, without the values that are infinite or NaN.
    finite: &'a mut [f32],
}

impl<'a> WeightedSum<'a> {
    pub fn new(rows: usize, keys: usize, size: usize, arena: &mut Arena<'a>) -> Self {
        let totals = arena.take(if keys > CHUNK * CHUNKS_PER_CARRY { rows * size } else { 0 });
        Self { totals, finite: arena.take(CHUNK * size) }
    }

    /// `out = p · v`.
    ///
    /// # Safety
    /// As for [`blas::multiply`].
    pub unsafe fn run<V: Vector>(&mut self, p: Matrix, v: Matrix, out: Matrix) {
        // SAFETY: the caller's promise.
        unsafe {
            self.pass::<V>(p, v, out, false);
            let finite = |row| out.row(row).iter().fold(true, |all, x| all & x.is_finite());
            if !vectorized!(V, { (0..out.rows).all(finite) }) {
                self.pass::<V>(p, v, out, true);
            }
        }
    }

    /// A `careful` pass multiplies the finite values, and adds the others to the rows that see
    /// them.
    unsafe fn pass<V: Vector>(&mut self, p: Matrix, v: Matrix, out: Matrix, careful: bool) {
        let (chunks, size) = (v.rows.div_ceil(CHUNK).max(1), v.columns);
        self.totals.fill(0.0);
        for chunk in 0..chunks {
            let keys = chunk * CHUNK..v.rows.min((chunk + 1) * CHUNK);
            let (p, v) = (p.part(0..p.rows, keys.clone()), v.part(keys, 0..size));
            let accumulate = !chunk.is_multiple_of(CHUNKS_PER_CARRY);
            // SAFETY: the promise of `run`.
            unsafe {
                if careful {
                    self.multiply_carefully::<V>(p, v, out, accumulate);
                } else {
                    blas::multiply(p, v, false, out, accumulate);
                }
                if (chunk + 1).is_multiple_of(CHUNKS_PER_CARRY) || chunk + 1 == chunks {
                    for (row, totals) in self.totals.chunks_mut(size).enumerate() {
                        for (total, recent) in totals.iter_mut().zip(out.row(row)) {
                            *total += f64::from(*recent);
                            *recent = *total as f32;
                        }
                    }
                }
            }
        }
    }

    unsafe fn multiply_carefully<V: Vector>(
        &mut self,
        p: Matrix,
        v: Matrix,
        out: Matrix,
        accumulate: bool,
    ) {
        let finite = Matrix::over(self.finite, v.rows, v.columns, v.columns);
        vectorized!(V, {
            // SAFETY: the promise of `run`; `finite` is this worker's.
            unsafe {
                v.copy_to(&finite);
                let mut spoilt = [false; CHUNK];
                for (key, spoilt) in spoilt[..v.rows].iter_mut().enumerate() {
                    for value in finite.row(key) {
                        *spoilt |= !value.is_finite();
                        *value = if value.is_finite() { *value } else { 0.0 };
                    }
                }
                blas::multiply(p, finite, false, out, accumulate);
                // `finite` now takes the values that it lacked.
                v.copy_to(&finite);
                for key in (0..v.rows).filter(|&key| spoilt[key]) {
                    for value in finite.row(key) {
                        *value = if value.is_finite() { 0.0 } else { *value };
                    }
                }
                for row in 0..out.rows {
                    let seen =
                        |&key: &usize| spoilt[key] && p.row(row)[key].to_bits() != HIDDEN.to_bits();
                    for key in (0..v.rows).filter(seen) {
                        for (output, value) in out.row(row).iter_mut().zip(finite.row(key)) {
                            *output += *value;
                        }
                    }
                }
            }
        })
    }
}
