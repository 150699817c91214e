//! A validated request for the dynamic mask's key scores.

use super::Validated;
use super::check::{Arg, optional_view};
use super::overlap::require_apart;
use crate::dtype::DType;
use crate::error::{Result, require};
use crate::tensor::{Device, Tensor, TensorMut};
use crate::view::View;

/// `out[b,h,s] = exp(a[h] * softplus(dt_weight[h] · v[b,:,s,:] + dt_bias[h]))`.
/// The weights are f32 or `v`'s type, with any strides.
#[derive(Debug)]
pub struct KeyScoresProblem<'a> {
    /// `[B,H,S,D]` of a float type, with contiguous rows.
    pub v: View<'a>,
    /// `[H, H*D]`.
    pub dt_weight: View<'a>,
    /// `[H]`.
    pub dt_bias: Option<View<'a>>,
    /// `[H]`.
    pub a: View<'a>,
    /// f32 `[B,H,S]`.
    pub out: View<'a>,
    _validated: (),
}

impl<'a> KeyScoresProblem<'a> {
    pub fn new(
        v: &Tensor<'a>,
        dt_weight: &Tensor<'a>,
        dt_bias: Option<&Tensor<'a>>,
        a: &Tensor<'a>,
        out: &'a TensorMut,
        device: Device,
    ) -> Result<Validated<Self>> {
        let v = Arg::new("v", v, device)?.rows()?.dtype(&DType::FLOATS)?.view;
        let [batch, heads, tokens, size] = v.shape;
        require!(size > 0, "v has head size 0; expected 1 or more");
        let weights = [DType::F32, v.dtype];
        let per_head = |arg: Arg<'a>| arg.dtype(&weights)?.shape(&[heads]);
        let dt_weight = Arg::new("dt_weight", dt_weight, device)?
            .dtype(&weights)?
            .shape(&[heads, heads * size])?
            .view;
        let dt_bias = optional_view("dt_bias", dt_bias, device, per_head)?;
        let a = per_head(Arg::new("a", a, device)?)?.view;
        let out = Arg::new("out", out.described(), device)?
            .dtype(&[DType::F32])?
            .shape(&[batch, heads, tokens])?
            .view;
        require_apart(
            &[("out", Some(&out))],
            &[
                ("v", Some(&v)),
                ("dt_weight", Some(&dt_weight)),
                ("dt_bias", dt_bias.as_ref()),
                ("a", Some(&a)),
            ],
        )?;
        Ok(Validated(Self { v, dt_weight, dt_bias, a, out, _validated: () }))
    }
}
