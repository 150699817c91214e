//! The attention call.

use std::ptr;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::NeedsConversion;
use crate::abi::{self, check, library};
use crate::array::{Array, DType, Device};
use crate::call::{Call, Object, allocate, integer, require_four_dimensions};
use crate::context::Context;
use crate::gradients::Gradients;

/// More than the arguments have fields for arrays.
const MAX_ARRAYS: usize = 24;

/// CUDA scratch above this many bytes comes from PyTorch's allocator. Less stays the context's own,
/// whose counters are zero already: clearing a workspace's would add a launch to a decode step.
const MAX_OWN_SCRATCH: usize = 4 << 20;

/// `scaled_dot_product_attention`, whose arguments these are.
///
/// `dispatched` says that PyTorch's dispatcher has seen the tensors. With `name_only` nothing is
/// computed, and the result is the kernel's name. `dropout` is a probability and its state.
/// With `gradients` the call is the backward pass, and has no result.
#[pyfunction]
#[pyo3(signature = (
    query, key, value, attn_mask, is_causal, scale, enable_gqa, start_pos, kv_lens, window, softcap,
    sinks, key_scores, keep, precision, return_lse, q_offsets, k_offsets, page_table, q_scales,
    k_scales, v_scales, q_zero_points, k_zero_points, v_zero_points, batch_invariant, out,
    k_format, v_format, shared_prefix, key_indices, index_block,
    *, dispatched = false, name_only = false, dropout = None, gradients = None,
))]
#[allow(clippy::too_many_arguments, reason = "they are the Python function's")]
pub fn attention<'py>(
    query: Object<'_, 'py>,
    key: Object<'_, 'py>,
    value: Object<'_, 'py>,
    attn_mask: Option<Object>,
    is_causal: Object,
    scale: Option<f64>,
    enable_gqa: Object,
    start_pos: Option<Object>,
    kv_lens: Option<Object>,
    window: Option<Object>,
    softcap: Option<f64>,
    sinks: Option<Object>,
    key_scores: Option<Object>,
    keep: Option<Object>,
    precision: &str,
    return_lse: Object,
    q_offsets: Option<Object>,
    k_offsets: Option<Object>,
    page_table: Option<Object>,
    q_scales: Option<Object>,
    k_scales: Option<Object>,
    v_scales: Option<Object>,
    q_zero_points: Option<Object>,
    k_zero_points: Option<Object>,
    v_zero_points: Option<Object>,
    batch_invariant: Object,
    out: Option<Object<'_, 'py>>,
    k_format: Option<&str>,
    v_format: Option<&str>,
    shared_prefix: Option<Object>,
    key_indices: Option<Object>,
    index_block: Object,
    dispatched: bool,
    name_only: bool,
    dropout: Option<(f64, Option<Bound<'py, PyAny>>)>,
    gradients: Option<Gradients>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = query.py();
    let arrays = MAX_ARRAYS + if gradients.is_some() { Gradients::ARRAYS } else { 0 };
    let (mut call, q) = Call::new("query", query, arrays, dispatched)?;
    let (k, v) = (call.read("key", key)?, call.read("value", value)?);
    let shares_batch = q_offsets.is_none() && k_offsets.is_none() && page_table.is_none();
    require_no_broadcast([&q, &k, &v], shares_batch, enable_gqa.is_truthy()?)?;

    let (start_pos, start_positions) = call.start_pos(start_pos)?;
    let [window_left, window_right] = window.map_or(Ok([None; 2]), window_bounds)?;
    let keep = keep.map(|keep| integer("keep", keep)).transpose()?;
    let [index_block_rows, index_block_keys] = block_sizes(index_block)?;
    let flags = [
        (abi::CAUSAL, is_causal.is_truthy()?),
        (abi::HAS_SCALE, scale.is_some()),
        (abi::HAS_START_POS, start_pos.is_some()),
        (abi::HAS_WINDOW_LEFT, window_left.is_some()),
        (abi::HAS_WINDOW_RIGHT, window_right.is_some()),
        (abi::BATCH_INVARIANT, batch_invariant.is_truthy()?),
    ];
    let mut args = abi::AttentionArgs {
        struct_size: size_of::<abi::AttentionArgs>() as u32,
        flags: flags.iter().map(|&(flag, is_set)| if is_set { flag } else { 0 }).sum(),
        scale: scale.unwrap_or(0.0),
        start_pos: start_pos.unwrap_or(0),
        window_left: window_left.unwrap_or(0),
        window_right: window_right.unwrap_or(0),
        softcap: zero_if_absent("softcap", softcap)?,
        keep: zero_if_absent("keep", keep)?,
        precision: precision_code(precision)?,
        start_positions,
        kv_lens: call.numbers("kv_lens", kv_lens)?,
        q_offsets: call.numbers("q_offsets", q_offsets)?,
        k_offsets: call.numbers("k_offsets", k_offsets)?,
        page_table: call.numbers("page_table", page_table)?,
        sinks: call.numbers("sinks", sinks)?,
        q_scales: call.numbers("q_scales", q_scales)?,
        k_scales: call.numbers("k_scales", k_scales)?,
        v_scales: call.numbers("v_scales", v_scales)?,
        q_zero_points: call.numbers("q_zero_points", q_zero_points)?,
        k_zero_points: call.numbers("k_zero_points", k_zero_points)?,
        v_zero_points: call.numbers("v_zero_points", v_zero_points)?,
        shared_prefix: shared_prefix.map_or(Ok(0), |keys| integer("shared_prefix", keys))?,
        key_indices: call.numbers("key_indices", key_indices)?,
        index_block_rows,
        index_block_keys,
        key_scores: call.input("key_scores", key_scores)?,
        attn_mask: call.input("attn_mask", attn_mask)?,
        q: call.rows("query", &q)?,
        ..Default::default()
    };
    if let Some((p, state)) = &dropout {
        (args.dropout_p, args.dropout_state) = (*p, call.input("dropout_state", state.as_ref())?);
    }
    args.k = call.rows("key", &k)?;
    call.set_format("k_format", k_format)?;
    args.v = call.rows("value", &v)?;
    let v_format = call.set_format("v_format", v_format)?;

    if let Some(scores) = key_scores {
        let offsets = q_offsets.map(|offsets| offsets.len()).transpose()?;
        let sequences = offsets.map_or(q.shape[0], |count| count.saturating_sub(1) as i64);
        require_scores_per_sequence(&call.read("key_scores", scores)?, sequences)?;
    }

    if let Some(indices) = key_indices {
        require_four_dimensions("key_indices", &call.read("key_indices", indices)?)?;
    }

    if let Some(gradients) = gradients {
        return gradients.compute(call, args)?.into_bound_py_any(py);
    }

    // The library leaves packed rows that no sequence owns as they were.
    let zeroed = q_offsets.is_some();
    let head_size = v_format.map_or(v.shape[3], |format| format.head_size(v.shape[3]));
    let shape = [q.shape[0], q.shape[1], q.shape[2], head_size];
    let mut result = match out {
        Some(out) => {
            args.out = call.output("out", Some(out))?;
            out.clone()
        }
        None => {
            let unquantized = [q.dtype, k.dtype, v.dtype].into_iter().find(|dtype| dtype.size > 1);
            let out = allocate(&q, &shape, unquantized.unwrap_or(DType::FLOAT32), zeroed)?;
            args.out = call.describe(&out);
            out.object
        }
    };
    if return_lse.is_truthy()? {
        let lse = allocate(&q, &shape[..3], DType::FLOAT32, zeroed)?;
        args.lse = call.describe(&lse);
        result = (result, lse.object).into_bound_py_any(py)?;
    }

    if name_only {
        return kernel_name(&call, &args, py)?.into_bound_py_any(py);
    }
    run(&call, &mut args, &q)?;
    Ok(result)
}

fn require_no_broadcast([q, k, v]: [&Array; 3], shares_batch: bool, grouped: bool) -> PyResult<()> {
    require_four_dimensions("query", q)?;
    require_four_dimensions("key", k)?;
    require_four_dimensions("value", v)?;
    let ([q, k, v], [batch, heads]) = ([q.shape, k.shape, v.shape], [0, 1]);
    let batches_agree = !shares_batch || (q[batch] == k[batch] && k[batch] == v[batch]);
    if batches_agree && k[heads] == v[heads] && (grouped || q[heads] == k[heads]) {
        return Ok(());
    }
    Err(NeedsConversion::new_err(format!(
        "query, key and value have shapes {q:?}, {k:?} and {v:?}; expected none to broadcast"
    )))
}

fn require_scores_per_sequence(scores: &Array, sequences: i64) -> PyResult<()> {
    if scores.rank == 3 && scores.shape[0] == sequences {
        return Ok(());
    }
    let shape = &scores.shape[..scores.rank];
    let message = format!("key_scores has shape {shape:?}; expected [{sequences},Hkv,Sk]");
    Err(NeedsConversion::new_err(message))
}

fn window_bounds(window: Object) -> PyResult<[Option<i64>; 2]> {
    let Ok((left, right)) = window.extract::<(Bound<PyAny>, Bound<PyAny>)>() else {
        return Err(NeedsConversion::new_err("window is no pair"));
    };
    let bound = |name, bound: Object| (!bound.is_none()).then(|| integer(name, bound)).transpose();
    Ok([bound("window's left bound", &left)?, bound("window's right bound", &right)?])
}

fn block_sizes(block: Object) -> PyResult<[i64; 2]> {
    let Ok((rows, keys)) = block.extract::<(Bound<PyAny>, Bound<PyAny>)>() else {
        return Err(NeedsConversion::new_err("index_block is no pair"));
    };
    match [integer("index_block's rows", &rows)?, integer("index_block's keys", &keys)?] {
        [1, 1] => Ok([0, 0]),
        sizes @ [1..=i64::MAX, 1..=i64::MAX] => Ok(sizes),
        _ => Err(PyValueError::new_err(format!(
            "index_block is {block}; expected sizes of 1 or more"
        ))),
    }
}

/// The library takes 0 for "absent", so a 0 that was given must not reach it.
fn zero_if_absent<T: Default + PartialEq>(name: &str, value: Option<T>) -> PyResult<T> {
    if value == Some(T::default()) {
        let message = format!("{name} is 0; expected a positive number, or None");
        return Err(PyValueError::new_err(message));
    }
    Ok(value.unwrap_or_default())
}

fn precision_code(name: &str) -> PyResult<i64> {
    let code = abi::PRECISIONS.iter().position(|&known| known == name).ok_or_else(|| {
        let known = abi::PRECISIONS.join(", ");
        PyValueError::new_err(format!("precision is '{name}'; expected one of {known}"))
    })?;
    Ok(code as i64)
}

fn run(call: &Call, args: &mut abi::AttentionArgs, query: &Array) -> PyResult<()> {
    let py = query.object.py();
    let context = call.context(py)?;
    // PyTorch's allocator lets only later work on this stream reuse it.
    let workspace = lend_scratch(call, &context, args, query)?;
    (args.workspace, args.workspace_size) = workspace
        .as_ref()
        .map_or((ptr::null_mut(), 0), |bytes| (bytes.data, bytes.span() as usize));
    // SAFETY: `args` points to the call's descriptors and to the workspace, which are all alive.
    unsafe { call.run(&context, py, |context| (library().attention)(context, args)) }
}

fn lend_scratch<'py>(
    call: &Call,
    context: &Context,
    args: &abi::AttentionArgs,
    query: &Array<'py>,
) -> PyResult<Option<Array<'py>>> {
    let mut bytes = 0;
    // On the CPU PyTorch caches nothing, and would have each call fault fresh pages in.
    if call.device != Device::Host {
        // SAFETY: `args` points to the call's descriptors.
        check(unsafe { (library().workspace_size)(context.raw, args, &mut bytes) })?;
    }
    (bytes > MAX_OWN_SCRATCH)
        .then(|| allocate(query, &[bytes as i64], DType::INT8, false))
        .transpose()
}

fn kernel_name(call: &Call, args: &abi::AttentionArgs, py: Python) -> PyResult<String> {
    let (context, mut name) = (call.context(py)?, ptr::null());
    // SAFETY: `args` points to the call's descriptors, and the name is static.
    unsafe {
        check((library().kernel_name)(context.raw, args, &mut name))?;
        Ok(abi::text(name))
    }
}
