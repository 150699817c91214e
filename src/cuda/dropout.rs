//! Dropout in the form that the kernels take.

use super::params::Dropout;
use crate::problem::AttentionProblem;

impl Dropout {
    pub fn new(problem: &AttentionProblem) -> Self {
        problem.dropout.as_ref().map_or_else(Self::default, |dropout| Self {
            seed: dropout.seed,
            offset: dropout.offset,
            threshold: dropout.threshold,
            factor: dropout.factor,
        })
    }
}
