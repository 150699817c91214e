//! The context: validates a request, and hands it to its device's back end.

use std::ffi::{CStr, c_void};

use crate::backend::Backend;
use crate::cpu::Cpu;
use crate::dtype::DType;
use crate::error::{Result, error, require};
#[cfg(any(feature = "blas", feature = "cuda"))]
use crate::float_mode::FloatMode;
use crate::host::Host;
use crate::problem::{
    AppendProblem, AttentionProblem, BackwardProblem, KeyScoresProblem, MergeProblem,
};
use crate::request::{Append, Attention, Caches, Gradients, builders};
use crate::tensor::{Device, Tensor, TensorMut};
use crate::threads::ParallelFor;

/// How a CPU context runs. The default follows the machine and the environment.
#[derive(Default)]
#[non_exhaustive]
pub struct CpuOptions<'a> {
    /// The most threads to use, the caller among them. 0: `CUSTOM_SDPA_THREADS`, or the cores
    /// that the process has, within its cgroup's quota.
    pub threads: usize,
    /// Runs work on the host's own pool. The context then starts no threads.
    pub parallel_for: Option<ParallelFor>,
    /// The highest path to use, in place of `CUSTOM_SDPA_ISA`.
    pub isa: Option<&'a str>,
    /// For tests: `generic`, `intel`, `zen3`, `zen4` or `zen5`, in place of `CUSTOM_SDPA_TUNING`
    /// and of this processor's own tuning.
    pub tuning: Option<&'a str>,
}

impl<'a> CpuOptions<'a> {
    builders!(threads: usize, parallel_for: ParallelFor, isa: &'a str, tuning: &'a str);
}

/// Owns the threads, scratch and kernels of one device.
pub struct Context(Inner);

#[allow(clippy::large_enum_variant, reason = "contexts are few, and boxing could abort")]
enum Inner {
    Host(Cpu),
    #[cfg(feature = "cuda")]
    Cuda(crate::cuda::Cuda),
}

impl Context {
    /// A context for tensors in host memory.
    pub fn cpu(options: CpuOptions) -> Result<Self> {
        let host = Host::new(options.threads, options.parallel_for, options.isa)?;
        Cpu::new(host, options.tuning).map(|cpu| Self(Inner::Host(cpu)))
    }

    /// A context for tensors on a GPU, on the default stream. `None` is the calling thread's
    /// current device. It borrows that thread's CUDA context if it is for the same device, and
    /// otherwise uses the device's primary context. A primary context is retained, and any other is
    /// touched only by calls on its memory, so the host may destroy it first.
    pub fn cuda(ordinal: Option<usize>) -> Result<Self> {
        #[cfg(feature = "cuda")]
        return FloatMode::suspended(|| crate::cuda::Cuda::new(ordinal))
            .map(|cuda| Self(Inner::Cuda(cuda)));
        #[cfg(not(feature = "cuda"))]
        Err(error!(
            Unsupported,
            "CUDA device {} was asked of a build without CUDA; build with `make CUDA=1` or the cargo feature `cuda`",
            ordinal.unwrap_or(0)
        ))
    }

    /// Queues later calls on this `CUstream`.
    ///
    /// # Safety
    /// The stream belongs to this context's CUDA context, and lives while calls use it.
    pub unsafe fn set_stream(&mut self, stream: *mut c_void) -> Result<()> {
        match &mut self.0 {
            Inner::Host(_) => Err(error!(
                InvalidArgument,
                "stream {stream:p} was given to a CPU context; expected a CUDA context"
            )),
            #[cfg(feature = "cuda")]
            Inner::Cuda(cuda) => {
                // SAFETY: the caller's promise.
                unsafe { cuda.set_stream(stream) };
                Ok(())
            }
        }
    }

    /// Where this context's tensors must be.
    pub fn device(&self) -> Device {
        if self.host().is_some() { Device::Host } else { Device::Cuda }
    }

    /// The CPU path in use, as `CUSTOM_SDPA_ISA` names it. `None` on CUDA.
    pub fn isa(&self) -> Option<&'static str> {
        self.host()?.isa.name().to_str().ok()
    }

    /// Computes attention with a flash kernel.
    pub fn attention(&mut self, request: &Attention) -> Result<()> {
        // Unlike `?`, this does not copy the problem, which is large.
        request.in_use.during(|| match AttentionProblem::new(request, self.device()) {
            Ok(ref problem) => self.attend(problem),
            Err(error) => Err(error),
        })
    }

    /// The bytes of workspace that a request needs. Nothing is computed.
    pub fn workspace_size(&mut self, request: &Attention) -> Result<usize> {
        let problem = AttentionProblem::new(request, self.device())?;
        if problem.is_empty() { Ok(0) } else { self.backend().workspace_size(&problem) }
    }

    /// Names the kernel that a request would run on, for logs: names may change between releases.
    pub fn kernel_name(&mut self, request: &Attention) -> Result<&'static CStr> {
        let problem = AttentionProblem::new(request, self.device())?;
        if problem.is_empty() { Ok(c"none") } else { self.backend().kernel_name(&problem) }
    }

    /// Computes attention's gradients. `forward` has an `lse`; that and its `out` hold
    /// what [`Self::attention`] wrote, and are only read.
    pub fn attention_backward(&mut self, forward: &Attention, gradients: &Gradients) -> Result<()> {
        forward.in_use.during(|| {
            gradients.in_use.during(|| {
                let problem = &BackwardProblem::new(forward, gradients, self.device())?;
                if problem.is_empty() { Ok(()) } else { self.backend().attention_backward(problem) }
            })
        })
    }

    /// The bytes of `forward`'s workspace that a backward pass needs. Nothing is computed.
    pub fn backward_workspace_size(
        &mut self,
        forward: &Attention,
        gradients: &Gradients,
    ) -> Result<usize> {
        let problem = &BackwardProblem::new(forward, gradients, self.device())?;
        if problem.is_empty() { Ok(0) } else { self.backend().backward_workspace_size(problem) }
    }

    /// Writes new tokens into their caches.
    pub fn append(&mut self, request: &Append) -> Result<()> {
        request.in_use.during(|| self.write_cache(&*AppendProblem::new(request, self.device())?))
    }

    /// An append, and then the attention that `attend` describes over its caches. Both are checked
    /// before either runs, so a refusal leaves the caches as they were.
    pub fn append_and_attend<'outer>(
        &mut self,
        append: &Append,
        attend: impl for<'c> FnOnce(Caches<'c, 'outer>) -> Result<Attention<'c>>,
    ) -> Result<()> {
        append.in_use.during(|| {
            let writes = AppendProblem::new(append, self.device())?;
            // An index that was checked must not change before it is used.
            for dtype in writes.transfers().map(|transfer| transfer.cache.dtype) {
                require!(
                    !DType::INDICES.contains(&dtype),
                    "a cache has dtype {dtype}; expected a type that attention reads as k or v"
                );
            }
            let attention = attend(append.caches())?;
            self.write_cache_and_attend(
                &writes,
                &*AttentionProblem::new(&attention, self.device())?,
            )
        })
    }

    /// Merges 1 to 32 `(out, lse)` results over separate sets of keys into the result over all.
    pub fn merge(
        &mut self,
        parts: &[(Tensor, Tensor)],
        out: TensorMut,
        lse: Option<TensorMut>,
    ) -> Result<()> {
        self.merge_parts(parts.iter().copied().map(Ok), out, lse)
    }

    /// The dynamic mask's scores, as f32 `[B,H,S]`, of the tokens in `v`, `[B,H,S,D]`:
    /// `exp(a[h] * softplus(dt_weight[h] · x + dt_bias[h]))`, where `x` is a token's `H*D` values.
    pub fn key_scores(
        &mut self,
        v: Tensor,
        dt_weight: Tensor,
        dt_bias: Option<Tensor>,
        a: Tensor,
        out: TensorMut,
    ) -> Result<()> {
        let problem =
            KeyScoresProblem::new(&v, &dt_weight, dt_bias.as_ref(), &a, &out, self.device())?;
        if problem.out.is_empty() { Ok(()) } else { self.backend().key_scores(&problem) }
    }

    pub(crate) fn attend(&mut self, problem: &AttentionProblem) -> Result<()> {
        if problem.is_empty() { Ok(()) } else { self.backend().attention(problem) }
    }

    pub(crate) fn write_cache(&mut self, problem: &AppendProblem) -> Result<()> {
        if problem.is_empty() { Ok(()) } else { self.backend().append(problem) }
    }

    /// An append and the attention that reads it: both, or neither.
    pub(crate) fn write_cache_and_attend(
        &mut self,
        append: &AppendProblem,
        attention: &AttentionProblem,
    ) -> Result<()> {
        if !attention.is_empty() {
            self.backend().prepare(attention)?;
        }
        self.write_cache(append)?;
        self.attend(attention)
    }

    pub(crate) fn merge_parts<'a>(
        &mut self,
        parts: impl ExactSizeIterator<Item = Result<(Tensor<'a>, Tensor<'a>)>>,
        out: TensorMut,
        lse: Option<TensorMut>,
    ) -> Result<()> {
        let problem = MergeProblem::new(parts, &out, lse.as_ref(), self.device())?;
        if problem.out.is_empty() { Ok(()) } else { self.backend().merge(&problem) }
    }

    pub(crate) fn attend_untiled(&mut self, problem: &AttentionProblem) -> Result<()> {
        match &mut self.0 {
            #[cfg(feature = "blas")]
            Inner::Host(cpu) => {
                FloatMode::suspended(|| crate::gemm::attention(&mut cpu.host, problem))
            }
            #[cfg(not(feature = "blas"))]
            Inner::Host(_) => Err(error!(
                Unsupported,
                "the GEMM algorithm for {} needs BLAS, which this build lacks; install OpenBLAS \
                 (libopenblas-pthread-dev) and build with `make` or the cargo feature `blas`",
                problem.out.dtype
            )),
            #[cfg(feature = "cuda")]
            Inner::Cuda(_) => Err(error!(
                Unsupported,
                "the GEMM algorithm runs on the host alone; ctx is a CUDA context"
            )),
        }
    }

    pub(crate) fn host(&self) -> Option<&Host> {
        match &self.0 {
            Inner::Host(cpu) => Some(&cpu.host),
            #[cfg(feature = "cuda")]
            Inner::Cuda(_) => None,
        }
    }

    fn backend(&mut self) -> &mut dyn Backend {
        match &mut self.0 {
            Inner::Host(cpu) => cpu,
            #[cfg(feature = "cuda")]
            Inner::Cuda(cuda) => cuda,
        }
    }
}
