//! The microkernels, alone: one thread, one KV head, and data that stays in L2, so that the time
//! is the register tiles' and the softmax's. Throughput is in multiply-adds.
//!
//! `cargo bench -- prefill/avx2` picks a kernel and a path.

use std::time::Duration;

use criterion::{Criterion, Throughput};
use custom_sdpa::{Attention, Context, CpuOptions, Element, Tensor, TensorMut, bf16, f16};

const PATHS: &[&str] = &[
    "scalar",
    "avx2",
    "avx2-vnni",
    "avx512",
    "avx512-vnni",
    "avx512-bf16",
    "amx",
    "neon",
    "neon-dotprod",
    "neon-i8mm",
    "neon-bf16",
];
const KEYS: usize = 256;
/// A name, rows and a head size. With 4 channels the softmax is nearly all the work.
const SHAPES: [(&str, usize, usize); 3] =
    [("prefill", 192, 128), ("decode", 4, 128), ("softmax", 192, 4)];

/// `T` is the inputs' type, and `O` the output's.
fn bench<T: Element, O: Element + Default>(criterion: &mut Criterion, from_f32: fn(f32) -> T) {
    let random =
        |count: usize| (0..count).map(|_| from_f32(fastrand::f32() - 0.5)).collect::<Vec<T>>();
    for &path in PATHS {
        let mut options = CpuOptions::default();
        (options.threads, options.isa) = (1, Some(path));
        let Some(mut context) =
            Context::cpu(options).ok().filter(|context| context.isa() == Some(path))
        else {
            continue;
        };
        for (kernel, rows, size) in SHAPES {
            let (q, k, v) = (random(rows * size), random(KEYS * size), random(KEYS * size));
            let mut out = vec![O::default(); rows * size];
            let mut call = Attention::new(
                Tensor::new(&q, &[1, 1, rows, size]).unwrap(),
                Tensor::new(&k, &[1, 1, KEYS, size]).unwrap(),
                Tensor::new(&v, &[1, 1, KEYS, size]).unwrap(),
                TensorMut::new(&mut out, &[1, 1, rows, size]).unwrap(),
            );
            for operand in [&mut call.q, &mut call.k, &mut call.v] {
                operand.scales =
                    (T::DTYPE != O::DTYPE).then(|| Tensor::new(&[0.004f32], &[1]).unwrap());
            }
            criterion
                .benchmark_group(format!("{kernel}/{path}"))
                .throughput(Throughput::Elements((2 * rows * KEYS * size) as u64))
                .bench_function(T::DTYPE.to_string(), |bencher| {
                    bencher.iter(|| context.attention(&call).unwrap())
                });
        }
    }
}

fn main() {
    let criterion = &mut Criterion::default()
        .warm_up_time(Duration::from_millis(100))
        .measurement_time(Duration::from_millis(500))
        .configure_from_args();
    bench::<f32, f32>(criterion, |x| x);
    bench::<f16, f16>(criterion, f16::from_f32);
    bench::<bf16, bf16>(criterion, bf16::from_f32);
    bench::<i8, f32>(criterion, |x| (x * 254.0) as i8);
    criterion.final_summary();
}
