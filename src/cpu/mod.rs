//! The flash kernels for CPUs.
//!
//! A *row* is one query head of one token. The rows of a KV head go token by token, each with its
//! whole group of query heads, so K and V are read once for the group. Many rows go to the
//! `prefill` kernel and few to the `decode` one. The `backward` kernel builds on prefill.

mod append;
mod backward;
mod catalogue;
mod decode;
mod driver;
mod dropout;
mod encode;
mod epilogue;
mod key_lists;
mod key_scores;
mod keys;
mod mask;
mod merge;
mod microkernels;
mod modifiers;
mod pass;
mod prefill;
mod quantize;
mod schedule;
mod sequence;
mod shared_prefix;
mod smoothing;
mod softmax;
mod topk;
mod tuning;

use std::ffi::CStr;

use crate::backend::Backend;
use crate::error::Result;
use crate::host::{Host, Scratch};
use crate::isa::Isa;
use crate::problem::{
    AppendProblem, AttentionProblem, BackwardProblem, KeyScoresProblem, MergeProblem,
};
use crate::simd::{self, Vector, WithVector};
use catalogue::Kernels;
use driver::Driver;
use tuning::Tuning;

/// Multiply-adds that are worth one more thread: a few microseconds, against a fork and a join.
const WORK_PER_THREAD: usize = 128_000;

fn workers_for(work: usize, threads: usize) -> usize {
    (work / WORK_PER_THREAD).clamp(1, threads)
}

/// The back end of a CPU context.
pub struct Cpu {
    pub host: Host,
    target: Target,
    operations: Operations,
}

/// The processor, as the kernels see it.
#[derive(Clone, Copy)]
struct Target {
    isa: Isa,
    tuning: Tuning,
    kernels: Kernels,
}

/// The back end's methods, instantiated for one vector type.
struct Operations {
    kernel_name: fn(&mut Cpu, &AttentionProblem) -> Result<&'static CStr>,
    scratch_bytes: fn(&mut Cpu, &AttentionProblem) -> Result<usize>,
    prepare: fn(&mut Cpu, &AttentionProblem) -> Result<()>,
    attention: fn(&mut Cpu, &AttentionProblem) -> Result<()>,
    backward: backward::Instance,
    append: fn(&mut Host, &AppendProblem) -> Result<()>,
    merge: fn(&mut Host, &MergeProblem) -> Result<()>,
    key_scores: fn(&mut Host, &KeyScoresProblem) -> Result<()>,
}

struct Instantiate;

impl WithVector for Instantiate {
    type Output = Operations;

    fn call<V: Vector>(self) -> Operations {
        Operations {
            kernel_name: |cpu, problem| Ok(Driver::<V>::new(cpu, problem)?.kernel_name()),
            scratch_bytes: |cpu, problem| Ok(Driver::<V>::new(cpu, problem)?.scratch_bytes()),
            prepare: |cpu, problem| {
                let driver = Driver::<V>::new(cpu, problem)?;
                driver.prepare(&mut cpu.host.scratch).map(drop)
            },
            attention: |cpu, problem| Driver::<V>::new(cpu, problem)?.run(&mut cpu.host),
            backward: backward::Instance::new::<V>(),
            append: append::append::<V>,
            merge: merge::merge::<V>,
            key_scores: key_scores::key_scores::<V>,
        }
    }
}

impl Cpu {
    /// `tuning` names a preset, in place of this processor's.
    pub fn new(host: Host, tuning: Option<&str>) -> Result<Self> {
        let isa = host.isa;
        let target =
            Target { isa, tuning: Tuning::select(tuning, isa)?, kernels: Kernels::of_isa(isa) };
        Ok(Self { host, target, operations: simd::dispatch(isa, Instantiate) })
    }
}

impl Backend for Cpu {
    fn kernel_name(&mut self, problem: &AttentionProblem) -> Result<&'static CStr> {
        (self.operations.kernel_name)(self, problem)
    }

    fn workspace_size(&mut self, problem: &AttentionProblem) -> Result<usize> {
        (self.operations.scratch_bytes)(self, problem).map(Scratch::workspace_size)
    }

    fn prepare(&mut self, problem: &AttentionProblem) -> Result<()> {
        (self.operations.prepare)(self, problem)
    }

    fn attention(&mut self, problem: &AttentionProblem) -> Result<()> {
        (self.operations.attention)(self, problem)
    }

    fn backward_workspace_size(&mut self, problem: &BackwardProblem) -> Result<usize> {
        Ok(Scratch::workspace_size(backward::Driver::new(self, problem)?.scratch_bytes()))
    }

    fn attention_backward(&mut self, problem: &BackwardProblem) -> Result<()> {
        backward::Driver::new(self, problem)?.run(&mut self.host)
    }

    fn append(&mut self, problem: &AppendProblem) -> Result<()> {
        (self.operations.append)(&mut self.host, problem)
    }

    fn merge(&mut self, problem: &MergeProblem) -> Result<()> {
        (self.operations.merge)(&mut self.host, problem)
    }

    fn key_scores(&mut self, problem: &KeyScoresProblem) -> Result<()> {
        (self.operations.key_scores)(&mut self.host, problem)
    }
}
