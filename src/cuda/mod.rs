//! The CUDA back end. It queues kernels on the caller's stream, and never waits for them.

// Each group uses only those above it.
mod driver;
mod params;

mod launch;
mod scratch;

mod quantize;

mod hopper;
mod ops;
mod portable;

mod plan;

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

pub use driver::device_count;

use crate::backend::Backend;
use crate::error::{Result, error};
use crate::problem::{AppendProblem, AttentionProblem, KeyScoresProblem, MergeProblem};
use launch::Queue;
use params::Params;
use plan::{Plan, Planner};
use scratch::{Pool, Scratch};

pub struct Cuda {
    queue: Queue,
    pool: Pool,
    planner: Planner,
    use_hopper: bool,
    context: driver::Context,
}

// SAFETY: the driver's handles are not tied to a thread, and every call enters the context.
unsafe impl Send for Cuda {}

impl Cuda {
    pub fn new(ordinal: Option<usize>) -> Result<Self> {
        let use_hopper = hopper_allowed()?;
        let context = driver::Context::new(ordinal)?;
        let (pool, planner) = Default::default();
        Ok(Self { queue: Queue::new(context.device), pool, planner, use_hopper, context })
    }

    pub fn set_stream(&mut self, stream: *mut c_void) {
        self.queue.stream = stream.cast();
    }

    fn plan(&mut self, problem: &AttentionProblem) -> Result<&mut Plan> {
        self.planner.plan(problem, &mut Params::new(problem), &self.context.device, self.use_hopper)
    }

    /// Does all that can fail ahead of a launch, and then the launch if `launches`.
    fn run(&mut self, problem: &AttentionProblem, launches: bool) -> Result<()> {
        let _entered = self.context.enter()?;
        let (params, queue) = (&mut Params::new(problem), &self.queue);
        let plan = self.planner.plan(problem, params, &self.context.device, self.use_hopper)?;
        plan.kernels().try_for_each(|kernel| queue.prepare(kernel))?;
        let scratch = match &problem.workspace {
            Some(workspace) => Scratch::lent(workspace, plan.needs)?,
            None => self.pool.get(queue.stream, plan.needs)?,
        };
        if !launches {
            return Ok(());
        }
        // SAFETY: the scratch is for this plan, and the problem's tensors outlive the queued work.
        unsafe {
            if problem.workspace.is_some() {
                scratch.clear(plan.needs, queue.stream)?;
            }
            plan.launch(params, queue, scratch)
        }
    }
}

impl Backend for Cuda {
    fn kernel_name(&mut self, problem: &AttentionProblem) -> Result<&'static CStr> {
        Ok(self.plan(problem)?.kernels().next().map_or(c"none", |kernel| kernel.name))
    }

    fn workspace_size(&mut self, problem: &AttentionProblem) -> Result<usize> {
        Ok(self.plan(problem)?.needs.workspace_size())
    }

    fn prepare(&mut self, problem: &AttentionProblem) -> Result<()> {
        self.run(problem, false)
    }

    fn attention(&mut self, problem: &AttentionProblem) -> Result<()> {
        self.run(problem, true)
    }

    fn append(&mut self, problem: &AppendProblem) -> Result<()> {
        let _entered = self.context.enter()?;
        ops::append(problem, &self.queue)
    }

    fn merge(&mut self, problem: &MergeProblem) -> Result<()> {
        let _entered = self.context.enter()?;
        ops::merge(problem, &self.queue)
    }

    fn key_scores(&mut self, problem: &KeyScoresProblem) -> Result<()> {
        let _entered = self.context.enter()?;
        ops::key_scores(problem, &self.queue)
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        // This fails only if the CUDA context is broken or gone, and its memory with it.
        let _gone = self.context.enter().and_then(|_entered| self.pool.free());
    }
}

/// `CUSTOM_SDPA_CUDA_KERNELS` names the newest family of kernels to use.
fn hopper_allowed() -> Result<bool> {
    const NAME: &str = "CUSTOM_SDPA_CUDA_KERNELS";
    static ALLOWED: OnceLock<Result<bool>> = OnceLock::new();
    let read = || {
        let value = std::env::var_os(NAME).unwrap_or_default();
        match value.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "" | "hopper" => Ok(true),
            "portable" => Ok(false),
            _ => Err(error!(InvalidArgument, "{NAME} is {value:?}; expected hopper or portable")),
        }
    };
    ALLOWED.get_or_init(read).clone()
}
