//! An array of either framework, as the library needs to know it.

use std::ffi::c_void;
use std::fmt;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::{NeedsConversion, abi};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DType {
    /// The library's, which is also PyTorch's.
    pub code: i32,
    /// What NumPy, ml_dtypes and PyTorch all call it.
    pub name: &'static str,
    pub size: i64,
}

impl DType {
    pub const FLOAT32: Self = Self { code: 6, name: "float32", size: 4 };
    pub const INT8: Self = Self { code: 1, name: "int8", size: 1 };
    const UINT8: Self = Self { code: 0, name: "uint8", size: 1 };
    const ALL: [Self; 9] = [
        Self::FLOAT32,
        Self { code: 5, name: "float16", size: 2 },
        Self { code: 15, name: "bfloat16", size: 2 },
        Self::INT8,
        Self::UINT8,
        Self { code: 24, name: "float8_e4m3fn", size: 1 },
        Self { code: 11, name: "bool", size: 1 },
        Self { code: 3, name: "int32", size: 4 },
        Self { code: 4, name: "int64", size: 8 },
    ];

    pub fn from_code(code: i32) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.code == code)
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.name == name)
    }

    /// The error for an array whose type is none of these.
    pub fn refusal(name: &str, array: &Bound<PyAny>) -> PyErr {
        let known = Self::ALL.map(|dtype| dtype.name).join(", ");
        array.getattr("dtype").map_or_else(
            |error| error,
            |dtype| {
                let message = format!("{name} has dtype {dtype}; the library's types are {known}");
                PyTypeError::new_err(message)
            },
        )
    }
}

/// A block format of a uint8 cache, whose last dimension is a row's bytes.
pub struct Format {
    name: &'static str,
    code: i32,
    block_bytes: i64,
}

impl Format {
    const BLOCK_VALUES: i64 = 32;
    const ALL: [Self; 2] = [
        Self { name: "q8_0", code: 108, block_bytes: 34 },
        Self { name: "q4_0", code: 104, block_bytes: 18 },
    ];

    /// The format that the argument `name` gives a cache. A uint8 one needs it, and no other may.
    pub fn of(cache: DType, name: &str, given: Option<&str>) -> PyResult<Option<Self>> {
        let format = Self::ALL.into_iter().find(|format| Some(format.name) == given);
        let message = match (given, cache == DType::UINT8) {
            (None, false) => return Ok(None),
            (Some(_), true) if format.is_some() => return Ok(format),
            (None, true) => format!("a cache is uint8 but {name} is None; expected q8_0 or q4_0"),
            (Some(given), true) => format!("{name} is '{given}'; expected q8_0 or q4_0"),
            (Some(given), false) => {
                format!("{name} is '{given}' for a cache of {}; expected uint8", cache.name)
            }
        };
        Err(PyValueError::new_err(message))
    }

    pub fn code(&self) -> i32 {
        self.code
    }

    pub fn head_size(&self, row_bytes: i64) -> i64 {
        row_bytes / self.block_bytes * Self::BLOCK_VALUES
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Device {
    Host,
    Cuda(i32),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Host => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Framework {
    NumPy,
    Torch,
}

pub struct Array<'py> {
    pub object: Bound<'py, PyAny>,
    pub framework: Framework,
    pub device: Device,
    pub dtype: DType,
    pub data: *mut c_void,
    pub rank: usize,
    /// Padded with 1 past `rank`, as the strides are.
    pub shape: [i64; 4],
    /// In elements.
    pub strides: [i64; 4],
    /// Aligned, and with no negative stride.
    pub is_addressable: bool,
    pub is_writable: bool,
}

impl Array<'_> {
    pub fn has_contiguous_rows(&self) -> bool {
        let last = self.rank.saturating_sub(1);
        self.strides[last] == 1 || self.shape[last] <= 1
    }

    /// Elements from the first to the last.
    pub fn span(&self) -> i64 {
        if self.shape.contains(&0) {
            return 0;
        }
        let steps = self.shape.iter().zip(self.strides).map(|(size, stride)| (size - 1) * stride);
        1 + steps.sum::<i64>()
    }

    pub fn describe(&self) -> abi::Tensor {
        let device = if self.device == Device::Host { abi::HOST } else { abi::CUDA };
        abi::Tensor {
            data: self.data,
            dtype: self.dtype.code,
            device: device as i16,
            ndim: self.rank.max(1) as i16,
            shape: self.shape,
            strides: self.strides,
        }
    }
}

/// Sizes or strides, padded with 1.
pub fn four(name: &str, values: impl ExactSizeIterator<Item = i64>) -> PyResult<[i64; 4]> {
    let rank = values.len();
    if rank > 4 {
        let message = format!("{name} has {rank} dimensions; expected at most 4");
        return Err(NeedsConversion::new_err(message));
    }
    let mut padded = [1; 4];
    padded.iter_mut().zip(values).for_each(|(slot, value)| *slot = value);
    Ok(padded)
}
