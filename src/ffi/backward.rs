//! The backward pass's entry points.

use super::context::custom_sdpa_context;
use super::general::{custom_sdpa_attention_args, require_known_flags, with_request};
use super::types::*;
use crate::error::Result;
use crate::request::Gradients;

/// The gradients that a backward pass reads and writes. Zero it, and set struct_size, grad_out,
/// grad_q, grad_k and grad_v. Each has the shape of the tensor that it is named for, and strides
/// of its own. Every element of an output is overwritten.
#[repr(C)]
pub struct custom_sdpa_gradient_args {
    /// sizeof(custom_sdpa_gradient_args).
    pub struct_size: u32,
    /// Must be 0.
    pub flags: u32,
    /// Read; of out's type.
    pub grad_out: Descriptor,
    /// Read; f32. NULL stands for zeros.
    pub grad_lse: Descriptor,
    /// Written; of the types of q, k and v.
    pub grad_q: Descriptor,
    pub grad_k: Descriptor,
    pub grad_v: Descriptor,
    /// Written if given; f32, with a contiguous last dimension. For an additive mask: the sum over
    /// what the mask broadcasts along.
    pub grad_attn_mask: Descriptor,
    /// Written if given; f32.
    pub grad_sinks: Descriptor,
    /// Written if given; f32. Which keys a row keeps counts as constant.
    pub grad_key_scores: Descriptor,
}

/// Computes attention's gradients. args are those of the forward call, which must have had an lse;
/// its out and lse hold what it wrote, and are only read. Pages, key lists, 8-bit tensors, block
/// formats, the 8-bit precisions and on CUDA head sizes above 256 are unsupported.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_attention_backward(
    ctx: *mut custom_sdpa_context,
    args: *const custom_sdpa_attention_args,
    gradients: *const custom_sdpa_gradient_args,
) -> i32 {
    // SAFETY: the pointers are as the header asks.
    unsafe {
        with_request(ctx, args, &|context, request| {
            context.attention_backward(request, &read(gradients)?)
        })
    }
}

/// Reports the bytes of args->workspace that this backward pass needs in this context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn custom_sdpa_backward_workspace_size(
    ctx: *mut custom_sdpa_context,
    args: *const custom_sdpa_attention_args,
    gradients: *const custom_sdpa_gradient_args,
    bytes: *mut usize,
) -> i32 {
    // SAFETY: the pointers are as the header asks.
    unsafe {
        with_request(ctx, args, &|context, request| {
            let gradients = read(gradients)?;
            result_slot("bytes", bytes)?
                .write(context.backward_workspace_size(request, &gradients)?);
            Ok(())
        })
    }
}

/// # Safety
/// `args` and the pointers in it are as the header asks.
#[inline(never)]
unsafe fn read<'a>(args: *const custom_sdpa_gradient_args) -> Result<Gradients<'a>> {
    // SAFETY: the caller's promise.
    let args = unsafe { read_struct("gradients", args) }?;
    require_known_flags(args.flags, 0)?;
    let mut gradients = Gradients::new(
        args.grad_out.input("grad_out")?,
        args.grad_q.output("grad_q")?,
        args.grad_k.output("grad_k")?,
        args.grad_v.output("grad_v")?,
    );
    gradients.grad_lse = args.grad_lse.optional("grad_lse")?;
    gradients.grad_attn_mask = args.grad_attn_mask.optional_output("grad_attn_mask")?;
    gradients.grad_sinks = args.grad_sinks.optional_output("grad_sinks")?;
    gradients.grad_key_scores = args.grad_key_scores.optional_output("grad_key_scores")?;
    Ok(gradients)
}
