//! The codes and the tensor descriptor, and how C's arguments are read.

use std::ffi::c_void;
use std::{mem, ptr, slice};

use crate::dtype::DType;
use crate::error::{Result, error, require};
use crate::tensor::{Device, Tensor, TensorMut};

/// cbindgen reads these declarations, and the crate uses the enums that they must agree with.
#[allow(dead_code)]
mod codes {
    /// Status: success.
    pub const CUSTOM_SDPA_OK: i32 = 0;
    /// Status: the call is wrong.
    pub const CUSTOM_SDPA_INVALID_ARGUMENT: i32 = 1;
    /// Status: the call is right, but this build or device cannot serve it.
    pub const CUSTOM_SDPA_UNSUPPORTED: i32 = 2;
    /// Status: memory could not be had.
    pub const CUSTOM_SDPA_OUT_OF_MEMORY: i32 = 3;
    /// Status: the CUDA driver is absent, or reported a failure.
    pub const CUSTOM_SDPA_DEVICE_ERROR: i32 = 4;
    /// Status: a fault in this library.
    pub const CUSTOM_SDPA_INTERNAL_ERROR: i32 = 5;

    /// The dtypes are PyTorch's and ExecuTorch's ScalarType codes.
    pub const CUSTOM_SDPA_INT8: i32 = 1;
    pub const CUSTOM_SDPA_INT32: i32 = 3;
    pub const CUSTOM_SDPA_INT64: i32 = 4;
    pub const CUSTOM_SDPA_F16: i32 = 5;
    pub const CUSTOM_SDPA_F32: i32 = 6;
    pub const CUSTOM_SDPA_BOOL: i32 = 11;
    pub const CUSTOM_SDPA_BF16: i32 = 15;
    pub const CUSTOM_SDPA_FP8_E4M3: i32 = 24;
    /// ggml's block formats, for caches: 32 values in 18 or 34 bytes. An element is a byte, so the
    /// last dimension is a row's bytes. The address and the strides are even.
    pub const CUSTOM_SDPA_Q4_0: i32 = 104;
    pub const CUSTOM_SDPA_Q8_0: i32 = 108;

    /// Device: the CPU.
    pub const CUSTOM_SDPA_HOST: i32 = 0;
    /// Device: an NVIDIA GPU.
    pub const CUSTOM_SDPA_CUDA: i32 = 1;

    /// Precision: nothing is quantised that the caller did not quantise.
    pub const CUSTOM_SDPA_PRECISION_EXACT: i32 = 0;
    /// Precision: Q*K in int8 (SageAttention).
    pub const CUSTOM_SDPA_PRECISION_INT8: i32 = 1;
    /// Precision: Q*K in int8 and P*V in fp8 (SageAttention 2). Hopper alone.
    pub const CUSTOM_SDPA_PRECISION_INT8_FP8: i32 = 2;
    /// Precision: both products in fp8. Hopper alone.
    pub const CUSTOM_SDPA_PRECISION_FP8: i32 = 3;
}
pub use codes::*;

/// Describes memory that the caller owns.
#[repr(C)]
pub struct custom_sdpa_tensor {
    /// Aligned to an element.
    pub data: *mut c_void,
    /// One of the dtypes above.
    pub dtype: i32,
    /// CUSTOM_SDPA_HOST or CUSTOM_SDPA_CUDA; must be the context's.
    pub device: i16,
    /// 1 to 4; elements of shape and strides past it are ignored.
    pub ndim: i16,
    pub shape: [i64; 4],
    /// In elements.
    pub strides: [i64; 4],
}

pub fn device(name: &str, code: i32) -> Result<Device> {
    match code {
        CUSTOM_SDPA_HOST => Ok(Device::Host),
        CUSTOM_SDPA_CUDA => Ok(Device::Cuda),
        _ => {
            Err(error!(InvalidArgument, "{name} has device {code}; expected 0 (host) or 1 (CUDA)"))
        }
    }
}

/// A descriptor as C passed it: NULL, or one that describes live memory. Only C can make one, which
/// is why reading it is safe.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Descriptor(*const custom_sdpa_tensor);

impl Descriptor {
    pub fn is_given(self) -> bool {
        !self.0.is_null()
    }

    #[inline(always)]
    pub fn optional<'a>(self, name: &str) -> Result<Option<Tensor<'a>>> {
        self.is_given().then(|| self.input(name)).transpose()
    }

    /// Unlike [`Self::optional`], this copies nothing for an absent one.
    #[inline(always)]
    pub fn set_if_given(self, name: &str, field: &mut Option<Tensor>) -> Result<()> {
        if self.is_given() {
            *field = Some(self.input(name)?);
        }
        Ok(())
    }

    pub fn input<'a>(self, name: &str) -> Result<Tensor<'a>> {
        // SAFETY: see the type.
        let Some(raw) = (unsafe { self.0.as_ref() }) else {
            return Err(error!(InvalidArgument, "{name} is null; expected a tensor"));
        };
        require!(
            (1..=4).contains(&raw.ndim),
            "{name} has rank (ndim) {}; expected 1 to 4 dimensions",
            raw.ndim
        );
        let dtype = DType::from_code(raw.dtype).ok_or_else(|| {
            error!(
                InvalidArgument,
                "{name} has unknown dtype {}; expected 1, 3, 4, 5, 6, 11, 15, 24, 104 or 108",
                raw.dtype
            )
        })?;
        let rank = raw.ndim as usize;
        if (0..rank).any(|dim| raw.shape[dim] | raw.strides[dim] < 0) {
            for (what, values) in [("shape", &raw.shape[..rank]), ("strides", &raw.strides[..rank])]
            {
                require!(
                    values.iter().all(|&value| value >= 0),
                    "{name} has {what} {values:?}; expected nothing negative"
                );
            }
        }
        let (shape, strides) =
            (raw.shape.map(|size| size as usize), raw.strides.map(|stride| stride as usize));
        let device = device(name, raw.device.into())?;
        // SAFETY: see the type.
        unsafe { Tensor::from_raw(raw.data, dtype, device, &shape[..rank], &strides[..rank]) }
    }

    pub fn output<'a>(self, name: &str) -> Result<TensorMut<'a>> {
        // SAFETY: see the type. C's outputs are writable.
        Ok(unsafe { TensorMut::assume_writable(self.input(name)?) })
    }

    #[inline(always)]
    pub fn optional_output<'a>(self, name: &str) -> Result<Option<TensorMut<'a>>> {
        self.is_given().then(|| self.output(name)).transpose()
    }

    /// # Safety
    /// This is NULL, or the first of more than `index` descriptors.
    pub unsafe fn nth(self, index: usize) -> Self {
        if self.is_given() { Self(self.0.wrapping_add(index)) } else { self }
    }
}

/// Far more than any struct will grow to: a size above this was never set.
const MAX_STRUCT_SIZE: usize = 4096;

/// The size that a growable struct gives itself, in its first four bytes.
///
/// # Safety
/// `pointer` is NULL or has a readable `u32`.
pub unsafe fn struct_size<T>(name: &str, pointer: *const T) -> Result<usize> {
    require!(!pointer.is_null(), "{name} is null; expected a struct");
    // SAFETY: the caller's promise.
    let size = unsafe { pointer.cast::<u32>().read() } as usize;
    // Every struct is a whole number of 8-byte words, so no field is ever cut in two.
    require!(
        (8..=MAX_STRUCT_SIZE).contains(&size) && size.is_multiple_of(8),
        "{name}->struct_size is {size}; expected sizeof the struct, {}",
        size_of::<T>()
    );
    Ok(size)
}

/// Reads a struct that may come from an older or a newer header. Fields that it lacks are zero,
/// and those that we lack must be.
///
/// # Safety
/// `pointer` is NULL or has as many readable bytes as it says, and any bytes are a valid `T`.
pub unsafe fn read_struct<T>(name: &str, pointer: *const T) -> Result<T> {
    // SAFETY: the caller's promises.
    unsafe {
        let bytes = slice::from_raw_parts(pointer.cast::<u8>(), struct_size(name, pointer)?);
        let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
        if let Some(offset) = unknown.iter().position(|&byte| byte != 0) {
            return Err(error!(
                Unsupported,
                "{name} has struct_size {} and sets byte {}, past the {} that this version knows; expected zeros there",
                bytes.len(),
                known.len() + offset,
                known.len()
            ));
        }
        let mut value: T = mem::zeroed();
        ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut value).cast(), known.len());
        Ok(value)
    }
}

/// Somewhere to put a result.
///
/// # Safety
/// `pointer` is NULL or writable.
pub unsafe fn result_slot<'a, T>(
    name: &str,
    pointer: *mut T,
) -> Result<&'a mut mem::MaybeUninit<T>> {
    // SAFETY: the caller's promise.
    unsafe { pointer.cast::<mem::MaybeUninit<T>>().as_mut() }.ok_or_else(|| {
        error!(InvalidArgument, "{name} is null; expected somewhere to put the result")
    })
}
