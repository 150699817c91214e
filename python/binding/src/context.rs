//! The library's contexts: one for each call that is in progress, kept for later calls.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use pyo3::prelude::*;

use crate::abi::{self, check, library};
use crate::array::{Device, Framework};
use crate::torch;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// NumPy arrays run on the process-wide context.
    ProcessWide,
    Host {
        threads: i32,
        on_torch_pool: bool,
    },
    Cuda {
        ordinal: i32,
    },
}

/// It is locked only under the GIL, so a forked child never finds it locked. A CUDA context is
/// never destroyed, since a captured graph may use its kernels at any later time.
static IDLE: Mutex<Vec<(Kind, abi::Context)>> = Mutex::new(Vec::new());
static FORKED: AtomicBool = AtomicBool::new(false);

fn idle(_gil: Python) -> MutexGuard<'static, Vec<(Kind, abi::Context)>> {
    IDLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// GNU OpenMP hangs in the child of a process that has used it, so a child starts its own threads.
#[pyfunction]
pub fn after_fork() {
    FORKED.store(true, Relaxed);
}

/// A context that nothing else uses until this is dropped.
pub struct Context<'py> {
    py: Python<'py>,
    kind: Kind,
    pub raw: abi::Context,
}

impl<'py> Context<'py> {
    pub fn acquire(py: Python<'py>, framework: Framework, device: Device) -> PyResult<Self> {
        let kind = match (framework, device) {
            (Framework::NumPy, _) => Kind::ProcessWide,
            (Framework::Torch, Device::Host) => host_kind(py)?,
            (Framework::Torch, Device::Cuda(ordinal)) => Kind::Cuda { ordinal },
        };
        let reused = {
            let mut idle = idle(py);
            idle.iter().rposition(|&(other, _)| other == kind).map(|index| idle.remove(index).1)
        };
        let context = Self { py, kind, raw: reused.map_or_else(|| create(py, kind), Ok)? };
        if let Device::Cuda(ordinal) = device {
            let stream = torch::loaded(py).current_stream(py, ordinal)?;
            // SAFETY: the context is ours alone, and PyTorch's streams live as long as the process.
            check(unsafe { (library().context_set_stream)(context.raw, stream) })?;
        }
        Ok(context)
    }
}

impl Drop for Context<'_> {
    fn drop(&mut self) {
        idle(self.py).push((self.kind, self.raw));
    }
}

/// As many threads as PyTorch has, unless `CUSTOM_SDPA_THREADS` says otherwise.
fn host_kind(py: Python) -> PyResult<Kind> {
    // What is no number is 0, for which the library reads the variable, and names its fault.
    static CHOSEN: OnceLock<Option<i32>> = OnceLock::new();
    let chosen = CHOSEN.get_or_init(|| {
        let text = std::env::var_os("CUSTOM_SDPA_THREADS")?;
        let text = text.to_string_lossy();
        (!text.trim().is_empty()).then(|| text.trim().parse::<u16>().map_or(0, i32::from))
    });
    let available = torch::loaded(py).thread_count(py)?;
    let threads = chosen.unwrap_or(available);
    Ok(Kind::Host { threads, on_torch_pool: threads <= available && !FORKED.load(Relaxed) })
}

#[cold]
fn create(py: Python, kind: Kind) -> PyResult<abi::Context> {
    let struct_size = size_of::<abi::ContextOptions>() as u32;
    let mut options = abi::ContextOptions { struct_size, ..Default::default() };
    match kind {
        Kind::ProcessWide => return Ok(abi::Context::PROCESS_WIDE),
        Kind::Cuda { ordinal } => (options.device, options.cuda_device) = (abi::CUDA, ordinal),
        Kind::Host { threads, on_torch_pool } => {
            options.threads = threads;
            if on_torch_pool && let Some((parallel_for, pool)) = torch::loaded(py).thread_pool() {
                (options.parallel_for, options.pool) = (Some(parallel_for), pool);
            }
            // Those made for another thread count would keep their scratch for nothing.
            let is_outdated = |(other, _): &mut (Kind, _)| matches!(other, Kind::Host { .. });
            for (_, context) in idle(py).extract_if(.., is_outdated) {
                // SAFETY: it was idle, and is no longer in the list.
                unsafe { (library().context_destroy)(context) };
            }
        }
    }
    let mut context = abi::Context::PROCESS_WIDE;
    // SAFETY: the options are as the header asks.
    check(unsafe { (library().context_create)(&options, &mut context) })?;
    Ok(context)
}
