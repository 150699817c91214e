//! Backward plans, from descriptions of GPUs.

use std::cell::Cell;

use super::Plan;
use crate::cuda::declaration::{Architecture, Phase};
use crate::cuda::kernel::Variant;
use crate::cuda::runtime::compiled::Function;
use crate::cuda::runtime::device::tests::{A100, H100, RTX_4090};
use crate::cuda::runtime::device::{Chip, Device, Limits};
use crate::error::Result;
use crate::problem::BackwardProblem;
use crate::{Attention, DType, Gradients, Status, Tensor, TensorMut};

#[derive(Clone, Copy, Debug)]
struct Call {
    dtype: DType,
    heads: [usize; 2],
    tokens: usize,
    head_size: usize,
    keep: Option<usize>,
    /// A row of biases for each head, with its gradient.
    has_bias: bool,
}

const USUAL: Call = Call {
    dtype: DType::Bf16,
    heads: [32, 8],
    tokens: 8192,
    head_size: 128,
    keep: None,
    has_bias: false,
};

/// The call's kernels, and its workspace size.
fn plan(call: Call, chip: Chip) -> Result<(Vec<Function>, usize)> {
    let Call { dtype, heads: [q_heads, kv_heads], tokens, head_size, .. } = call;
    let address = Cell::new(0_usize);
    let layout = |shape: &[usize]| {
        address.set(address.get() + (1 << 40));
        let strides = (1..=shape.len()).map(|dim| shape[dim..].iter().product());
        (address.get(), strides.collect::<Vec<usize>>())
    };
    let input = |dtype, shape: &[usize]| {
        let (data, strides) = layout(shape);
        // SAFETY: the problem is only planned.
        unsafe { Tensor::from_raw(data as _, dtype, crate::Device::Cuda, shape, &strides) }.unwrap()
    };
    let output = |dtype, shape: &[usize]| {
        let (data, strides) = layout(shape);
        // SAFETY: the problem is only planned.
        unsafe { TensorMut::from_raw(data as _, dtype, crate::Device::Cuda, shape, &strides) }
            .unwrap()
    };
    let [q, kv] = &[q_heads, kv_heads].map(|heads| [1, heads, tokens, head_size]);
    let mut request =
        Attention::new(input(dtype, q), input(dtype, kv), input(dtype, kv), output(dtype, q))
            .lse(output(DType::F32, &q[..3]))
            .is_causal(true);
    let mut gradients =
        Gradients::new(input(dtype, q), output(dtype, q), output(dtype, kv), output(dtype, kv));
    if call.keep.is_some() {
        (request.key_scores, request.keep) = (Some(input(DType::F32, &kv[..3])), call.keep);
        gradients.grad_key_scores = Some(output(DType::F32, &kv[..3]));
    }
    if call.has_bias {
        request.attn_mask = Some(input(DType::F32, &[q_heads, 1, tokens]));
        gradients.grad_attn_mask = Some(output(DType::F32, &[q_heads, 1, tokens]));
    }
    let problem = BackwardProblem::new(&request, &gradients, crate::Device::Cuda).unwrap();
    let device = Device::new(chip, (13, 0), &[80, 90], Limits::default()).unwrap();
    let plan = Plan::new(&problem, &device)?;
    Ok((plan.kernels().collect(), plan.needs.workspace_size()))
}

#[test]
fn every_head_size_is_served_and_every_portable_kernel_reached() {
    let mut reached = Vec::new();
    for dtype in [DType::F32, DType::F16, DType::Bf16] {
        for head_size in [1, 64, 65, 128, 192, 256] {
            for chip in [H100, A100, RTX_4090] {
                reached.extend(plan(Call { dtype, head_size, ..USUAL }, chip).unwrap().0);
            }
        }
    }
    let portable = Variant::of_families(|family| {
        family.template.phase() == Phase::Backward
            && family.template.architecture() == Architecture::Sm80
    });
    for kernel in portable.flat_map(Variant::kernels) {
        assert!(reached.contains(&kernel.function), "{:?}", kernel.function.name);
    }
}

#[test]
fn a_larger_head_is_refused_by_its_size() {
    let error = plan(Call { head_size: 257, ..USUAL }, H100).unwrap_err();
    assert_eq!(error.status(), Status::Unsupported);
    assert!(error.message().contains("head size is 257"), "{error}");
}

#[test]
fn scratch_is_linear_at_ten_times_the_length() {
    let calls = [
        USUAL,
        Call { dtype: DType::F32, ..USUAL },
        Call { heads: [8, 1], tokens: 2048, ..USUAL },
        Call { has_bias: true, ..USUAL },
        Call { keep: Some(1024), tokens: 32_768, ..USUAL },
    ];
    for (call, chip) in calls.into_iter().flat_map(|call| [(call, H100), (call, RTX_4090)]) {
        let [usual, long] = [1, 10]
            .map(|times| plan(Call { tokens: times * call.tokens, ..call }, chip).unwrap().1);
        assert!(long <= usual * 101 / 10, "{call:?} on {chip:?}: {usual} bytes, and then {long}");
    }
}
