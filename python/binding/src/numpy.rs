//! NumPy arrays, with ml_dtypes' bfloat16 and float8_e4m3fn.

use std::ffi::{c_char, c_int, c_void};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyDict, PyTuple, PyType};

use crate::array::{Array, DType, Device, Framework, four};

/// What `__array_struct__` holds. The buffer protocol would not do, since it has no bfloat16.
#[repr(C)]
struct ArrayInterface {
    two: c_int,
    rank: c_int,
    kind: c_char,
    item_size: c_int,
    flags: c_int,
    shape: *const isize,
    byte_strides: *const isize,
    data: *mut c_void,
}

const ALIGNED: c_int = 0x100;
const WRITABLE: c_int = 0x400;

/// Whether this is an `ndarray` itself, and not a subclass.
pub fn is_array(object: &Bound<PyAny>) -> PyResult<bool> {
    static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    Ok(object.is_exact_instance(NDARRAY.import(object.py(), "numpy", "ndarray")?))
}

pub fn read<'py>(name: &str, object: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
    let dtype = dtype(object)?.ok_or_else(|| DType::refusal(name, object))?;
    let capsule = object.getattr(intern!(object.py(), "__array_struct__"))?;
    let pointer = capsule.cast::<PyCapsule>()?.pointer_checked(None)?;
    // SAFETY: NumPy documents the capsule's contents, which live as long as it does.
    let interface = unsafe { pointer.cast::<ArrayInterface>().as_ref() };
    let rank = interface.rank as usize;
    // SAFETY: the shape and the strides each have `rank` values.
    let values = |first: *const isize| (0..rank).map(move |dim| unsafe { *first.add(dim) } as i64);
    Ok(Array {
        object: object.clone(),
        framework: Framework::NumPy,
        device: Device::Host,
        dtype,
        data: interface.data,
        rank,
        shape: four(name, values(interface.shape))?,
        strides: four(name, values(interface.byte_strides).map(|bytes| bytes / dtype.size))?,
        is_addressable: interface.flags & ALIGNED != 0
            && values(interface.byte_strides).all(|bytes| bytes >= 0),
        is_writable: interface.flags & WRITABLE != 0,
    })
}

fn dtype(array: &Bound<PyAny>) -> PyResult<Option<DType>> {
    // NumPy takes microseconds to spell a type's name.
    static CODES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let py = array.py();
    let codes = CODES.get_or_init(py, || PyDict::new(py).unbind()).bind(py);
    let dtype = array.getattr(intern!(py, "dtype"))?;
    if let Some(code) = codes.get_item(&dtype)? {
        return Ok(DType::from_code(code.extract()?));
    }
    let is_native = dtype.getattr("isnative")?.is_truthy()?;
    let found = DType::from_name(dtype.getattr("name")?.extract()?).filter(|_| is_native);
    found.map(|found| codes.set_item(&dtype, found.code)).transpose()?;
    Ok(found)
}

/// A row-major copy.
pub fn compact<'py>(array: &Array<'py>) -> PyResult<Bound<'py, PyAny>> {
    array.object.call_method0("copy")
}

/// A row-major array.
pub fn allocate<'py>(
    beside: &Array<'py>,
    shape: &[i64],
    dtype: DType,
    zeroed: bool,
) -> PyResult<Bound<'py, PyAny>> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static ZEROS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = beside.object.py();
    let make = match zeroed {
        true => ZEROS.import(py, "numpy", "zeros")?,
        false => EMPTY.import(py, "numpy", "empty")?,
    };
    let shape = PyTuple::new(py, shape)?;
    match dtype == beside.dtype {
        true => make.call1((shape, beside.object.getattr(intern!(py, "dtype"))?)),
        false => make.call1((shape, dtype.name)),
    }
}
