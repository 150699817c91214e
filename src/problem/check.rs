//! The checks on a single tensor.

use std::fmt;

use crate::dtype::{BLOCK_VALUES, DType};
use crate::error::{Result, require};
use crate::tensor::{Device, Tensor};
use crate::view::{Layout, View};

/// Each dimension is below this, so kernels may count rows and keys in 32 bits.
pub const DIMENSION_LIMIT: usize = 1 << 31;

/// A tensor that is sound to address, with the name that refusals give it.
#[derive(Clone, Copy)]
pub struct Arg<'a> {
    pub name: &'static str,
    pub view: View<'a>,
    rank: usize,
}

// The checks that every call makes are inlined, or passing `self` along would cost more than they do.
impl<'a> Arg<'a> {
    pub fn new(name: &'static str, tensor: &Tensor<'a>, device: Device) -> Result<Self> {
        let (data, dtype) = (tensor.as_ptr().cast_mut().cast::<u8>(), tensor.dtype());
        let (rank, (shape, strides)) = (tensor.shape().len(), tensor.padded());
        let sizes = &shape[..rank];
        require!(
            tensor.device() == device,
            "{name} is on {}; expected the context's device, {device}",
            tensor.device()
        );
        require!(
            shape.iter().fold(0, |bits, size| bits | size) < DIMENSION_LIMIT,
            "{name} has shape {sizes:?}; expected each dimension below 2^31"
        );
        let bytes = |elements: Option<usize>| {
            elements?.checked_mul(dtype.size()).filter(|&bytes| bytes <= isize::MAX as usize)
        };
        let pair = |dim: usize| shape[dim].max(1) * shape[dim + 1].max(1);
        let elements = pair(0).checked_mul(pair(2));
        let end = bytes(tensor.span()).and_then(|span| data.addr().checked_add(span));
        require!(
            bytes(elements).is_some() && end.is_some(),
            "{name} has shape {sizes:?} and strides {:?}, whose size in bytes overflows",
            &strides[..rank]
        );
        let empty = shape.contains(&0);
        require!(
            empty || !data.is_null(),
            "{name} has null data; expected memory for shape {sizes:?}"
        );
        require!(
            empty || data.addr() & (dtype.size() - 1) == 0,
            "{name} has data at {data:p}; expected it aligned to the {} bytes of {dtype}",
            dtype.size()
        );
        let strides =
            std::array::from_fn(|dim| if empty || shape[dim] == 1 { 0 } else { strides[dim] });
        // SAFETY: these are the tensor's elements, and no address among them overflows.
        let view = unsafe { View::new(Layout { data, dtype, device, shape, strides }) };
        Ok(Self { name, view, rank })
    }

    #[inline(always)]
    pub fn optional(
        name: &'static str,
        tensor: Option<&Tensor<'a>>,
        device: Device,
    ) -> Result<Option<Self>> {
        tensor.map(|tensor| Self::new(name, tensor, device)).transpose()
    }

    #[inline(always)]
    pub fn dtype(self, allowed: &[DType]) -> Result<Self> {
        let (name, dtype) = (self.name, self.view.dtype);
        require!(allowed.contains(&dtype), "{name} has dtype {dtype}; expected {}", AnyOf(allowed));
        Ok(self)
    }

    #[inline(always)]
    pub fn rank(self, rank: usize) -> Result<Self> {
        require!(
            self.rank == rank,
            "{} has rank (ndim) {}; expected {rank} dimensions",
            self.name,
            self.rank
        );
        Ok(self)
    }

    /// Four dimensions, of which the last is contiguous.
    #[inline(always)]
    pub fn rows(self) -> Result<Self> {
        let Self { name, view, .. } = self.rank(4)?;
        require!(
            view.strides[3] == 1 || view.shape[3] == 1 || view.is_empty(),
            "{name} has a last dimension of stride {}; expected it contiguous (stride 1)",
            view.strides[3]
        );
        match view.dtype.block_bytes() {
            Some(block_bytes) => self.whole_blocks(block_bytes),
            None => Ok(self),
        }
    }

    #[inline(never)]
    fn whole_blocks(self, block_bytes: usize) -> Result<Self> {
        let Self { name, view, .. } = self;
        let (format, bytes, [pages, heads, slots, _]) = (view.dtype, view.shape[3], view.strides);
        require!(
            bytes.is_multiple_of(block_bytes),
            "{name} has rows of {bytes} bytes; expected a multiple of the {block_bytes} bytes of a {format} block"
        );
        require!(
            view.is_empty() || (view.data.addr() | pages | heads | slots).is_multiple_of(2),
            "{name} has data at {:p} and strides {:?}; expected each {format} block aligned to 2 bytes",
            view.data,
            view.strides
        );
        Ok(self)
    }

    /// A row holds as many values as one of `source` does.
    #[inline(always)]
    pub fn head_size(self, expected: usize, source: &str) -> Result<Self> {
        let (name, format, bytes) = (self.name, self.view.dtype, self.view.shape[3]);
        let Some(block_bytes) = format.block_bytes() else {
            return self.size(3, "head size", expected, source);
        };
        require!(
            expected.is_multiple_of(BLOCK_VALUES),
            "{source} has head size {expected}; expected a multiple of {BLOCK_VALUES}, as {name} is {format}"
        );
        require!(
            self.view.head_size() == expected,
            "{name} has rows of {bytes} bytes; expected {}, for {source}'s head size of {expected} in {format}",
            expected / BLOCK_VALUES * block_bytes
        );
        Ok(self)
    }

    /// One dimension, called `what`, has the size that `source` gives it.
    #[inline(always)]
    pub fn size(self, dim: usize, what: &str, expected: usize, source: &str) -> Result<Self> {
        let (name, size) = (self.name, self.view.shape[dim]);
        require!(
            size == expected,
            "{name} has {what} {size}; expected {expected}, to match {source}"
        );
        Ok(self)
    }

    pub fn shape(self, expected: &[usize]) -> Result<Self> {
        let sizes = &self.view.shape[..self.rank];
        require!(sizes == expected, "{} has shape {sizes:?}; expected {expected:?}", self.name);
        Ok(self)
    }

    /// Each dimension is 1 or `full`'s; those that are missing at the end count as 1.
    pub fn broadcast_from_left(self, full: [usize; 4]) -> Result<Self> {
        self.broadcast(self.view, full)
    }

    /// Each dimension is 1 or `full`'s; those that are missing at the start count as 1.
    pub fn broadcast_from_right(self, full: [usize; 4]) -> Result<Self> {
        self.broadcast(self.view.permuted(std::array::from_fn(|dim| (dim + self.rank) % 4)), full)
    }

    fn broadcast(self, view: View<'a>, full: [usize; 4]) -> Result<Self> {
        require!(
            view.shape.iter().zip(full).all(|(&size, full)| size == 1 || size == full),
            "{} has shape {:?}; expected one that broadcasts to {full:?}",
            self.name,
            &self.view.shape[..self.rank]
        );
        Ok(Self { view, rank: 4, ..self })
    }
}

/// Checks an optional tensor with `check`. Inlined, one that is absent costs a single test.
#[inline(always)]
pub fn optional_view<'a>(
    name: &'static str,
    tensor: Option<&Tensor<'a>>,
    device: Device,
    check: impl FnOnce(Arg<'a>) -> Result<Arg<'a>>,
) -> Result<Option<View<'a>>> {
    Ok(Arg::optional(name, tensor, device)?.map(check).transpose()?.map(|arg| arg.view))
}

struct AnyOf<'a>(&'a [DType]);

impl fmt::Display for AnyOf<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (i, dtype) in self.0.iter().enumerate() {
            if !self.0[..i].contains(dtype) {
                write!(f, "{}{dtype}", if i == 0 { "" } else { " or " })?;
            }
        }
        Ok(())
    }
}
