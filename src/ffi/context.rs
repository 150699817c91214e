//! Contexts: those that callers create, and the process-wide one.

use std::cell::UnsafeCell;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError, TryLockError};

use super::guard::guard;
use super::types::{device, read_struct, result_slot, struct_size};
use crate::context::{Context, CpuOptions};
use crate::error::{Result, error, require};
use crate::memory::try_box;
use crate::os;
use crate::tensor::Device;
use crate::threads::ParallelFor;

/// Owns the threads, scratch and kernels of one device. It serves one call at a time, from any
/// thread. Wherever a function takes one, NULL is the process-wide CPU context, at which
/// concurrent callers take turns.
pub struct custom_sdpa_context(Mutex<Context>);

/// One share of a call's work.
pub type custom_sdpa_task = unsafe extern "C" fn(task_data: *mut c_void, index: usize);

/// A host's thread pool: calls task(task_data, i) for each i below count, on any threads and in
/// any order, and returns when all those calls have. No task needs another to run, though one
/// may spin for up to 0.1 ms for a share of what follows the others.
pub type custom_sdpa_parallel_for = Option<
    unsafe extern "C" fn(
        pool: *mut c_void,
        count: usize,
        task: custom_sdpa_task,
        task_data: *mut c_void,
    ),
>;

/// Zero it, set struct_size, and then what you need.
#[repr(C)]
pub struct custom_sdpa_context_options {
    /// sizeof(custom_sdpa_context_options).
    pub struct_size: u32,
    /// CUSTOM_SDPA_HOST or CUSTOM_SDPA_CUDA. The other device's fields must be zero.
    pub device: i32,
    /// CPU: the most threads to use, the caller among them. 0: CUSTOM_SDPA_THREADS, or the cores
    /// that the process has, within its cgroup's quota.
    pub threads: i32,
    /// CUDA: the device's ordinal, or -1 for the calling thread's current device. That thread's
    /// CUDA context is borrowed if it is for this device; otherwise the primary context is used.
    pub cuda_device: i32,
    /// CUDA: the CUstream or cudaStream_t to queue work on.
    pub stream: *mut c_void,
    /// CPU: runs work on the host's pool. The context then starts no threads.
    pub parallel_for: custom_sdpa_parallel_for,
    /// CPU: parallel_for's first argument.
    pub pool: *mut c_void,
    /// CPU: the highest path to use, in place of CUSTOM_SDPA_ISA.
    pub isa: *const c_char,
}

/// What this build and this machine offer. Set struct_size before the call.
#[repr(C)]
pub struct custom_sdpa_capabilities {
    /// sizeof(custom_sdpa_capabilities).
    pub struct_size: u32,
    /// The context's threads; 0 on CUDA.
    pub threads: i32,
    /// "major.minor.patch".
    pub version: *const c_char,
    /// The context's CPU path, as CUSTOM_SDPA_ISA names it; "" on CUDA.
    pub isa: *const c_char,
    /// CUSTOM_SDPA_BUILT_* bits.
    pub built_with: u32,
    /// 0 without a driver, and in a build without CUDA.
    pub cuda_devices: i32,
}

/// built_with: custom_sdpa_gemm_out works.
pub const CUSTOM_SDPA_BUILT_WITH_BLAS: u32 = 1;
/// built_with: the CUDA kernels are there.
pub const CUSTOM_SDPA_BUILT_WITH_CUDA: u32 = 2;

/// Creates a context in *ctx, or sets *ctx to NULL. NULL options give a default CPU context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_context_create(
    options: *const custom_sdpa_context_options,
    ctx: *mut *mut custom_sdpa_context,
) -> i32 {
    // SAFETY: the pointers are as the header asks.
    guard(|| unsafe {
        let slot = result_slot("ctx", ctx)?.write(ptr::null_mut());
        let context = match options.is_null() {
            true => Context::cpu(CpuOptions::default())?,
            false => create(read_struct("options", options)?)?,
        };
        *slot = Box::into_raw(try_box(custom_sdpa_context(Mutex::new(context)))?);
        Ok(())
    })
}

/// Ends the context's threads and frees its scratch. Its GPU work must have finished, and graphs
/// that captured its calls must not be replayed. NULL is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_context_destroy(ctx: *mut custom_sdpa_context) {
    guard(|| {
        // SAFETY: a context is a box from `custom_sdpa_context_create`.
        drop((!ctx.is_null()).then(|| unsafe { Box::from_raw(ctx) }));
        Ok(())
    });
}

/// Queues a CUDA context's later calls on this CUstream or cudaStream_t.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_context_set_stream(
    ctx: *mut custom_sdpa_context,
    stream: *mut c_void,
) -> i32 {
    // SAFETY: the pointers are as the header asks.
    unsafe { with_context(ctx, |context| context.set_stream(stream)) }
}

/// Fills in *capabilities. Its strings are static. Counting CUDA devices starts the driver.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_get_capabilities(
    ctx: *mut custom_sdpa_context,
    capabilities: *mut custom_sdpa_capabilities,
) -> i32 {
    #[cfg(feature = "cuda")]
    let cuda_devices = || crate::float_mode::FloatMode::suspended(crate::cuda::device_count);
    #[cfg(not(feature = "cuda"))]
    let cuda_devices = || 0usize;
    let bit = |built: bool, bit: u32| if built { bit } else { 0 };
    // SAFETY: the pointers are as the header asks, and no more is written than the struct's size.
    unsafe {
        with_context(ctx, |context| {
            let size = struct_size("capabilities", capabilities)?;
            let ours = custom_sdpa_capabilities {
                struct_size: size as u32,
                threads: context.host().map_or(0, |host| host.threads.count() as i32),
                version: concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast(),
                isa: context.host().map_or(c"", |host| host.isa.name()).as_ptr(),
                built_with: bit(cfg!(feature = "blas"), CUSTOM_SDPA_BUILT_WITH_BLAS)
                    | bit(cfg!(feature = "cuda"), CUSTOM_SDPA_BUILT_WITH_CUDA),
                cuda_devices: cuda_devices() as i32,
            };
            let theirs = capabilities.cast::<u8>();
            theirs.write_bytes(0, size);
            theirs.copy_from((&raw const ours).cast(), size.min(size_of_val(&ours)));
            Ok(())
        })
    }
}

/// The body of an entry point that takes a context.
///
/// # Safety
/// `ctx` is NULL or a live context.
pub unsafe fn with_context(
    ctx: *mut custom_sdpa_context,
    body: impl FnOnce(&mut Context) -> Result<()>,
) -> i32 {
    // SAFETY: the caller's promise.
    guard(|| match unsafe { ctx.as_ref() }.map(|ctx| ctx.0.try_lock()) {
        None => PROCESS_WIDE.with(body),
        Some(Ok(mut context)) => body(&mut context),
        // A context holds nothing that a panic could leave half made.
        Some(Err(TryLockError::Poisoned(context))) => body(&mut context.into_inner()),
        Some(Err(TryLockError::WouldBlock)) => {
            Err(error!(InvalidArgument, "ctx is serving another call; expected one call at a time"))
        }
    })
}

/// # Safety
/// The options' pointers are as the header asks.
unsafe fn create(options: custom_sdpa_context_options) -> Result<Context> {
    let custom_sdpa_context_options {
        threads, cuda_device, stream, parallel_for, pool, isa, ..
    } = options;
    if device("options", options.device)? == Device::Cuda {
        require!(
            threads == 0 && parallel_for.is_none() && isa.is_null(),
            "threads, parallel_for or isa is set for a CUDA context; expected them zero"
        );
        require!(cuda_device >= -1, "cuda_device is {cuda_device}; expected an ordinal, or -1");
        let mut context = Context::cuda(cuda_device.try_into().ok())?;
        // SAFETY: the caller's promise.
        unsafe { context.set_stream(stream) }?;
        return Ok(context);
    }
    require!(
        cuda_device == 0 && stream.is_null(),
        "cuda_device or stream is set for a CPU context; expected them zero"
    );
    require!(threads >= 0, "threads is {threads}; expected 0 or more");
    // SAFETY: the caller's promise.
    let isa =
        (!isa.is_null()).then(|| unsafe { CStr::from_ptr(isa) }.to_str().unwrap_or("<not UTF-8>"));
    Context::cpu(CpuOptions {
        threads: threads as usize,
        parallel_for: adapt(parallel_for, pool)?,
        isa,
        tuning: None,
    })
}

fn adapt(parallel_for: custom_sdpa_parallel_for, pool: *mut c_void) -> Result<Option<ParallelFor>> {
    type Body<'a> = &'a (dyn Fn(usize) + Sync);
    unsafe extern "C" fn task(body: *mut c_void, index: usize) {
        // SAFETY: the host passes back what it was given below, before that call returns.
        unsafe { (*body.cast::<Body>())(index) }
    }
    let Some(parallel_for) = parallel_for else { return Ok(None) };
    let pool = pool.expose_provenance();
    Ok(Some(try_box(move |count: usize, mut body: Body| {
        // SAFETY: the host's function is called as the header describes.
        unsafe {
            parallel_for(
                ptr::with_exposed_provenance_mut(pool),
                count,
                task,
                (&raw mut body).cast(),
            )
        }
    })?))
}

struct ProcessWide {
    /// In a cell so that a forked child can replace it: a thread that is gone may hold the lock.
    context: UnsafeCell<Mutex<Option<Context>>>,
    hooks_registered: AtomicBool,
}

// SAFETY: the cell is written only in a forked child, which has one thread.
unsafe impl Sync for ProcessWide {}

static PROCESS_WIDE: ProcessWide = ProcessWide {
    context: UnsafeCell::new(Mutex::new(None)),
    hooks_registered: AtomicBool::new(false),
};

impl ProcessWide {
    fn with(&self, body: impl FnOnce(&mut Context) -> Result<()>) -> Result<()> {
        // Before the lock is first taken. Two racing threads may both register, which is harmless.
        if !self.hooks_registered.load(Relaxed) {
            os::register_hooks(Self::end_threads, Self::start_afresh)?;
            self.hooks_registered.store(true, Relaxed);
        }
        match &mut *self.mutex().lock().unwrap_or_else(PoisonError::into_inner) {
            Some(context) => body(context),
            empty => body(empty.insert(Context::cpu(CpuOptions::default())?)),
        }
    }

    fn mutex(&self) -> &Mutex<Option<Context>> {
        // SAFETY: see `Sync` above.
        unsafe { &*self.context.get() }
    }

    /// Workers must not outlive the code that they run.
    extern "C" fn end_threads() {
        if let Ok(mut context) = PROCESS_WIDE.mutex().try_lock() {
            *context = None;
        }
    }

    unsafe extern "C" fn start_afresh() {
        // SAFETY: see `Sync` above. The parent's context is forgotten, not dropped.
        unsafe { PROCESS_WIDE.context.get().write(Mutex::new(None)) };
    }
}
