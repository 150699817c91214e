//! Tensors whose descriptions were checked: what the back ends compute on.

use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::slice;

use bytemuck::pod_read_unaligned as read;
use half::{bf16, f16};

use crate::dtype::{BLOCK_VALUES, DType};
use crate::tensor::Device;

/// Always four dimensions. A dimension of size 1 has stride 0, so any index broadcasts along it.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub data: *mut u8,
    pub dtype: DType,
    pub device: Device,
    pub shape: [usize; 4],
    /// In elements.
    pub strides: [usize; 4],
}

/// A layout whose every element can be read for `'a`. Its fields can be read, but not changed.
#[derive(Clone, Copy, Debug)]
pub struct View<'a>(Layout, PhantomData<&'a [u8]>);

impl Deref for View<'_> {
    type Target = Layout;

    #[inline(always)]
    fn deref(&self) -> &Layout {
        &self.0
    }
}

// SAFETY: a view is an address and a layout. Threads that write through one take disjoint rows,
// and validation has shown that rows overlap neither each other nor any input.
unsafe impl Sync for View<'_> {}

impl Layout {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The values in a row: its elements, unless it is in a block format.
    #[inline(always)]
    pub fn head_size(&self) -> usize {
        self.dtype.block_bytes().map_or(self.shape[3], |bytes| self.shape[3] / bytes * BLOCK_VALUES)
    }

    /// The addresses from the first element to the end of the last.
    #[inline]
    pub fn bytes(&self) -> Range<usize> {
        if self.is_empty() {
            return 0..0;
        }
        let last: [usize; 4] = std::array::from_fn(|dim| self.shape[dim] - 1);
        self.data.addr()..self.at(last).addr() + self.dtype.size()
    }

    /// The address of an element. Indices that are left off the end are 0.
    #[inline(always)]
    pub fn at<const N: usize>(&self, index: [usize; N]) -> *mut u8 {
        let offset: usize = index.iter().zip(self.strides).map(|(i, stride)| i * stride).sum();
        self.data.wrapping_add(offset * self.dtype.size())
    }

    /// Each row is the first elements of `other`'s row of the same index.
    pub fn is_start_of(&self, other: &Self) -> bool {
        self.data == other.data && self.has_rows_like(other) && self.shape[3] <= other.shape[3]
    }

    /// The two differ only in their address and in the length of a row.
    pub fn has_rows_like(&self, other: &Self) -> bool {
        let same =
            |dim| (self.shape[dim], self.strides[dim]) == (other.shape[dim], other.strides[dim]);
        self.dtype == other.dtype && (0..3).all(same)
    }

    /// The distance between neighbours along a dimension.
    #[inline(always)]
    pub fn byte_stride(&self, dim: usize) -> usize {
        self.strides[dim] * self.dtype.size()
    }
}

impl View<'_> {
    /// # Safety
    /// Every element is in memory of the layout's device that lives as long as the view.
    #[inline(always)]
    pub unsafe fn new(layout: Layout) -> Self {
        Self(layout, PhantomData)
    }

    /// The same elements, with dimension `order[i]` as dimension `i`.
    pub fn permuted(self, order: [usize; 4]) -> Self {
        assert!((0..4).all(|dim| order.contains(&dim)));
        let (shape, strides) =
            (order.map(|dim| self.shape[dim]), order.map(|dim| self.strides[dim]));
        Self(Layout { shape, strides, ..self.0 }, PhantomData)
    }

    /// Each row without its first `count` elements, which are not all.
    pub fn skip_columns(self, count: usize) -> Self {
        let [batch, heads, rows, columns] = self.shape;
        assert!(count < columns);
        let (data, shape) = (self.at([0, 0, 0, count]), [batch, heads, rows, columns - count]);
        Self(Layout { data, shape, ..self.0 }, PhantomData)
    }

    /// A matrix as `[1, rows, parts, size]`, with each row cut into parts of `size`.
    pub fn split_columns(self, size: usize) -> Self {
        let ([rows, columns, 1, 1], [row, column, ..]) = (self.shape, self.strides) else {
            panic!("only a matrix has columns")
        };
        let (shape, strides) = ([1, rows, columns / size, size], [0, row, size * column, column]);
        Self(Layout { shape, strides, ..self.0 }, PhantomData)
    }

    /// `count` neighbours along the last dimension, which must be contiguous, from `index` on.
    #[inline(always)]
    pub fn run<const N: usize>(&self, index: [usize; N], count: usize) -> &[u8] {
        let first = index.get(3).copied().unwrap_or(0);
        assert!(
            self.holds(index)
                && (count == 1 || self.strides[3] == 1 && first + count <= self.shape[3])
        );
        // SAFETY: just checked, and nothing writes what a call reads.
        unsafe { slice::from_raw_parts(self.at(index), count * self.dtype.size()) }
    }

    #[inline(always)]
    pub fn row(&self, index: [usize; 3]) -> &[u8] {
        self.run(index, self.shape[3])
    }

    /// `count` rows along the third dimension, from `index` on, checked once.
    #[inline(always)]
    pub fn rows(
        &self,
        [batch, head, first]: [usize; 3],
        count: usize,
    ) -> impl Iterator<Item = &[u8]> {
        let (len, stride) = (self.row([batch, head, first + count - 1]).len(), self.byte_stride(2));
        let start = self.at([batch, head, first]);
        // SAFETY: `row` has checked the last of them.
        (0..count).map(move |nth| unsafe { slice::from_raw_parts(start.add(nth * stride), len) })
    }

    /// # Safety
    /// The view is an output, and nothing else uses this row meanwhile.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "threads share a view, and write disjoint rows")]
    pub unsafe fn row_mut(&self, [batch, head, token]: [usize; 3]) -> &mut [u8] {
        let (start, len) = self.checked_row(batch, head, token);
        // SAFETY: just checked, and the caller's promise.
        unsafe { slice::from_raw_parts_mut(start, len) }
    }

    /// A row's address and bytes. An array of indices would go through memory, where its wide copy
    /// waits for every store before it.
    #[inline(never)]
    fn checked_row(&self, batch: usize, head: usize, token: usize) -> (*mut u8, usize) {
        let index = [batch, head, token];
        assert!(self.holds(index) && (self.shape[3] == 1 || self.strides[3] == 1));
        (self.at(index), self.shape[3] * self.dtype.size())
    }

    /// [`Self::run`], to write.
    ///
    /// # Safety
    /// The view is an output, and nothing else uses these elements meanwhile.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "threads share a view, and write disjoint runs")]
    pub unsafe fn run_mut(&self, index: [usize; 4], count: usize) -> &mut [u8] {
        let len = self.run(index, count).len();
        // SAFETY: `run` has checked the bounds, and the rest is the caller's promise.
        unsafe { slice::from_raw_parts_mut(self.at(index), len) }
    }

    /// An element of an int32 or int64 view.
    #[inline]
    pub fn integer<const N: usize>(&self, index: [usize; N]) -> i64 {
        let bytes = self.run(index, 1);
        if self.dtype == DType::I32 { read::<i32>(bytes).into() } else { read(bytes) }
    }

    /// An element of a float, int8 or bool view.
    #[inline(always)]
    pub fn float<const N: usize>(&self, index: [usize; N]) -> f32 {
        let bytes = self.run(index, 1);
        match self.dtype {
            DType::F32 => read(bytes),
            DType::F16 => read_f16(bytes),
            DType::Bf16 => read::<bf16>(bytes).to_f32(),
            _ => read::<i8>(bytes).into(),
        }
    }

    /// The CPU may touch this element.
    #[inline(always)]
    pub fn holds<const N: usize>(&self, index: [usize; N]) -> bool {
        let inside = |dim: usize| {
            index.get(dim).copied().unwrap_or(0) < self.shape[dim] || self.shape[dim] == 1
        };
        self.device == Device::Host && (0..4).all(inside)
    }
}

/// Out of line, since `half` detects the processor at each use.
#[inline(never)]
fn read_f16(bytes: &[u8]) -> f32 {
    read::<f16>(bytes).to_f32()
}
