//! One call into the library: reads its arguments, keeps its arrays alive, and runs it.

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::abi::{self, Descriptor, check};
use crate::array::{Array, DType, Device, Format, Framework};
use crate::context::Context;
use crate::torch::{self, Admits};
use crate::{NeedsConversion, numpy};

pub type Object<'a, 'py> = &'a Bound<'py, PyAny>;

/// The first array decides the call's device, and the framework of its results.
pub struct Call {
    framework: Framework,
    pub device: Device,
    /// Unknown until a tensor is met.
    admits: Option<Admits>,
    /// Never reallocated, since the library's arguments point into it.
    descriptors: Vec<abi::Tensor>,
    arrays: Vec<Py<PyAny>>,
    written_tensors: Vec<Py<PyAny>>,
}

impl Call {
    /// A call of at most `arrays` arrays, and its first.
    pub fn new<'py>(
        name: &str,
        first: Object<'_, 'py>,
        arrays: usize,
        dispatched: bool,
    ) -> PyResult<(Self, Array<'py>)> {
        let mut call = Self {
            framework: Framework::NumPy,
            device: Device::Host,
            admits: dispatched.then_some(Admits::Any),
            descriptors: Vec::with_capacity(arrays),
            arrays: Vec::with_capacity(arrays),
            written_tensors: Vec::new(),
        };
        let first = call.read_anywhere(name, first)?;
        (call.framework, call.device) = (first.framework, first.device);
        Ok((call, first))
    }

    fn read_anywhere<'py>(&mut self, name: &str, object: Object<'_, 'py>) -> PyResult<Array<'py>> {
        if numpy::is_array(object)? {
            return numpy::read(name, object);
        }
        let Some(torch) = torch::of(object)? else {
            return Err(NeedsConversion::new_err(format!("{name} is no array")));
        };
        let admits = self.admits.map_or_else(|| torch.admits(object.py()), Ok)?;
        torch.read(name, object, *self.admits.insert(admits))
    }

    pub fn read<'py>(&mut self, name: &str, object: Object<'_, 'py>) -> PyResult<Array<'py>> {
        let array = self.read_anywhere(name, object)?;
        self.elsewhere(name, &array).map(PyValueError::new_err).map_or(Ok(array), Err)
    }

    fn elsewhere(&self, name: &str, array: &Array) -> Option<String> {
        (array.device != self.device)
            .then(|| format!("{name} is on device {}; expected {}", array.device, self.device))
    }

    /// Descriptors are consecutive in memory, in the order in which they were made.
    pub fn describe(&mut self, array: &Array) -> Descriptor {
        let index = self.descriptors.len();
        assert!(index < self.descriptors.capacity());
        self.descriptors.push(array.describe());
        self.arrays.push(array.object.clone().unbind());
        Descriptor(self.descriptors.as_ptr().wrapping_add(index))
    }

    fn describe_copy(&mut self, name: &str, array: &Array) -> PyResult<Descriptor> {
        let copy = match array.framework {
            Framework::NumPy => numpy::compact(array)?,
            Framework::Torch => array.object.call_method0("contiguous")?,
        };
        let copy = self.read(name, &copy)?;
        Ok(self.describe(&copy))
    }

    fn describe_input(&mut self, name: &str, array: &Array) -> PyResult<Descriptor> {
        if array.is_addressable {
            Ok(self.describe(array))
        } else {
            self.describe_copy(name, array)
        }
    }

    /// An input whose last dimension the library needs to be contiguous.
    pub fn rows(&mut self, name: &str, array: &Array) -> PyResult<Descriptor> {
        match array.has_contiguous_rows() {
            true => self.describe_input(name, array),
            false => self.describe_copy(name, array),
        }
    }

    pub fn input(&mut self, name: &str, object: Option<Object>) -> PyResult<Descriptor> {
        let Some(object) = object else { return Ok(Descriptor::default()) };
        let array = self.read(name, object)?;
        self.describe_input(name, &array)
    }

    /// Lengths, indices or factors, which the Python half can bring from anywhere.
    pub fn numbers(&mut self, name: &str, object: Option<Object>) -> PyResult<Descriptor> {
        let Some(object) = object else { return Ok(Descriptor::default()) };
        let array = self.read_anywhere(name, object);
        // A single number may have any type, so its rank counts before its type does.
        let is_single = match &array {
            Ok(array) => array.rank == 0,
            Err(_) => numpy::is_array(object)? && object.getattr("ndim")?.eq(0)?,
        };
        if is_single {
            let message = format!("{name} has no dimensions; expected at least one");
            return Err(NeedsConversion::new_err(message));
        }
        let array = array?;
        match self.elsewhere(name, &array) {
            Some(message) => Err(NeedsConversion::new_err(message)),
            None => self.describe_input(name, &array),
        }
    }

    /// Says that the bytes of the array that was described last are blocks, if they are.
    pub fn set_format(&mut self, name: &str, given: Option<&str>) -> PyResult<Option<Format>> {
        let cache = self.descriptors.last_mut().expect("the cache has been described");
        let dtype = DType::from_code(cache.dtype).expect("it was described with one of these");
        let format = Format::of(dtype, name, given)?;
        cache.dtype = format.as_ref().map_or(cache.dtype, Format::code);
        Ok(format)
    }

    /// One position for all sequences, or else the descriptor of one for each.
    pub fn start_pos(&mut self, object: Option<Object>) -> PyResult<(Option<i64>, Descriptor)> {
        match object {
            Some(number) if number.is_instance_of::<PyInt>() => {
                Ok((Some(integer("start_pos", number)?), Descriptor::default()))
            }
            _ => Ok((None, self.numbers("start_pos", object)?)),
        }
    }

    /// A caller's array that the library will write.
    pub fn output(&mut self, name: &str, object: Option<Object>) -> PyResult<Descriptor> {
        let Some(object) = object else { return Ok(Descriptor::default()) };
        let array = self.read(name, object)?;
        if !array.is_writable {
            let message = format!("{name} is read-only; expected an array that can be written");
            return Err(PyValueError::new_err(message));
        }
        if !array.is_addressable {
            let message = format!("{name} is misaligned or reversed; expected a plain view");
            return Err(PyValueError::new_err(message));
        }
        if array.framework == Framework::Torch {
            self.written_tensors.push(object.clone().unbind());
        }
        Ok(self.describe(&array))
    }

    /// Calls the library without the GIL.
    ///
    /// # Safety
    /// `function` touches nothing of Python's but the memory of this call's arrays.
    pub unsafe fn run(
        &self,
        context: &Context,
        py: Python,
        function: impl Fn(abi::Context) -> i32,
    ) -> PyResult<()> {
        struct SameThread<T>(T);
        // SAFETY: `detach` stays on this thread. It asks for `Send` to keep Python's objects out,
        // which the caller promises.
        unsafe impl<T> Send for SameThread<T> {}
        let attempt = || {
            let job = SameThread(|| function(context.raw));
            py.detach(move || ({ job }.0)())
        };
        let mut status = attempt();
        // The driver loads kernels and small scratch into memory that PyTorch's cache may hold.
        if status == abi::OUT_OF_MEMORY && self.device != Device::Host {
            torch::loaded(py).empty_cuda_cache(py)?;
            status = attempt();
        }
        check(status)?;
        let mut written = self.written_tensors.iter();
        written.try_for_each(|tensor| torch::loaded(py).mark_written(tensor.bind(py)))
    }

    pub fn context<'py>(&self, py: Python<'py>) -> PyResult<Context<'py>> {
        Context::acquire(py, self.framework, self.device)
    }
}

/// A new array of `like`'s framework and device. A tensor of four dimensions is laid out as `like`
/// is, and anything else is row-major.
pub fn allocate<'py>(
    like: &Array<'py>,
    shape: &[i64],
    dtype: DType,
    zeroed: bool,
) -> PyResult<Array<'py>> {
    if like.framework == Framework::NumPy {
        return numpy::read("a result", &numpy::allocate(like, shape, dtype, zeroed)?);
    }
    let row_major = |dim: usize| {
        shape.iter().skip(dim + 1).fold(1, |stride: i64, &size| stride.saturating_mul(size.max(1)))
    };
    let strides = match shape.try_into() {
        Ok(shape) => torch::strides_like(shape, like),
        Err(_) => std::array::from_fn(row_major),
    };
    let layout = (shape, &strides[..shape.len()]);
    torch::loaded(like.object.py()).allocate(like, layout, dtype, zeroed)
}

pub fn require_four_dimensions(name: &str, array: &Array) -> PyResult<()> {
    if array.rank == 4 {
        return Ok(());
    }
    let shape = array.object.getattr(intern!(array.object.py(), "shape"))?;
    Err(NeedsConversion::new_err(format!("{name} has shape {shape}; expected [B,H,S,D]")))
}

pub fn integer(name: &str, object: Object) -> PyResult<i64> {
    object.extract().map_err(|error: PyErr| {
        if error.is_instance_of::<PyOverflowError>(object.py()) {
            let message = format!("{name} is {object}; expected an integer that fits in 64 bits");
            return PyValueError::new_err(message);
        }
        PyTypeError::new_err(format!("{name} is {object:?}; expected an integer"))
    })
}
