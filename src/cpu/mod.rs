//! The flash kernels for CPUs.
//!
//! A *row* is one query head of one token. The rows of a KV head go token by token, each with its
//! whole group of query heads, so K and V are read once for the group. Many rows go to the `wide`
//! kernel and few to the `narrow` one.

mod append;
mod driver;
mod encode;
mod entry;
mod key_scores;
mod keys;
mod mask;
mod merge;
mod narrow;
mod plan;
mod results;
mod select;
mod wide;

use std::ffi::CStr;

use crate::backend::Backend;
use crate::error::Result;
use crate::host::{Host, Scratch};
use crate::problem::{AppendProblem, AttentionProblem, KeyScoresProblem, MergeProblem};
use crate::simd::dispatch;
use driver::Driver;

/// Multiply-adds that are worth one more thread: a few microseconds, against a fork and a join.
const WORK_PER_THREAD: usize = 128_000;

fn workers_for(work: usize, threads: usize) -> usize {
    (work / WORK_PER_THREAD).clamp(1, threads)
}

impl Backend for Host {
    fn kernel_name(&mut self, problem: &AttentionProblem) -> Result<&'static CStr> {
        dispatch!(self.isa, V => Ok(Driver::<V>::new(self, problem)?.kernel_name()))
    }

    fn workspace_size(&mut self, problem: &AttentionProblem) -> Result<usize> {
        dispatch!(self.isa, V => Ok(Scratch::workspace_size(Driver::<V>::new(self, problem)?.scratch_bytes())))
    }

    fn prepare(&mut self, problem: &AttentionProblem) -> Result<()> {
        dispatch!(self.isa, V => Driver::<V>::new(self, problem)?.prepare(&mut self.scratch).map(drop))
    }

    fn attention(&mut self, problem: &AttentionProblem) -> Result<()> {
        dispatch!(self.isa, V => Driver::<V>::new(self, problem)?.run(self))
    }

    fn append(&mut self, problem: &AppendProblem) -> Result<()> {
        dispatch!(self.isa, V => append::append::<V>(self, problem))
    }

    fn merge(&mut self, problem: &MergeProblem) -> Result<()> {
        dispatch!(self.isa, V => merge::merge::<V>(self, problem))
    }

    fn key_scores(&mut self, problem: &KeyScoresProblem) -> Result<()> {
        dispatch!(self.isa, V => key_scores::key_scores::<V>(self, problem))
    }
}
