//! Validated requests: the only things that a back end accepts.
//!
//! Once a problem exists, its shapes agree, its outputs overlap nothing, and every length and
//! index in host memory is in range. Those in GPU memory are for the kernels to check.

mod append;
mod attention;
mod backward;
mod batch;
mod check;
mod features;
mod key_lists;
mod key_scores;
mod merge;
mod overlap;

use std::ops::Deref;

pub use append::{AppendProblem, Quantize, Transfer, require_room};
pub use attention::{AttentionProblem, Dropout, DynamicMask, Input};
pub use backward::BackwardProblem;
#[cfg(feature = "cuda")]
pub use batch::Batch;
pub use key_lists::KeyLists;
pub use key_scores::KeyScoresProblem;
#[cfg(feature = "cuda")]
pub use merge::MAX_MERGE_PARTS;
pub use merge::MergeProblem;
pub use overlap::require_apart;

/// A problem as validation left it. It can be read, but neither changed nor copied.
#[derive(Debug)]
pub struct Validated<Problem>(Problem);

impl<Problem> Deref for Validated<Problem> {
    type Target = Problem;

    #[inline(always)]
    fn deref(&self) -> &Problem {
        &self.0
    }
}
