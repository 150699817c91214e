//! The part of include/custom_sdpa.h that the binding uses, and the library that serves it.

use std::ffi::{CStr, c_char, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::{mem, ptr};

use pyo3::exceptions::{
    PyImportError, PyMemoryError, PyNotImplementedError, PyRuntimeError, PyValueError,
};
use pyo3::prelude::*;

pub const OK: i32 = 0;
pub const INVALID_ARGUMENT: i32 = 1;
pub const UNSUPPORTED: i32 = 2;
pub const OUT_OF_MEMORY: i32 = 3;

pub const HOST: i32 = 0;
pub const CUDA: i32 = 1;

pub const CAUSAL: u32 = 1;
pub const HAS_SCALE: u32 = 2;
pub const HAS_START_POS: u32 = 4;
pub const HAS_WINDOW_LEFT: u32 = 8;
pub const HAS_WINDOW_RIGHT: u32 = 16;
pub const BATCH_INVARIANT: u32 = 32;

pub const BUILT_WITH_CUDA: u32 = 2;

/// In the order of their codes.
pub const PRECISIONS: [&str; 4] = ["exact", "int8", "int8+fp8", "fp8"];

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Tensor {
    pub data: *mut c_void,
    pub dtype: i32,
    pub device: i16,
    pub ndim: i16,
    pub shape: [i64; 4],
    pub strides: [i64; 4],
}

/// A tensor argument, which is absent by default.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
pub struct Descriptor(pub *const Tensor);

#[repr(C)]
#[derive(Default)]
pub struct AttentionArgs {
    pub struct_size: u32,
    pub flags: u32,
    pub q: Descriptor,
    pub k: Descriptor,
    pub v: Descriptor,
    pub out: Descriptor,
    pub lse: Descriptor,
    pub attn_mask: Descriptor,
    pub scale: f64,
    pub start_pos: i64,
    pub start_positions: Descriptor,
    pub kv_lens: Descriptor,
    pub q_offsets: Descriptor,
    pub page_table: Descriptor,
    pub window_left: i64,
    pub window_right: i64,
    pub softcap: f64,
    pub sinks: Descriptor,
    pub q_scales: Descriptor,
    pub k_scales: Descriptor,
    pub v_scales: Descriptor,
    pub q_zero_points: Descriptor,
    pub k_zero_points: Descriptor,
    pub v_zero_points: Descriptor,
    pub key_scores: Descriptor,
    pub keep: i64,
    pub precision: i64,
    pub workspace: *mut c_void,
    pub workspace_size: usize,
    pub k_offsets: Descriptor,
    pub dropout_p: f64,
    pub dropout_seed: u64,
    pub dropout_offset: u64,
    pub key_indices: Descriptor,
    pub index_block_rows: i64,
    pub index_block_keys: i64,
    pub shared_prefix: i64,
    pub dropout_state: Descriptor,
}

#[repr(C)]
pub struct GradientArgs {
    pub struct_size: u32,
    pub flags: u32,
    pub grad_out: Descriptor,
    pub grad_lse: Descriptor,
    pub grad_q: Descriptor,
    pub grad_k: Descriptor,
    pub grad_v: Descriptor,
    pub grad_attn_mask: Descriptor,
    pub grad_sinks: Descriptor,
    pub grad_key_scores: Descriptor,
}

/// The four fields that `custom_sdpa_append_args` has for each cache.
#[repr(C)]
pub struct CacheWrite {
    pub tokens: Descriptor,
    pub cache: Descriptor,
    pub fixed_scales: Descriptor,
    pub token_scales: Descriptor,
}

#[repr(C)]
pub struct AppendArgs {
    pub struct_size: u32,
    pub flags: u32,
    pub key: CacheWrite,
    pub value: CacheWrite,
    pub start_pos: i64,
    pub start_positions: Descriptor,
    pub indices: Descriptor,
    pub q_offsets: Descriptor,
    pub page_table: Descriptor,
}

pub type Task = unsafe extern "C" fn(data: *mut c_void, index: usize);
pub type ParallelFor =
    unsafe extern "C" fn(pool: *mut c_void, count: usize, task: Task, data: *mut c_void);

#[repr(C)]
#[derive(Default)]
pub struct ContextOptions {
    pub struct_size: u32,
    pub device: i32,
    pub threads: i32,
    pub cuda_device: i32,
    pub stream: *mut c_void,
    pub parallel_for: Option<ParallelFor>,
    pub pool: *mut c_void,
    pub isa: *const c_char,
}

#[repr(C)]
#[derive(Default)]
pub struct Capabilities {
    pub struct_size: u32,
    pub threads: i32,
    pub version: *const c_char,
    pub isa: *const c_char,
    pub built_with: u32,
    pub cuda_devices: i32,
}

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Context(*mut c_void);

// SAFETY: a context serves calls from any thread.
unsafe impl Send for Context {}

impl Context {
    pub const PROCESS_WIDE: Self = Self(ptr::null_mut());
}

/// Declares a table of C functions that share a prefix, and how it is filled from a shared library.
macro_rules! functions {
    ($table:ident, $prefix:literal, $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)+) => {
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
        }

        impl $table {
            /// # Safety
            /// The library's functions have the types declared here, and it is never unloaded.
            unsafe fn find(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: the caller's promise.
                unsafe { Ok(Self { $($name: *library.get(concat!($prefix, stringify!($name)))?,)+ }) }
            }
        }
    };
}
pub(crate) use functions;

functions! {
    Library, "custom_sdpa_",
    fn attention(Context, *const AttentionArgs) -> i32;
    fn attention_backward(Context, *const AttentionArgs, *const GradientArgs) -> i32;
    fn workspace_size(Context, *const AttentionArgs, *mut usize) -> i32;
    fn kernel_name(Context, *const AttentionArgs, *mut *const c_char) -> i32;
    fn append(Context, *const AppendArgs) -> i32;
    fn merge(Context, Descriptor, Descriptor, usize, Descriptor, Descriptor) -> i32;
    fn key_scores(Context, Descriptor, Descriptor, Descriptor, Descriptor, Descriptor) -> i32;
    fn context_create(*const ContextOptions, *mut Context) -> i32;
    fn context_destroy(Context);
    fn context_set_stream(Context, *mut c_void) -> i32;
    fn get_capabilities(Context, *mut Capabilities) -> i32;
    fn last_error() -> *const c_char;
}

static LIBRARY: OnceLock<Library> = OnceLock::new();

/// Loads a shared library for good, and takes what is wanted from it.
///
/// # Safety
/// Loading the library is harmless.
pub unsafe fn open<T>(
    path: PathBuf,
    take: impl FnOnce(&libloading::Library) -> Result<T, libloading::Error>,
) -> PyResult<T> {
    // SAFETY: the caller's promise.
    let library = unsafe { libloading::Library::new(path) }.map(mem::ManuallyDrop::new);
    library.and_then(|library| take(&library)).map_err(|error| {
        let cause = std::error::Error::source(&error).unwrap_or(&error);
        PyImportError::new_err(cause.to_string())
    })
}

/// Takes the C functions from this file, which may be the binding's own.
#[pyfunction]
pub fn load_library(path: PathBuf) -> PyResult<()> {
    // SAFETY: whatever exports these names is this library, whose declarations never change.
    let library = unsafe { open(path, |library| Library::find(library)) }?;
    LIBRARY.get_or_init(|| library);
    Ok(())
}

pub fn library() -> &'static Library {
    LIBRARY.get().expect("importing the package loads the library")
}

/// The exception for a status that this thread has just been given.
pub fn check(status: i32) -> PyResult<()> {
    if status == OK {
        return Ok(());
    }
    // SAFETY: the message lives until this thread's next call.
    let message = unsafe { text((library().last_error)()) };
    Err(match status {
        INVALID_ARGUMENT => PyValueError::new_err(message),
        UNSUPPORTED => PyNotImplementedError::new_err(message),
        OUT_OF_MEMORY => PyMemoryError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    })
}

/// # Safety
/// `pointer` is a live C string.
pub unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}
