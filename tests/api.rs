//! The public Rust API: tensors, threads, and append-and-attend.

use std::sync::{Arc, Barrier};
use std::thread;

use custom_sdpa::{
    Append, Attention, CacheWrite, Context, CpuOptions, DType, Device, Status, Tensor, TensorMut,
};

fn context() -> Context {
    Context::cpu(CpuOptions::default()).unwrap()
}

#[test]
fn a_slice_is_the_same_memory() {
    let data: Vec<f32> = (0..24).map(|i| i as f32).collect();
    let tensor = Tensor::new(&data, &[1, 4, 2, 3]).unwrap().transposed();
    let part = tensor.slice(2, 1..3).unwrap().slice(1, 1..2).unwrap();
    assert_eq!((part.shape(), part.strides()), (&[1, 1, 2, 3][..], &[24, 3, 6, 1][..]));
    assert_eq!((part.dtype(), part.device()), (DType::F32, Device::Host));
    assert_eq!(part.as_ptr(), data[9..].as_ptr().cast());
    assert_eq!(tensor.slice(2, 4..4).unwrap().shape(), [1, 2, 0, 3]);
    for (dim, (start, end), word) in [(4, (0, 1), "dim"), (2, (3, 5), "3..5"), (2, (2, 1), "2..1")]
    {
        assert!(tensor.slice(dim, start..end).unwrap_err().message().contains(word));
    }
}

#[test]
fn a_request_runs_in_one_context_at_a_time() {
    let shape = [1, 2, 256, 64];
    let (ones, mut out) = (vec![1.0f32; 2 * 256 * 64], vec![0.0f32; 2 * 256 * 64]);
    let ones = Tensor::new(&ones, &shape).unwrap();
    let call = Attention::new(ones, ones, ones, TensorMut::new(&mut out, &shape).unwrap());

    // The pool holds the first call up until the second has been tried.
    let meeting = Arc::new(Barrier::new(2));
    let in_pool = Arc::clone(&meeting);
    let pool = Box::new(move |_: usize, _: &(dyn Fn(usize) + Sync)| {
        in_pool.wait();
        in_pool.wait();
    });
    let mut first = Context::cpu(CpuOptions::default().threads(2).parallel_for(pool)).unwrap();
    let call = &call;
    thread::scope(|scope| {
        scope.spawn(move || first.attention(call).unwrap());
        meeting.wait();
        let second = context().attention(call);
        meeting.wait();
        assert_eq!(second.unwrap_err().status(), Status::InvalidArgument);
    });
    context().attention(call).unwrap();
    assert!(out.iter().all(|value| (value - 1.0).abs() < 1e-5));
}

#[test]
fn append_and_attend_reads_a_quantized_cache_or_leaves_it_whole() {
    let (token, slots) = ([1, 1, 1, 4], [1, 1, 2, 4]);
    let (mut cache, mut scales, mut out) = ([0i8; 8], [0.0f32; 2], [0.0f32; 4]);
    let mut step = |position: i64, value: f32, scale: f64| {
        let (zeros, value) = ([0.0f32; 4], [value; 4]);
        let (q, out) = (Tensor::new(&zeros, &token)?, TensorMut::new(&mut out, &token)?);
        let write =
            CacheWrite::new(Tensor::new(&value, &token)?, TensorMut::new(&mut cache, &slots)?)
                .token_scales(TensorMut::new(&mut scales, &slots[..3])?);
        context().append_and_attend(&Append::new(write, None).start_pos(position), |cache| {
            Ok(Attention::new(q, cache.k, cache.v, out).scale(scale))
        })
    };
    step(0, 127.0, 1.0).unwrap();
    step(1, -254.0, 1.0).unwrap();
    assert!(step(1, 5.0, f64::NAN).unwrap_err().message().contains("scale"));
    assert_eq!((cache, scales), ([127, 127, 127, 127, -127, -127, -127, -127], [1.0, 2.0]));
    assert_eq!(out, [-63.5; 4]);
}
