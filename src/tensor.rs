//! Borrowed, strided tensors, as callers describe them.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use crate::dtype::{DType, Element};
use crate::error::{Result, require};

/// Where a tensor's memory is. The values are the C ABI's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The CPU.
    Host = 0,
    /// An NVIDIA GPU.
    Cuda = 1,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Host => "the host",
            Self::Cuda => "CUDA",
        })
    }
}

/// A tensor that a call reads: 1 to 4 dimensions, with strides in elements.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    data: *mut u8,
    dtype: DType,
    device: Device,
    rank: usize,
    /// Padded with 1 past `rank`.
    shape: [usize; 4],
    strides: [usize; 4],
    borrow: PhantomData<&'a [u8]>,
}

// SAFETY: a tensor is a shared borrow of plain numbers, as `&[T]` is.
unsafe impl Send for Tensor<'_> {}
// SAFETY: likewise. A `TensorMut` is written only by a call that has it to itself.
unsafe impl Sync for Tensor<'_> {}

macro_rules! accessors {
    ($($tensor:tt)*) => {
        /// The size of each dimension.
        pub fn shape(&self) -> &[usize] {
            &self$($tensor)*.shape[..self$($tensor)*.rank]
        }

        /// The distance between neighbours along each dimension, in elements.
        pub fn strides(&self) -> &[usize] {
            &self$($tensor)*.strides[..self$($tensor)*.rank]
        }

        /// The type of the elements.
        pub fn dtype(&self) -> DType {
            self$($tensor)*.dtype
        }

        /// Where the elements are.
        pub fn device(&self) -> Device {
            self$($tensor)*.device
        }

        /// The address of the first element.
        pub fn as_ptr(&self) -> *const c_void {
            self$($tensor)*.data.cast()
        }
    };
}

impl<'a> Tensor<'a> {
    accessors!();

    /// A row-major tensor over the start of `data`.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::over(data.as_ptr().cast_mut(), data.len(), shape, None)
    }

    /// A tensor with any strides that stay inside `data`.
    pub fn strided<T: Element>(data: &'a [T], shape: &[usize], strides: &[usize]) -> Result<Self> {
        Self::over(data.as_ptr().cast_mut(), data.len(), shape, Some(strides))
    }

    /// A row-major cache in a block format, whose last dimension is a row's bytes.
    pub fn blocks(data: &'a [u8], format: DType, shape: &[usize]) -> Result<Self> {
        Self::over_blocks(data.as_ptr().cast_mut(), data.len(), format, shape)
    }

    /// A tensor over foreign memory, such as a GPU's.
    ///
    /// # Safety
    /// Every element must be readable on `device`, and must not change, for `'a` and until the
    /// work that is queued on it has run. On CUDA, the CUDA context of any call that it is given
    /// to must live as long.
    pub unsafe fn from_raw(
        data: *const c_void,
        dtype: DType,
        device: Device,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let rank = shape.len();
        require!((1..=4).contains(&rank), "a shape has {rank} dimensions; expected 1 to 4");
        require!(
            strides.len() == rank,
            "{} strides for a shape of {rank} dimensions",
            strides.len()
        );
        Ok(Self {
            data: data.cast_mut().cast(),
            dtype,
            device,
            rank,
            shape: std::array::from_fn(|dim| shape.get(dim).copied().unwrap_or(1)),
            strides: std::array::from_fn(|dim| strides.get(dim).copied().unwrap_or(0)),
            borrow: PhantomData,
        })
    }

    /// Swaps the second and third dimensions, so that `[B,S,H,D]` memory reads as `[B,H,S,D]`.
    /// A tensor of fewer than three dimensions is returned as it is.
    #[must_use]
    pub fn transposed(mut self) -> Self {
        if self.rank >= 3 {
            self.shape.swap(1, 2);
            self.strides.swap(1, 2);
        }
        self
    }

    /// The part of the tensor whose index along `dim` is in `range`, without a copy.
    pub fn slice(mut self, dim: usize, range: Range<usize>) -> Result<Self> {
        let rank = self.rank;
        require!(dim < rank, "dim is {dim}; expected one of the tensor's {rank} dimensions");
        let (Range { start, end }, size) = (range, self.shape[dim]);
        require!(
            start <= end && end <= size,
            "range is {start}..{end}; expected one within the {size} of dimension {dim}"
        );
        self.shape[dim] = end - start;
        // An empty tensor's strides may be anything, and its address is never used.
        if !self.shape.contains(&0) {
            self.data = self.data.wrapping_add(start * self.strides[dim] * self.dtype.size());
        }
        Ok(self)
    }

    fn over_blocks(data: *mut u8, len: usize, format: DType, shape: &[usize]) -> Result<Self> {
        require!(format.is_block_format(), "format is {format}; expected q8_0 or q4_0");
        Ok(Self { dtype: format, ..Self::over(data.cast::<i8>(), len, shape, None)? })
    }

    fn over<T: Element>(
        data: *mut T,
        len: usize,
        shape: &[usize],
        strides: Option<&[usize]>,
    ) -> Result<Self> {
        let row_major: [usize; 4] = std::array::from_fn(|dim| {
            shape.iter().skip(dim + 1).fold(1, |stride: usize, &size| stride.saturating_mul(size))
        });
        let strides = strides.unwrap_or(&row_major[..shape.len().min(4)]);
        // SAFETY: the tensor is returned only if all of it lies in the borrowed slice.
        let tensor =
            unsafe { Self::from_raw(data.cast(), T::DTYPE, Device::Host, shape, strides) }?;
        require!(
            tensor.span().is_some_and(|span| span <= len),
            "shape {shape:?} with strides {strides:?} reaches past a slice of {len} elements"
        );
        Ok(tensor)
    }

    /// The shape and the strides, padded to four dimensions.
    #[inline(always)]
    pub(crate) fn padded(&self) -> ([usize; 4], [usize; 4]) {
        (self.shape, self.strides)
    }

    /// Elements from the first to the last, or `None` on overflow.
    #[inline]
    pub(crate) fn span(&self) -> Option<usize> {
        if self.shape.contains(&0) {
            return Some(0);
        }
        let mut dims = self.shape.iter().zip(self.strides);
        dims.try_fold(1usize, |span, (size, stride)| {
            span.checked_add((size - 1).checked_mul(stride)?)
        })
    }
}

/// A tensor that a call writes.
#[derive(Debug)]
pub struct TensorMut<'a>(Tensor<'a>);

impl<'a> TensorMut<'a> {
    accessors!(.0);

    /// See [`Tensor::new`].
    pub fn new<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        Tensor::over(data.as_mut_ptr(), data.len(), shape, None).map(Self)
    }

    /// See [`Tensor::strided`].
    pub fn strided<T: Element>(
        data: &'a mut [T],
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        Tensor::over(data.as_mut_ptr(), data.len(), shape, Some(strides)).map(Self)
    }

    /// See [`Tensor::blocks`].
    pub fn blocks(data: &'a mut [u8], format: DType, shape: &[usize]) -> Result<Self> {
        Tensor::over_blocks(data.as_mut_ptr(), data.len(), format, shape).map(Self)
    }

    /// See [`Tensor::from_raw`].
    ///
    /// # Safety
    /// Every element must be writable on `device`, and used by nothing else, for `'a` and until
    /// the work that is queued on it has run. The CUDA context must live as long.
    pub unsafe fn from_raw(
        data: *mut c_void,
        dtype: DType,
        device: Device,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        // SAFETY: the caller promises more than this needs.
        unsafe { Tensor::from_raw(data, dtype, device, shape, strides) }.map(Self)
    }

    /// See [`Tensor::transposed`].
    #[must_use]
    pub fn transposed(self) -> Self {
        Self(self.0.transposed())
    }

    /// See [`Tensor::slice`].
    pub fn slice(self, dim: usize, range: Range<usize>) -> Result<Self> {
        self.0.slice(dim, range).map(Self)
    }

    /// The same tensor for a shorter time, so that one call can write it and it can be used again.
    pub fn reborrow(&mut self) -> TensorMut<'_> {
        TensorMut(self.0)
    }

    /// The same tensor, to read. The borrow is exclusive because a request writes its outputs
    /// through a shared one.
    pub fn as_tensor(&mut self) -> Tensor<'_> {
        self.0
    }

    /// For validation, which lets nothing read an output while it is written.
    #[inline(always)]
    pub(crate) fn described(&self) -> &Tensor<'_> {
        &self.0
    }

    /// # Safety
    /// As for [`Self::from_raw`].
    #[inline(always)]
    pub(crate) unsafe fn assume_writable(tensor: Tensor<'a>) -> Self {
        Self(tensor)
    }
}

/// Scratch memory that the caller lends for one call, on the context's device. It needs no
/// alignment or contents.
#[derive(Debug)]
pub struct Workspace<'a> {
    data: *mut u8,
    len: usize,
    device: Device,
    borrow: PhantomData<&'a mut [u8]>,
}

// SAFETY: a workspace is an exclusive borrow of bytes, which only a call that has it to itself uses.
unsafe impl Send for Workspace<'_> {}
// SAFETY: likewise.
unsafe impl Sync for Workspace<'_> {}

impl<'a> Workspace<'a> {
    /// A workspace in host memory.
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self {
            data: bytes.as_mut_ptr(),
            len: bytes.len(),
            device: Device::Host,
            borrow: PhantomData,
        }
    }

    /// A workspace of `len` bytes of foreign memory.
    ///
    /// # Safety
    /// As for [`TensorMut::from_raw`].
    pub unsafe fn from_raw(data: *mut c_void, len: usize, device: Device) -> Self {
        Self { data: data.cast(), len, device, borrow: PhantomData }
    }

    pub(crate) fn parts(&self) -> (*mut u8, usize, Device) {
        (self.data, self.len, self.device)
    }
}
