//! What a device does for a context.

use std::ffi::CStr;

use crate::error::Result;
use crate::problem::{
    AppendProblem, AttentionProblem, BackwardProblem, KeyScoresProblem, MergeProblem,
};

/// No method is given an empty problem, and none writes before it has refused all that it will.
pub trait Backend {
    /// The kernel that [`Self::attention`] would run.
    fn kernel_name(&mut self, problem: &AttentionProblem) -> Result<&'static CStr>;

    /// The bytes that [`Self::attention`] needs of a caller's workspace, alignment included.
    fn workspace_size(&mut self, problem: &AttentionProblem) -> Result<usize>;

    /// Does all of [`Self::attention`] that can be refused or run out of memory, so that a call
    /// which first writes a cache learns of it in time.
    fn prepare(&mut self, problem: &AttentionProblem) -> Result<()>;

    fn attention(&mut self, problem: &AttentionProblem) -> Result<()>;

    /// The same as [`Self::workspace_size`], for [`Self::attention_backward`].
    fn backward_workspace_size(&mut self, problem: &BackwardProblem) -> Result<usize>;

    fn attention_backward(&mut self, problem: &BackwardProblem) -> Result<()>;

    fn append(&mut self, problem: &AppendProblem) -> Result<()>;

    fn merge(&mut self, problem: &MergeProblem) -> Result<()>;

    fn key_scores(&mut self, problem: &KeyScoresProblem) -> Result<()>;
}
