//! What is particular to Arm's matrix instructions.

use custom_sdpa::{Attention, Context, CpuOptions, Precision, Tensor, TensorMut, bf16};
use fastrand::Rng;

use crate::harness::{Case, PLAIN, TYPES, check_all, context, contexts};

/// `make test-arm` names the paths of each processor that it emulates.
#[test]
fn detection_finds_the_expected_paths() {
    let default = Context::cpu(CpuOptions::default()).unwrap().isa().unwrap();
    let highest = context("neon-bf16", "generic", 1, None).isa().unwrap();
    match std::env::var("SDPA_TEST_PATHS") {
        Ok(expected) => assert_eq!(format!("{default},{highest}"), expected),
        Err(_) => assert!(default == highest || default == "neon-dotprod"),
    }
}

/// One to four micropanels, on heads either side of the depth that is interleaved at once.
#[test]
fn every_matrix_tile_at_every_depth() {
    let cases = [(33, 120), (38, 136), (44, 256), (48, 272)].map(|(tokens, head_size)| {
        let case = Case { tokens, head_size, keys: 140, value_size: 12, ..PLAIN };
        [
            Case { types: TYPES[2], ..case },
            Case { types: TYPES[6], ..case },
            Case { precision: Precision::Int8, head_size: 2 * head_size, ..case },
        ]
    });
    check_all(cases.into_iter().flatten());
}

/// `bfmmla` rounds its sums to odd and flushes subnormal products. Scores with a large common part
/// show the first, and small values under small weights the second.
#[test]
fn bf16_keeps_its_bound_on_large_scores_and_small_values() {
    const ROWS: usize = 32;
    const KEYS: usize = 512;
    const SIZE: usize = 64;
    let mut rng = Rng::with_seed(1);
    for (common, spread, magnitude) in [(16.0, 0.25, 1.0), (0.0, 3.0, 1e-28), (0.0, 1.0, 1e30)] {
        let mut random = |rows, center: f32, radius: f32| -> Vec<bf16> {
            let element = |_| bf16::from_f32(center + radius * (2.0 * rng.f32() - 1.0));
            (0..rows * SIZE).map(element).collect()
        };
        let (q, k) = (random(ROWS, common, spread), random(KEYS, common, spread));
        let v = random(KEYS, 0.0, magnitude);

        let expected_row = |query: &[bf16]| {
            let score = |key: &[bf16]| {
                query.iter().zip(key).map(|(a, b)| a.to_f64() * b.to_f64()).sum::<f64>() / 8.0
            };
            let scores: Vec<f64> = k.chunks(SIZE).map(score).collect();
            let highest = scores.iter().copied().fold(f64::MIN, f64::max);
            let weights: Vec<f64> = scores.iter().map(|score| (score - highest).exp()).collect();
            let channel = |i: usize| {
                let terms = weights.iter().zip(v.chunks(SIZE)).map(|(w, row)| w * row[i].to_f64());
                terms.sum::<f64>() / weights.iter().sum::<f64>()
            };
            (0..SIZE).map(channel).collect::<Vec<_>>()
        };
        let expected: Vec<f64> = q.chunks(SIZE).flat_map(expected_row).collect();

        for mut context in contexts(1, "generic") {
            let (mut out, rows) = (vec![bf16::NAN; ROWS * SIZE], [1, 1, ROWS, SIZE]);
            let [k, v] = [&k, &v].map(|cache| Tensor::new(cache, &[1, 1, KEYS, SIZE]).unwrap());
            let result = TensorMut::new(&mut out, &rows).unwrap();
            context
                .attention(&Attention::new(Tensor::new(&q, &rows).unwrap(), k, v, result))
                .unwrap();
            let squared_error: f64 =
                out.iter().zip(&expected).map(|(got, want)| (got.to_f64() - want).powi(2)).sum();
            let error = (squared_error / expected.iter().map(|x| x * x).sum::<f64>()).sqrt();
            assert!(
                error <= 6e-3,
                "{:?}: error {error:e} at {common}, {magnitude:e}",
                context.isa()
            );
        }
    }
}
