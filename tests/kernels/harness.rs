//! Describes a case, makes its tensors, and checks a result against the reference.

use std::io::Write;

use custom_sdpa::DType::{Bf16, E4m3, F16, F32, I8};
use custom_sdpa::{
    Attention, Context, CpuOptions, DType, ParallelFor, Precision, Tensor, TensorMut,
};
use fastrand::Rng;

use crate::data::Data;
use crate::reference::Reference;

#[cfg(target_arch = "x86_64")]
const PATHS: &[&str] =
    &["scalar", "avx2", "avx2-vnni", "avx512", "avx512-vnni", "avx512-bf16", "amx"];
#[cfg(target_arch = "aarch64")]
const PATHS: &[&str] = &["scalar", "neon", "neon-dotprod", "neon-i8mm", "neon-bf16"];

/// q, k, v and out.
pub const TYPES: [[DType; 4]; 7] = [
    [F32; 4],
    [F16; 4],
    [Bf16; 4],
    [I8, I8, I8, F32],
    [F32, I8, I8, F32],
    [Bf16, E4m3, E4m3, Bf16],
    [I8, I8, Bf16, Bf16],
];

/// One sequence whose last row sits at its last key.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub types: [DType; 4],
    pub kv_heads: usize,
    pub group: usize,
    pub tokens: usize,
    pub keys: usize,
    pub spare_slots: usize,
    pub head_size: usize,
    pub value_size: usize,
    pub causal: bool,
    pub window: Option<i64>,
    pub softcap: Option<f64>,
    pub keep: Option<usize>,
    pub masked: bool,
    pub sinks: bool,
    pub precision: Precision,
}

pub const PLAIN: Case = Case {
    types: TYPES[0],
    kv_heads: 1,
    group: 1,
    tokens: 1,
    keys: 70,
    spare_slots: 0,
    head_size: 32,
    value_size: 32,
    causal: true,
    window: None,
    softcap: None,
    keep: None,
    masked: false,
    sinks: false,
    precision: Precision::Exact,
};

impl Case {
    pub fn slots(&self) -> usize {
        self.keys + self.spare_slots
    }
}

#[cfg(target_arch = "x86_64")]
pub const TUNINGS: [&str; 5] = ["generic", "intel", "zen3", "zen4", "zen5"];
/// Off AVX-512, Zen's presets change only what is prefetched.
#[cfg(not(target_arch = "x86_64"))]
pub const TUNINGS: [&str; 2] = ["generic", "intel"];

pub fn context(path: &str, tuning: &str, threads: usize, pool: Option<ParallelFor>) -> Context {
    let mut options = CpuOptions::default();
    (options.isa, options.tuning) = (Some(path), Some(tuning));
    (options.threads, options.parallel_for) = (threads, pool);
    Context::cpu(options).unwrap()
}

/// A context for each path that this processor has.
pub fn contexts(threads: usize, tuning: &str) -> Vec<Context> {
    static REPORT: std::sync::Once = std::sync::Once::new();
    let all = PATHS.iter().map(|&path| (path, context(path, tuning, threads, None)));
    let (present, absent): (Vec<_>, Vec<_>) =
        all.partition(|(path, context)| context.isa() == Some(path));
    REPORT.call_once(|| {
        for (path, _) in absent {
            // Not `eprintln!`, which the test runner would hide.
            let note = format!("skipped {path}: this processor lacks it\n");
            std::io::stderr().write_all(note.as_bytes()).unwrap();
        }
    });
    present.into_iter().map(|(_, context)| context).collect()
}

/// Checks each case on every path and tuning, on one thread and on up to three.
pub fn check_all(cases: impl IntoIterator<Item = Case>) {
    let mut contexts = TUNINGS.map(|tuning| (contexts(1, tuning), contexts(3, tuning)));
    for (seed, case) in cases.into_iter().enumerate() {
        let inputs = Inputs::random(case, seed as u64);
        let expected = inputs.reference();
        for (nth, (serial, parallel)) in contexts.iter_mut().enumerate() {
            for (serial, parallel) in serial.iter_mut().zip(parallel) {
                let result = inputs.check(serial, &expected);
                if nth == seed % TUNINGS.len() {
                    assert!(
                        inputs.run(parallel).bits() == result.bits(),
                        "threads changed {case:?}"
                    );
                }
            }
        }
    }
}

/// Row-major `[H,S,Dv]`, and `[H,S]`.
pub struct Output {
    pub values: Vec<f64>,
    pub lse: Vec<f64>,
}

impl Output {
    /// With one pattern for all NaNs.
    pub fn bits(&self) -> Vec<u64> {
        let bits = |x: &f64| if x.is_nan() { u64::MAX } else { x.to_bits() };
        self.values.iter().chain(&self.lse).map(bits).collect()
    }
}

pub struct Inputs {
    pub case: Case,
    pub q: Data,
    pub k: Data,
    pub v: Data,
    /// `[Sq,Sk]`, or `[Sk]`.
    pub mask: Option<Vec<f32>>,
    /// `[Hkv,Sk]`.
    pub key_scores: Vec<f32>,
    pub sinks: Option<Vec<f32>>,
}

impl Inputs {
    pub fn random(case: Case, seed: u64) -> Self {
        let Case { types, kv_heads, tokens, keys, head_size, value_size, .. } = case;
        let (heads, slots, mut rng) = (kv_heads * case.group, case.slots(), Rng::with_seed(seed));
        let mut random = |dtype, shape, valid| {
            let heads_first = rng.bool();
            Data::random(&mut rng.fork(), dtype, shape, valid, heads_first)
        };
        let q = random(types[0], [heads, tokens, head_size], tokens);
        let k = random(types[1], [kv_heads, slots, head_size], keys);
        let v = random(types[2], [kv_heads, slots, value_size], keys);
        // Runs of hidden, unbiased and biased keys, long enough to cover whole tiles.
        let runs: Vec<u8> = (0..=slots / 90).map(|_| rng.u8(0..3)).collect();
        let addend = |i: usize| [f32::NEG_INFINITY, 0.0, rng.f32()][runs[i % slots / 90] as usize];
        let mask = case.masked.then_some((0..tokens * slots).map(addend).collect());
        let key_scores = (0..kv_heads * slots).map(|_| f32::from(rng.i8(-20..20)) / 16.0).collect();
        let sinks = case.sinks.then(|| (0..heads).map(|_| rng.f32() * 4.0).collect());
        Self { case, q, k, v, mask, key_scores, sinks }
    }

    pub fn reference(&self) -> Output {
        let Self { case, q, k, v, mask, key_scores, sinks } = self;
        let (q, k, v, mask, sinks) =
            (&q.exact, &k.exact, &v.exact, mask.as_deref(), sinks.as_deref());
        let (values, lse) = Reference { case, q, k, v, mask, key_scores, sinks }.attend();
        Output { values, lse }
    }

    pub fn run(&self, context: &mut Context) -> Output {
        let Self { case, q, k, v, mask, key_scores, sinks } = self;
        let (heads, tokens, slots) = (case.kv_heads * case.group, case.tokens, case.slots());
        let shape = [heads, tokens, case.value_size];
        let mut out = Data::random(&mut Rng::new(), case.types[3], shape, 0, false);
        let (mut lse, kv_lens) = (vec![f32::NAN; heads * tokens], [case.keys as i32]);
        let mut call = Attention::new(
            q.operand().values,
            k.operand().values,
            v.operand().values,
            out.output(),
        );
        (call.q, call.k, call.v) = (q.operand(), k.operand(), v.operand());
        call.lse = Some(TensorMut::new(&mut lse, &[1, heads, tokens]).unwrap());
        call.kv_lens = Some(Tensor::new(&kv_lens, &[1]).unwrap());
        call.attn_mask =
            mask.as_ref().map(|mask| Tensor::new(mask, &[mask.len() / slots, slots]).unwrap());
        call.sinks = sinks.as_ref().map(|sinks| Tensor::new(sinks, &[heads]).unwrap());
        call.key_scores =
            case.keep.map(|_| Tensor::new(key_scores, &[1, case.kv_heads, slots]).unwrap());
        (call.is_causal, call.window_left, call.softcap) = (case.causal, case.window, case.softcap);
        (call.keep, call.precision) = (case.keep, case.precision);
        context.attention(&call).unwrap();
        Output { values: out.values(), lse: lse.into_iter().map(f64::from).collect() }
    }

    /// Runs the case, and holds it to its bound. An element that is not finite must be expected so.
    pub fn check(&self, context: &mut Context, expected: &Output) -> Output {
        let (case, path, result) = (self.case, context.isa().unwrap(), self.run(context));
        let (power, bound) = match (case.precision, case.types[3]) {
            (Precision::Int8, _) => (1, 0.03),
            (_, F32) => (2, 1e-5),
            (_, F16) => (2, 1e-3),
            _ => (2, 6e-3),
        };
        let (mut error, mut norm) = (0.0, 0.0);
        for (i, (&got, &expected)) in result.values.iter().zip(&expected.values).enumerate() {
            if expected.is_finite() && got.is_finite() {
                error += (got - expected).abs().powi(power);
                norm += expected.abs().powi(power);
            } else {
                let same = got == expected || got.is_nan() && expected.is_nan();
                assert!(same, "{path}: element {i} is {got}, not {expected}, in {case:?}");
            }
        }
        let relative = (error / norm).powf(1.0 / f64::from(power));
        assert!(error == 0.0 || relative <= bound, "{path}: error {relative:e} in {case:?}");
        for (&got, &expected) in result.lse.iter().zip(&expected.lse) {
            // A large log-sum-exp is as good as f32's last bits.
            let near = (got - expected).abs() <= bound.max(expected.abs() * 1e-6);
            let same = got == expected || got.is_nan() && expected.is_nan();
            assert!(
                same || near && expected.is_finite(),
                "{path}: lse {got}, not {expected}, in {case:?}"
            );
        }
        result
    }
}
