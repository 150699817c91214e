//! Tests that need a GPU. Without one they say that they skipped, or fail if
//! `CUSTOM_SDPA_REQUIRE_GPU` is 1.

use std::cell::RefCell;
use std::collections::HashSet;
use std::io::Write;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cudarc::driver::sys;

use super::case::{Array, Case, Lists};
use super::coverage::{assert_all_reached, seeded_plans};
use super::reference;
use crate::backend::Backend;
use crate::cuda::Cuda;
use crate::cuda::runtime::device::Limits;
use crate::cuda::runtime::device::tests::RTX_4090;
use crate::cuda::runtime::driver::{call, device_count};
use crate::cuda::runtime::scratch::Needs;
use crate::feature::Feature;
use crate::problem::AttentionProblem;
use crate::{DType, E4m3, Precision, bf16, f16};

/// Calls the driver as a host program would.
macro_rules! host {
    ($($call:tt)+) => {
        // SAFETY: each test passes handles and memory that it has made and not yet destroyed.
        unsafe { call!($($call)+) }.unwrap()
    };
}

/// The tests count references to the primary context, so they take turns.
fn gpu() -> Option<MutexGuard<'static, ()>> {
    static TURN: Mutex<()> = Mutex::new(());
    if device_count() == 0 {
        let required =
            std::env::var_os("CUSTOM_SDPA_REQUIRE_GPU").is_some_and(|value| value == "1");
        assert!(!required, "CUSTOM_SDPA_REQUIRE_GPU is 1, and there is no usable GPU");
        // Unlike `eprintln!`, this is not captured.
        let name = std::thread::current().name().unwrap_or_default().to_owned();
        let line = format!("skipped, for want of a GPU: {name}\n");
        std::io::stderr().write_all(line.as_bytes()).unwrap();
        return None;
    }
    Some(TURN.lock().unwrap_or_else(PoisonError::into_inner))
}

fn upload(array: &Array) -> u64 {
    let mut bytes = Vec::with_capacity(array.len() * array.dtype.size());
    for value in (0..array.len()).map(&*array.element) {
        match array.dtype {
            DType::F32 => bytes.extend((value as f32).to_le_bytes()),
            DType::F16 => bytes.extend(f16::from_f32(value as f32).to_le_bytes()),
            DType::Bf16 => bytes.extend(bf16::from_f32(value as f32).to_le_bytes()),
            DType::I32 => bytes.extend((value as i32).to_le_bytes()),
            DType::I64 => bytes.extend((value as i64).to_le_bytes()),
            DType::E4m3 => bytes.push(E4m3::from_f32(value as f32).0),
            DType::Bool => bytes.push(u8::from(value == 0.0)),
            DType::Q8_0 | DType::Q4_0 => bytes.push(value as u8),
            _ => bytes.push(value as i8 as u8),
        }
    }
    let mut address = 0;
    host!(cuMemAlloc_v2(&mut address, bytes.len()));
    host!(cuMemcpyHtoD_v2(address, bytes.as_ptr().cast(), bytes.len()));
    address
}

fn download(address: *mut u8, array: &Array, index: &[usize], count: usize) -> Vec<f64> {
    let size = array.dtype.size();
    let (first, mut bytes) = (address.addr() + array.offset(index) * size, vec![0; count * size]);
    host!(cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), first as u64, bytes.len()));
    let decode = |bytes: &[u8]| match array.dtype {
        DType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f64(),
        DType::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f64(),
        _ => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
    };
    bytes.chunks(size).map(decode).collect()
}

/// Runs a case, and holds each sequence's first, last and some other rows to docs/accuracy.md's bound.
fn check(cuda: &mut Cuda, case: &Case) -> Result<(), String> {
    // SAFETY: the test has not destroyed the context.
    let _entered = unsafe { cuda.launcher.context().enter() }.unwrap();
    let (arrays, allocations) = (case.arrays(), RefCell::new(Vec::new()));
    let place = |array: &Array| {
        let address = upload(array);
        allocations.borrow_mut().push(address);
        address
    };
    // SAFETY: the arrays are uploaded, and freed only once the results have been read.
    let request = unsafe { case.request(&arrays, &place) };
    let problem = AttentionProblem::new(&request, crate::Device::Cuda).unwrap();
    cuda.attention(&problem).unwrap();

    let (power, bound) = match (case.precision, case.least_precise_type()) {
        (Precision::Exact, DType::F32) => (2, 1e-5),
        (Precision::Exact, DType::F16) => (2, 1e-3),
        (Precision::Exact, _) => (2, 6e-3),
        (Precision::Int8, _) => (1, 0.03),
        (Precision::Int8Fp8, _) => (1, 0.04),
        (Precision::Fp8, _) => (1, 0.065),
    };
    let (mut errors, mut norm, mut lse_is_right) = (0.0, f64::MIN_POSITIVE, true);
    let mut rng = fastrand::Rng::with_seed(0);
    for sequence in 0..case.batch {
        let queries = case.queries_of(sequence);
        // This mode's typical error is within 5% of its bound, which takes more rows to tell.
        let count = if case.precision == Precision::Int8Fp8 { 40 } else { 10 };
        let others: Vec<_> = (0..count).map(|_| rng.usize(..queries)).collect();
        for query in [0, queries - 1].into_iter().chain(others) {
            let head = rng.usize(..case.kv_heads * case.group);
            let want = reference::row(case, &arrays, sequence, head, query);
            let got = download(problem.out.data, &arrays.out, &want.index, case.value_dim);
            for (got, want) in got.iter().zip(&want.values) {
                errors += (got - want).abs().powi(power);
                norm += want.abs().powi(power);
            }
            if let Some((view, array)) = problem.lse.zip(arrays.lse.as_ref()) {
                let got = download(view.data, array, &want.index, 1)[0];
                lse_is_right &= got == want.lse || (got - want.lse).abs() <= 4.0 * bound;
            }
        }
    }
    allocations.take().into_iter().for_each(|address| host!(cuMemFree_v2(address)));
    let error = (errors / norm).powf(1.0 / f64::from(power));
    if error <= bound && lse_is_right {
        return Ok(());
    }
    let kernel = cuda.kernel_name(&problem).unwrap();
    Err(format!("{kernel:?}: error {error:.2e}, lse {lse_is_right}, {}, {case:?}", case.features))
}

/// Returns the failures. Making the inputs takes most of the time, so it is shared among threads.
fn check_all(cases: Vec<Case>, limits: Limits) -> Vec<String> {
    let (queue, failures) = (Mutex::new(cases), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().pop();
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get().min(8) {
            scope.spawn(|| {
                let mut cuda = Cuda::with_limits(None, limits).unwrap();
                while let Some(case) = next() {
                    let failure = check(&mut cuda, &case).err();
                    failures.lock().unwrap().extend(failure);
                }
            });
        }
    });
    failures.into_inner().unwrap()
}

/// Runs each kernel, and each family with each feature and set of types, under each of `limits`.
fn run_the_catalogue(limits: &[Limits]) {
    let (mut reached, mut failures, mut devices) = (Vec::new(), Vec::new(), Vec::new());
    let (mut covered, mut cases) = (HashSet::new(), 0);
    for &limits in limits {
        let cuda = Cuda::with_limits(None, limits).unwrap();
        let (device, mut chosen) = (cuda.launcher.context().device, Vec::new());
        devices.push(device);
        for (case, planned) in seeded_plans(&device) {
            let Ok(planned) = planned else { continue };
            let before = covered.len();
            for kernel in &planned.kernels {
                let variant = format!("{} {:?}", kernel.family.name, kernel.types);
                let name = kernel.function.name;
                covered.insert(format!("{name:?} {:?} {}", case.dtype, case.value_is_in_key()));
                covered.insert(format!("{variant} {} {}", case.bool_mask, case.head_scales));
                if case.has(Feature::KeyLists) {
                    let Lists { block, heads, .. } = case.lists;
                    let family = kernel.family.name;
                    covered.insert(format!("{family} {block:?} {}", heads > case.kv_heads));
                }
                covered.extend(
                    planned.serves_with(kernel).iter().map(|it| format!("{variant} {it:?}")),
                );
            }
            if covered.len() > before {
                reached.extend(planned.kernels);
                chosen.push(case);
            }
        }
        cases += chosen.len();
        failures.extend(check_all(chosen, limits));
    }
    assert!(failures.is_empty(), "of {cases} cases:\n{}", failures.join("\n"));
    assert_all_reached(&reached, &devices[0]);
    println!("{cases} cases matched f64");
}

#[test]
fn every_kernel_for_this_gpu_matches_f64() {
    let Some(_turn) = gpu() else { return };
    run_the_catalogue(&[Limits::default(), Limits { portable_only: true, shared_bytes: None }]);
}

#[test]
fn every_portable_kernel_matches_f64_in_an_rtx_4090s_shared_memory() {
    let Some(_turn) = gpu() else { return };
    run_the_catalogue(&[Limits { portable_only: true, shared_bytes: Some(RTX_4090.shared_bytes) }]);
}

/// The address of the scratch that a call would get now.
fn scratch(cuda: &mut Cuda) -> u64 {
    let mut needs = Needs::default();
    needs.counters = 1;
    needs.reserve(1 << 20);
    // SAFETY: the test has not destroyed the context.
    let queue = unsafe { cuda.launcher.queue() }.unwrap();
    cuda.pool.get(&queue, needs).unwrap().bytes
}

#[test]
fn a_capture_has_its_own_scratch_for_as_long_as_its_graph_lives() {
    let Some(_turn) = gpu() else { return };
    let mut cuda = Cuda::new(None).unwrap();
    // SAFETY: the primary context is retained.
    let _entered = unsafe { cuda.launcher.context().enter() }.unwrap();
    let mut stream = null_mut();
    host!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32));
    // SAFETY: the stream is destroyed last.
    unsafe { cuda.set_stream(stream.cast()) };
    let direct = scratch(&mut cuda);
    // Only the executable is kept, as PyTorch does.
    let mut capture = || {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        host!(cuStreamBeginCapture_v2(
            stream,
            sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL
        ));
        let address = scratch(&mut cuda);
        assert_eq!(scratch(&mut cuda), address, "a capture's calls share their scratch");
        host!(cuMemsetD8Async(address, 0, 1, stream));
        host!(cuStreamEndCapture(stream, &mut graph));
        host!(cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        host!(cuGraphDestroy(graph));
        (address, executable)
    };
    let (first, second) = (capture(), capture());
    assert_eq!(HashSet::from([direct, first.0, second.0]).len(), 3);

    // The driver reports a graph's end on a thread of its own, so that may take a moment.
    host!(cuGraphExecDestroy(first.1));
    let (mut live, deadline) = (vec![second], Instant::now() + Duration::from_secs(10));
    while live.iter().all(|&(address, _)| address != first.0) {
        assert!(Instant::now() < deadline, "a destroyed graph's scratch was never used again");
        std::thread::sleep(Duration::from_millis(20));
        let next = capture();
        assert!(next.0 != direct && live.iter().all(|&(address, _)| address != next.0));
        live.push(next);
    }
    live.into_iter().for_each(|(_, executable)| host!(cuGraphExecDestroy(executable)));
    host!(cuStreamDestroy_v2(stream));
}

#[test]
fn a_borrowed_primary_context_outlives_the_hosts_reference() {
    let Some(_turn) = gpu() else { return };
    let is_active = || {
        let (mut flags, mut active) = (0, 0);
        host!(cuDevicePrimaryCtxGetState(0, &mut flags, &mut active));
        active != 0
    };
    let mut primary = null_mut();
    host!(cuDevicePrimaryCtxRetain(&mut primary, 0));
    host!(cuCtxSetCurrent(primary));
    let mut cuda = Cuda::new(None).unwrap();
    host!(cuCtxSetCurrent(null_mut()));
    host!(cuDevicePrimaryCtxRelease_v2(0));
    assert!(is_active());
    check(&mut cuda, &Case { precision: Precision::Exact, ..Case::seeded(0) }).unwrap();
    drop(cuda);
    assert!(!is_active());
}

#[test]
fn dropping_after_the_host_destroyed_its_context_frees_nothing_of_another() {
    let Some(_turn) = gpu() else { return };
    let create = || {
        let mut context = null_mut();
        host!(cuCtxCreate_v2(&mut context, 0, 0));
        let mut cuda = Cuda::new(None).unwrap();
        (context, scratch(&mut cuda), cuda)
    };
    let (context, _, outlived) = create();
    host!(cuCtxDestroy_v2(context));
    // The driver tends to give this context the same handle and addresses.
    let (context, address, cuda) = create();
    drop(outlived);
    host!(cuMemsetD8_v2(address, 0, 1 << 20));
    drop(cuda);
    // SAFETY: the driver checks the address.
    assert!(unsafe { call!(cuMemsetD8_v2(address, 0, 1)) }.is_err(), "live scratch is freed");
    host!(cuCtxDestroy_v2(context));
}
