//! `cblas_sgemm`, on matrices that it can describe, and on one thread.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use cblas_sys::{CBLAS_LAYOUT, CBLAS_TRANSPOSE, cblas_sgemm};

/// Row-major f32.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub data: *mut f32,
    pub rows: usize,
    pub columns: usize,
    pub stride: usize,
}

impl Matrix {
    pub fn over(data: &mut [f32], rows: usize, columns: usize, stride: usize) -> Self {
        assert!(columns <= stride && rows * stride <= data.len());
        Self { data: data.as_mut_ptr(), rows, columns, stride }
    }

    /// CBLAS has no rows that overlap, and some kernels work out offsets in 32 bits.
    pub fn suits_blas(&self) -> bool {
        self.rows <= 1
            || self.stride >= self.columns
                && self.rows.saturating_mul(self.stride) <= c_int::MAX as usize
    }

    /// # Safety
    /// Both matrices are live, apart, and of one shape.
    pub unsafe fn copy_to(&self, other: &Self) {
        for row in 0..self.rows {
            // SAFETY: the caller's promise.
            unsafe {
                self.data
                    .add(row * self.stride)
                    .copy_to_nonoverlapping(other.data.add(row * other.stride), self.columns)
            };
        }
    }

    /// # Safety
    /// The matrix is live, and nothing else uses this row meanwhile.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "a matrix is an address and a layout")]
    pub unsafe fn row(&self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.data.add(row * self.stride), self.columns) }
    }

    /// Some of its rows and columns.
    pub fn part(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows && columns.end <= self.columns);
        let data = self.data.wrapping_add(rows.start * self.stride + columns.start);
        Self { data, rows: rows.len(), columns: columns.len(), stride: self.stride }
    }

    fn leading_dimension(&self) -> c_int {
        (if self.rows <= 1 { self.columns } else { self.stride }).max(1) as c_int
    }
}

/// `c = a · b`, or `a · bᵀ`; with `accumulate`, `c +=`.
///
/// # Safety
/// The matrices are live and suit BLAS, their shapes agree, and `c` is this thread's to write.
pub unsafe fn multiply(a: Matrix, b: Matrix, transpose_b: bool, c: Matrix, accumulate: bool) {
    use CBLAS_TRANSPOSE::{CblasNoTrans, CblasTrans};
    let [m, n, k] = [c.rows, c.columns, a.columns].map(|size| size as c_int);
    let [lda, ldb, ldc] = [a, b, c].map(|matrix| matrix.leading_dimension());
    let b_form = if transpose_b { CblasTrans } else { CblasNoTrans };
    // SAFETY: the caller's promise.
    unsafe {
        cblas_sgemm(
            CBLAS_LAYOUT::CblasRowMajor,
            CblasNoTrans,
            b_form,
            m,
            n,
            k,
            1.0,
            a.data,
            lda,
            b.data,
            ldb,
            f32::from(accumulate),
            c.data,
            ldc,
        );
    }
}

unsafe extern "C" {
    safe fn openblas_get_num_threads() -> c_int;
    safe fn openblas_set_num_threads(threads: c_int);
}

/// While any of these lives, OpenBLAS stays on its caller's thread: heads are shared among our
/// threads, and its own would nest under them. The host's setting comes back afterwards.
pub struct Serial(());

/// How many there are, and the host's setting.
static SERIAL: Mutex<(usize, c_int)> = Mutex::new((0, 1));

impl Serial {
    pub fn enter() -> Self {
        let (count, theirs) = &mut *SERIAL.lock().unwrap_or_else(PoisonError::into_inner);
        if *count == 0 {
            *theirs = openblas_get_num_threads();
            openblas_set_num_threads(1);
        }
        *count += 1;
        Self(())
    }
}

impl Drop for Serial {
    fn drop(&mut self) {
        let (count, theirs) = &mut *SERIAL.lock().unwrap_or_else(PoisonError::into_inner);
        *count -= 1;
        if *count == 0 {
            openblas_set_num_threads(*theirs);
        }
    }
}
