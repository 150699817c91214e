//! Caches in the block formats, multiplied as floats and as integers.

use custom_sdpa::{Attention, DType, Precision, Tensor, TensorMut, f16};
use fastrand::Rng;

use crate::harness::contexts;

const SIZE: usize = 96;

/// Random blocks with scales of either sign, and the values that they stand for.
fn cache(rng: &mut Rng, format: DType, keys: usize) -> (Vec<u8>, Vec<f64>) {
    let (mut bytes, mut values) = (Vec::new(), Vec::new());
    let (code_bytes, largest) = if format == DType::Q8_0 { (32, 128.0) } else { (16, 8.0) };
    for _ in 0..keys * SIZE / 32 {
        let scale = f16::from_f32((1.0 + rng.f32()) / if rng.bool() { largest } else { -largest });
        let codes: Vec<u8> = (0..code_bytes).map(|_| rng.u8(..)).collect();
        values.extend((0..32).map(|i| match format {
            DType::Q8_0 => f64::from(codes[i] as i8) * scale.to_f64(),
            _ => (f64::from(codes[i % 16] >> (i / 16 * 4) & 15) - 8.0) * scale.to_f64(),
        }));
        bytes.extend(scale.to_le_bytes().into_iter().chain(codes));
    }
    (bytes, values)
}

fn reference(query: &[f32], keys: &[f64], values: &[f64]) -> [f64; SIZE] {
    let (mut output, mut sum) = ([0.0; SIZE], 0.0);
    for (key, value) in keys.chunks(SIZE).zip(values.chunks(SIZE)) {
        let score: f64 = query.iter().zip(key).map(|(&q, k)| f64::from(q) * k).sum();
        let weight = (score / (SIZE as f64).sqrt()).exp();
        sum += weight;
        output.iter_mut().zip(value).for_each(|(output, value)| *output += weight * value);
    }
    output.map(|total| total / sum)
}

#[test]
fn each_count_of_rows_and_each_last_step() {
    let (mut rng, mut contexts) = (Rng::with_seed(0), contexts(1, "generic"));
    for (rows, keys) in [(1, 1), (2, 19), (3, 128), (4, 141), (7, 38), (13, 70), (64, 40)] {
        for format in [DType::Q8_0, DType::Q4_0] {
            let [(k_bytes, k), (v_bytes, v)] = [(); 2].map(|()| cache(&mut rng, format, keys));
            let q: Vec<f32> = (0..rows * SIZE).map(|_| 2.0 * rng.f32() - 1.0).collect();
            let expected: Vec<f64> = q.chunks(SIZE).flat_map(|q| reference(q, &k, &v)).collect();
            let (shape, stored) = ([1, 1, rows, SIZE], [1, 1, keys, k_bytes.len() / keys]);
            let [k, v] =
                [&k_bytes, &v_bytes].map(|it| Tensor::blocks(it, format, &stored).unwrap());
            for context in &mut contexts {
                for (precision, bound) in [(Precision::Exact, 1e-5), (Precision::Int8, 0.015)] {
                    let mut out = vec![f32::NAN; rows * SIZE];
                    let (q, to) = (Tensor::new(&q, &shape), TensorMut::new(&mut out, &shape));
                    let call = Attention::new(q.unwrap(), k, v, to.unwrap()).precision(precision);
                    context.attention(&call).unwrap();
                    let errors =
                        out.iter().zip(&expected).map(|(&got, want)| f64::from(got) - want);
                    let error = errors.map(|error| error * error).sum::<f64>().sqrt();
                    let norm = expected.iter().map(|want| want * want).sum::<f64>().sqrt();
                    let path = context.isa();
                    assert!(
                        error <= bound * norm,
                        "{path:?}, {format}, {precision:?}, {rows} rows"
                    );
                }
            }
        }
    }
}
