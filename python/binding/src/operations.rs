//! The calls around attention. Their arguments are those of the Python functions of the same names.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::abi::{self, Descriptor, check, library};
use crate::array::DType;
use crate::call::{Call, Object, allocate, require_four_dimensions};

#[pyfunction]
#[pyo3(signature = (
    key, value, key_cache, value_cache, start_pos, indices, q_offsets, page_table,
    k_fixed_scales, v_fixed_scales, k_token_scales, v_token_scales, k_format, v_format,
    *, dispatched = false,
))]
#[allow(clippy::too_many_arguments, reason = "they are the Python function's")]
pub fn append(
    key: Object,
    value: Option<Object>,
    key_cache: Object,
    value_cache: Option<Object>,
    start_pos: Option<Object>,
    indices: Option<Object>,
    q_offsets: Option<Object>,
    page_table: Option<Object>,
    k_fixed_scales: Option<Object>,
    v_fixed_scales: Option<Object>,
    k_token_scales: Option<Object>,
    v_token_scales: Option<Object>,
    k_format: Option<&str>,
    v_format: Option<&str>,
    dispatched: bool,
) -> PyResult<()> {
    let py = key.py();
    let (mut call, key) = Call::new("key", key, 12, dispatched)?;
    let value = value.map(|value| call.read("value", value)).transpose()?;
    let key_cache = call.output("key_cache", Some(key_cache))?;
    call.set_format("k_format", k_format)?;
    let value_cache_is_given = value_cache.is_some();
    let value_cache = call.output("value_cache", value_cache)?;
    if value_cache_is_given {
        call.set_format("v_format", v_format)?;
    } else if let Some(format) = v_format {
        let message = format!("v_format is '{format}' but there is no value_cache; expected None");
        return Err(PyValueError::new_err(message));
    }
    let key = abi::CacheWrite {
        tokens: call.rows("key", &key)?,
        cache: key_cache,
        fixed_scales: call.numbers("k_scales", k_fixed_scales)?,
        token_scales: call.output("k_scales", k_token_scales)?,
    };
    let value = abi::CacheWrite {
        tokens: value.map_or(Ok(Descriptor::default()), |value| call.rows("value", &value))?,
        cache: value_cache,
        fixed_scales: call.numbers("v_scales", v_fixed_scales)?,
        token_scales: call.output("v_scales", v_token_scales)?,
    };
    let (start_pos, start_positions) = call.start_pos(start_pos)?;
    let args = abi::AppendArgs {
        struct_size: size_of::<abi::AppendArgs>() as u32,
        flags: 0,
        key,
        value,
        start_pos: start_pos.unwrap_or(0),
        start_positions,
        indices: call.numbers("indices", indices)?,
        q_offsets: call.numbers("q_offsets", q_offsets)?,
        page_table: call.numbers("page_table", page_table)?,
    };
    // SAFETY: `args` points to the call's descriptors.
    unsafe { call.run(&call.context(py)?, py, |context| (library().append)(context, &args)) }
}

/// Returns the output and the log-sum-exp. There is one of each for every part.
#[pyfunction]
#[pyo3(signature = (outs, lses, *, dispatched = false))]
pub fn merge<'py>(
    py: Python<'py>,
    outs: Vec<Bound<'py, PyAny>>,
    lses: Vec<Bound<'py, PyAny>>,
    dispatched: bool,
) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>)> {
    let count = outs.len();
    if count == 0 || count != lses.len() {
        return Err(PyValueError::new_err(format!(
            "there are {count} outs and {} lses; expected as many, and at least one",
            lses.len()
        )));
    }
    let (mut call, first) = Call::new("outs", &outs[0], 2 * count + 2, dispatched)?;
    require_four_dimensions("outs", &first)?;
    let mut parts: Vec<Descriptor> = Vec::with_capacity(2 * count);
    for out in &outs {
        let out = call.read("outs", out)?;
        parts.push(call.rows("outs", &out)?);
    }
    for lse in &lses {
        parts.push(call.input("lses", Some(lse))?);
    }
    let out = allocate(&first, &first.shape, first.dtype, false)?;
    let lse = allocate(&first, &first.shape[..3], DType::FLOAT32, false)?;
    let results = [call.describe(&out), call.describe(&lse)];
    // SAFETY: these are the call's descriptors, of which `count` in a row start at each of the two.
    unsafe {
        call.run(&call.context(py)?, py, |context| {
            (library().merge)(context, parts[0], parts[count], count, results[0], results[1])
        })
    }?;
    Ok((out.object, lse.object))
}

#[pyfunction]
#[pyo3(signature = (value, dt_weight, a, dt_bias, out, *, dispatched = false))]
pub fn key_scores<'py>(
    value: Object<'_, 'py>,
    dt_weight: Object,
    a: Object,
    dt_bias: Option<Object>,
    out: Option<Object<'_, 'py>>,
    dispatched: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let py = value.py();
    let (mut call, value) = Call::new("value", value, 5, dispatched)?;
    let v = call.rows("value", &value)?;
    let dt_weight = call.input("dt_weight", Some(dt_weight))?;
    let (a, dt_bias) = (call.input("a", Some(a))?, call.input("dt_bias", dt_bias)?);
    let (out, result) = match out {
        Some(out) => (call.output("out", Some(out))?, out.clone()),
        None => {
            let out = allocate(&value, &value.shape[..3], DType::FLOAT32, false)?;
            (call.describe(&out), out.object)
        }
    };
    // SAFETY: these are the call's descriptors.
    unsafe {
        call.run(&call.context(py)?, py, |context| {
            (library().key_scores)(context, v, dt_weight, dt_bias, a, out)
        })
    }?;
    Ok(result)
}

/// The fields of `Capabilities`, in order.
#[pyfunction]
pub fn capabilities(py: Python) -> PyResult<(String, String, i32, bool, i32)> {
    // Starting the CUDA driver takes a while, and so may another thread's turn at the context.
    py.detach(|| {
        let struct_size = size_of::<abi::Capabilities>() as u32;
        let mut found = abi::Capabilities { struct_size, ..Default::default() };
        // SAFETY: the struct is as the header asks, and its strings are static.
        unsafe {
            check((library().get_capabilities)(abi::Context::PROCESS_WIDE, &mut found))?;
            let (version, isa) = (abi::text(found.version), abi::text(found.isa));
            let built_with_cuda = found.built_with & abi::BUILT_WITH_CUDA != 0;
            Ok((version, isa, found.threads, built_with_cuda, found.cuda_devices))
        }
    })
}
