//! torch tensors and PyTorch's threads, through the C functions that libtorch keeps stable. The
//! binding so needs PyTorch neither to be built nor to be imported.

use std::cmp::Reverse;
use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};
use std::{ptr, slice};

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyTuple};

use crate::array::{Array, DType, Device, Framework, four};
use crate::{NeedsConversion, abi};

/// An `at::Tensor*`. The tensor that it points to is one word, the address of its `TensorImpl`.
type Handle = *const usize;
type Getter<T> = unsafe extern "C" fn(Handle, *mut T) -> i32;

abi::functions! {
    Getters, "aoti_torch_get_",
    fn dtype(Handle, *mut i32) -> i32;
    fn device_type(Handle, *mut i32) -> i32;
    fn device_index(Handle, *mut i32) -> i32;
    fn dim(Handle, *mut i64) -> i32;
    fn sizes(Handle, *mut *const i64) -> i32;
    fn strides(Handle, *mut *const i64) -> i32;
    fn storage_size(Handle, *mut i64) -> i32;
    fn storage_offset(Handle, *mut i64) -> i32;
    fn data_ptr(Handle, *mut *mut c_void) -> i32;
}

type Range = unsafe extern "C" fn(begin: i64, end: i64, data: *mut c_void);
type ParallelFor =
    unsafe extern "C" fn(begin: i64, end: i64, grain: i64, body: Range, data: *mut c_void) -> i32;

pub struct Torch {
    /// `custom_sdpa._eager`.
    eager: Py<PyModule>,
    module: Py<PyModule>,
    tensor_type: Py<PyAny>,
    empty_like: Py<PyAny>,
    plain_types: [Py<PyAny>; 2],
    getters: Getters,
    /// PyTorch exports it from version 2.10.
    parallel_for: Option<ParallelFor>,
    /// For each type, device and rank, the guards of the plain tensors met so far.
    guards: Mutex<Vec<(u32, Py<PyAny>)>>,
}

static TORCH: PyOnceLock<Torch> = PyOnceLock::new();

/// Lets later calls take tensors. `eager` is the module that says which of them are plain.
#[pyfunction]
pub fn load_torch(eager: Bound<PyModule>) -> PyResult<()> {
    let py = eager.py();
    let module = py.import("torch")?;
    let path = module.getattr("_C")?.getattr("__file__")?.extract()?;
    // SAFETY: the file is loaded already, and the declarations above are those of its stable ABI.
    let (getters, parallel_for) = unsafe {
        abi::open(path, |library| {
            Ok((Getters::find(library)?, library.get("torch_parallel_for").ok().map(|f| *f)))
        })
    }?;
    let torch = Torch {
        plain_types: eager.getattr("PLAIN_TYPES")?.extract()?,
        eager: eager.unbind(),
        tensor_type: module.getattr("Tensor")?.unbind(),
        empty_like: module.getattr("empty_like")?.unbind(),
        module: module.unbind(),
        getters,
        parallel_for,
        guards: Mutex::default(),
    };
    TORCH.get_or_init(py, || torch);
    Ok(())
}

/// PyTorch, if this is one of its tensors.
pub fn of(object: &Bound<PyAny>) -> PyResult<Option<&'static Torch>> {
    let Some(torch) = TORCH.get(object.py()) else { return Ok(None) };
    Ok(object.is_instance(torch.tensor_type.bind(object.py()))?.then_some(torch))
}

/// PyTorch, for a caller that holds a tensor.
pub fn loaded(py: Python) -> &'static Torch {
    TORCH.get(py).expect("a tensor has been read")
}

/// Which tensors a call may read directly.
#[derive(Clone, Copy)]
pub enum Admits {
    /// PyTorch's dispatcher has already done all that they ask for.
    Any,
    Plain,
    /// Autograd is recording.
    PlainWithoutGradient,
}

impl Torch {
    /// What the calling thread's state allows.
    pub fn admits(&self, py: Python) -> PyResult<Admits> {
        if !self.eager.bind(py).call_method0(intern!(py, "has_no_mode"))?.is_truthy()? {
            return Err(NeedsConversion::new_err("a mode of PyTorch's is active"));
        }
        let records = self.module.bind(py).call_method0(intern!(py, "is_grad_enabled"))?;
        Ok(if records.is_truthy()? { Admits::PlainWithoutGradient } else { Admits::Plain })
    }

    pub fn read<'py>(
        &self,
        name: &str,
        object: &Bound<'py, PyAny>,
        admits: Admits,
    ) -> PyResult<Array<'py>> {
        let getters = &self.getters;
        let tensor = Reader::new(name, object)?;
        if !self.is_admitted(object, &tensor, admits)? {
            let message = format!("{name} is a tensor that needs PyTorch's dispatcher");
            return Err(NeedsConversion::new_err(message));
        }
        let (code, rank) = (tensor.get(getters.dtype)?, tensor.get(getters.dim)? as usize);
        let device = match (tensor.get(getters.device_type)?, tensor.get(getters.device_index)?) {
            (abi::HOST, _) => Device::Host,
            (abi::CUDA, ordinal) => Device::Cuda(ordinal),
            _ => {
                let device = object.getattr("device")?;
                let message = format!("{name} is on device {device}; expected the CPU or CUDA");
                return Err(PyValueError::new_err(message));
            }
        };
        let values = |getter| -> PyResult<_> {
            // SAFETY: a tensor has `rank` sizes and strides, and nothing runs that could change it.
            four(name, unsafe { slice::from_raw_parts(tensor.get(getter)?, rank) }.iter().copied())
        };
        let mut array = Array {
            object: object.clone(),
            framework: Framework::Torch,
            device,
            dtype: DType::from_code(code).ok_or_else(|| DType::refusal(name, object))?,
            data: ptr::null_mut(),
            rank,
            shape: values(getters.sizes)?,
            strides: values(getters.strides)?,
            is_addressable: true,
            is_writable: true,
        };
        if array.span() > 0 {
            let needed = (tensor.get(getters.storage_offset)? + array.span()) * array.dtype.size;
            let held = tensor.get(getters.storage_size)?;
            if held < needed {
                let message = format!("{name} has a storage of {held} bytes; expected {needed}");
                return Err(PyValueError::new_err(message));
            }
            array.data = tensor.get(getters.data_ptr)?;
        }
        Ok(array)
    }

    fn is_admitted(
        &self,
        tensor: &Bound<PyAny>,
        reader: &Reader,
        admits: Admits,
    ) -> PyResult<bool> {
        let needs_gradient = || tensor.getattr(intern!(tensor.py(), "requires_grad"))?.is_truthy();
        Ok(match admits {
            Admits::Any => true,
            Admits::Plain => self.is_plain(tensor, reader)?,
            Admits::PlainWithoutGradient => self.is_plain(tensor, reader)? && !needs_gradient()?,
        })
    }

    /// The full test takes microseconds, so each tensor that passes leaves a guard, which knows the
    /// next one like it in a tenth of that.
    fn is_plain(&self, tensor: &Bound<PyAny>, reader: &Reader) -> PyResult<bool> {
        let (py, getters) = (tensor.py(), &self.getters);
        // A guard ends the process if it is shown a tensor that has no strides.
        let has_plain_type =
            self.plain_types.iter().any(|plain| tensor.is_exact_instance(plain.bind(py)));
        if !has_plain_type || reader.get(getters.strides).is_err() {
            return Ok(false);
        }
        let kind = u32::from_le_bytes([
            reader.get(getters.dtype)? as u8,
            reader.get(getters.dim)? as u8,
            reader.get(getters.device_type)? as u8,
            reader.get(getters.device_index)? as u8,
        ]);
        // A guard may let other threads run, so none is called under the lock.
        let guards = || self.guards.lock().unwrap_or_else(PoisonError::into_inner);
        let nth_guard = |nth| {
            let guards = guards();
            let mut of_kind = guards.iter().filter(|(other, _)| *other == kind);
            of_kind.nth(nth).map(|(_, guard)| guard.clone_ref(py))
        };
        for guard in (0..).map_while(nth_guard) {
            if guard.into_bound(py).call1((tensor,))?.is_truthy()? {
                return Ok(true);
            }
        }
        let guard = self.eager.bind(py).call_method1("guard_if_plain", (tensor,))?;
        if !guard.is_none() {
            guards().push((kind, guard.clone().unbind()));
        }
        Ok(!guard.is_none())
    }

    /// A tensor on `beside`'s device, with no gaps, and with the strides given.
    pub fn allocate<'py>(
        &self,
        beside: &Array<'py>,
        (shape, strides): (&[i64], &[i64]),
        dtype: DType,
        zeroed: bool,
    ) -> PyResult<Array<'py>> {
        let py = beside.object.py();
        let rank = beside.rank;
        let same_layout = (shape, strides) == (&beside.shape[..rank], &beside.strides[..rank]);
        let tensor = if same_layout && dtype == beside.dtype {
            // The usual case, and the quickest for PyTorch to parse.
            self.empty_like.bind(py).call1((&beside.object,))?
        } else {
            let options = match dtype == beside.dtype {
                true => None,
                false => Some([("dtype", self.module.getattr(py, dtype.name)?)].into_py_dict(py)?),
            };
            let layout = (PyTuple::new(py, shape)?, PyTuple::new(py, strides)?);
            beside.object.call_method(intern!(py, "new_empty_strided"), layout, options.as_ref())?
        };
        let array = Array {
            data: Reader::new("a result", &tensor)?.get(self.getters.data_ptr)?,
            object: tensor,
            dtype,
            rank: shape.len(),
            shape: four("a result", shape.iter().copied())?,
            strides: four("a result", strides.iter().copied())?,
            is_addressable: true,
            is_writable: true,
            ..*beside
        };
        if array.device == Device::Host {
            ask_for_huge_pages(array.data, (array.span() * dtype.size) as usize);
        }
        if zeroed {
            array.object.call_method0(intern!(py, "zero_"))?;
        }
        Ok(array)
    }

    /// Tells autograd that a tensor has been written in place.
    pub fn mark_written(&self, tensor: &Bound<PyAny>) -> PyResult<()> {
        let py = tensor.py();
        self.eager.bind(py).call_method1(intern!(py, "increment_version"), (tensor,)).map(drop)
    }

    pub fn thread_count(&self, py: Python) -> PyResult<i32> {
        self.module.bind(py).call_method0(intern!(py, "get_num_threads"))?.extract()
    }

    /// PyTorch's thread pool, as a context's `parallel_for` and `pool`.
    pub fn thread_pool(&self) -> Option<(abi::ParallelFor, *mut c_void)> {
        self.parallel_for.map(|function| (run_tasks as abi::ParallelFor, function as *mut c_void))
    }

    pub fn current_stream(&self, py: Python, ordinal: i32) -> PyResult<*mut c_void> {
        // `torch.cuda.current_stream` takes longer than all the rest of a call.
        let internals = self.module.bind(py).getattr(intern!(py, "_C"))?;
        let stream =
            internals.call_method1(intern!(py, "_cuda_getCurrentRawStream"), (ordinal,))?;
        Ok(ptr::with_exposed_provenance_mut(stream.extract()?))
    }

    /// Returns the memory that PyTorch's allocator has cached to the CUDA driver.
    pub fn empty_cuda_cache(&self, py: Python) -> PyResult<()> {
        self.module.bind(py).getattr("cuda")?.call_method0("empty_cache").map(drop)
    }
}

struct Reader<'a> {
    name: &'a str,
    /// Of a `TensorImpl` that outlives the reader.
    address: usize,
}

impl<'a> Reader<'a> {
    fn new(name: &'a str, tensor: &Bound<PyAny>) -> PyResult<Self> {
        Ok(Self { name, address: tensor.getattr(intern!(tensor.py(), "_cdata"))?.extract()? })
    }

    fn get<T: Default>(&self, getter: Getter<T>) -> PyResult<T> {
        let mut value = T::default();
        // SAFETY: see `Handle`. A getter catches its exceptions, and keeps no pointer.
        match unsafe { getter(&self.address, &mut value) } {
            0 => Ok(value),
            _ => Err(PyValueError::new_err(format!("{} has no memory of its own", self.name))),
        }
    }
}

/// The strides of a `[B,H,S,D]` tensor with no gaps, whose first three dimensions lie in the order
/// of `like`'s. `_new_result` in the Python half states the same rule for traced calls.
pub fn strides_like(shape: [i64; 4], like: &Array) -> [i64; 4] {
    let mut order = [0, 1, 2];
    if (0..3).all(|dim| like.strides[dim] != 0 || like.shape[dim] == 1) {
        order.sort_by_key(|&dim| Reverse(like.strides[dim]));
    }
    let (mut strides, mut stride) = ([1; 4], shape[3].max(1));
    for dim in order.into_iter().rev() {
        strides[dim] = stride;
        stride = stride.saturating_mul(shape[dim].max(1));
    }
    strides
}

/// An `abi::ParallelFor` whose pool is `torch_parallel_for`.
unsafe extern "C" fn run_tasks(
    pool: *mut c_void,
    count: usize,
    task: abi::Task,
    data: *mut c_void,
) {
    unsafe extern "C" fn run_range(begin: i64, end: i64, job: *mut c_void) {
        // SAFETY: this is the pair below, which outlives the parallel region.
        let (task, data) = unsafe { *job.cast::<(abi::Task, *mut c_void)>() };
        // SAFETY: the library's task takes its own data and any index below the count.
        (begin..end).for_each(|index| unsafe { task(data, index as usize) });
    }
    let mut job = (task, data);
    // SAFETY: `Torch::thread_pool` made `pool` from this type. If it fails, the library runs
    // whatever is left on the calling thread.
    unsafe {
        let parallel_for = std::mem::transmute::<*mut c_void, ParallelFor>(pool);
        parallel_for(0, count as i64, 1, run_range, (&raw mut job).cast());
    }
}

/// As NumPy does. Faulting a result in by small pages can take a tenth of a prefill's time.
fn ask_for_huge_pages(data: *mut c_void, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    if bytes >= 2 * HUGE_PAGE {
        let skipped = data.addr().wrapping_neg() % HUGE_PAGE;
        let _pages = (data.wrapping_byte_add(skipped), (bytes - skipped) / HUGE_PAGE * HUGE_PAGE);
        // SAFETY: the pages lie within the allocation, and the advice changes no contents.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(_pages.0, _pages.1, libc::MADV_HUGEPAGE)
        };
    }
}
