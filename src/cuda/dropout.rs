//! Dropout in the form that the kernels take.

use super::params::{Dropout, View};
use crate::problem::AttentionProblem;

impl Dropout {
    pub fn new(problem: &AttentionProblem) -> Self {
        problem.dropout.as_ref().map_or_else(Self::default, |dropout| Self {
            state: View::optional(dropout.state.as_ref()),
            seed: dropout.seed,
            offset: dropout.offset,
            threshold: dropout.threshold,
            factor: dropout.factor,
        })
    }
}
