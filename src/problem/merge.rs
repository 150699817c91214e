//! A validated merge of partial attention results.

use super::Validated;
use super::check::{Arg, optional_view};
use super::overlap::require_apart;
use crate::dtype::DType;
use crate::error::{Result, require};
use crate::tensor::{Device, Tensor, TensorMut};
use crate::view::View;

/// As many as fit in a CUDA kernel's parameters. More are merged in rounds.
pub const MAX_MERGE_PARTS: usize = 32;

#[derive(Debug)]
pub struct MergeProblem<'a> {
    parts: [(View<'a>, View<'a>); MAX_MERGE_PARTS],
    count: usize,
    /// `[B,H,S,D]` of a float type, with contiguous rows.
    pub out: View<'a>,
    /// f32 `[B,H,S]`.
    pub lse: Option<View<'a>>,
}

impl<'a> MergeProblem<'a> {
    pub fn new<'p: 'a>(
        parts: impl ExactSizeIterator<Item = Result<(Tensor<'p>, Tensor<'p>)>>,
        out: &'a TensorMut,
        lse: Option<&'a TensorMut>,
        device: Device,
    ) -> Result<Validated<Self>> {
        let count = parts.len();
        require!(
            (1..=MAX_MERGE_PARTS).contains(&count),
            "count is {count}; expected 1 to {MAX_MERGE_PARTS} parts"
        );
        let out = Arg::new("out", out.described(), device)?.rows()?.dtype(&DType::FLOATS)?.view;
        require!(out.shape[3] > 0, "out has head size 0; expected 1 or more");
        let check_lse = |arg: Arg<'a>| arg.dtype(&[DType::F32])?.shape(&out.shape[..3]);
        let lse = optional_view("lse", lse.map(TensorMut::described), device, check_lse)?;
        let mut problem = Self { parts: [(out, out); MAX_MERGE_PARTS], count, out, lse };
        for (slot, part) in problem.parts.iter_mut().zip(parts) {
            let (part_out, part_lse) = part?;
            *slot = (
                Arg::new("part_outs", &part_out, device)?
                    .rows()?
                    .dtype(&[out.dtype])?
                    .shape(&out.shape)?
                    .view,
                check_lse(Arg::new("part_lses", &part_lse, device)?)?.view,
            );
            require_apart(
                &[("out", Some(&out)), ("lse", lse.as_ref())],
                &[("part_outs", Some(&slot.0)), ("part_lses", Some(&slot.1))],
            )?;
        }
        Ok(Validated(problem))
    }

    /// Each part's output and log-sum-exp, typed and shaped as `out` and `lse`. A row of a part
    /// whose log-sum-exp is -inf counts for nothing, whatever it holds.
    pub fn parts(&self) -> &[(View<'a>, View<'a>)] {
        &self.parts[..self.count]
    }
}
