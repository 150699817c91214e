//! Walks the catalogue: every kernel is reached, every feature is served, and the manual is
//! current.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt::Write;

use half::bf16;

use super::*;
use crate::backend::Backend;
use crate::cpu::Cpu;
use crate::cpu::tuning::Tuning;
use crate::dtype::{DType, Element};
use crate::host::Host;
use crate::problem::BackwardProblem;
use crate::request::{Attention, Gradients, Operand};
use crate::tensor::{Device, Tensor, TensorMut};

thread_local! {
    pub static USED: RefCell<BTreeSet<&'static CStr>> = const { RefCell::new(BTreeSet::new()) };
}

const FAST_PATHS: [&FastPath; 2] = [&FOLDED_SCALE, &INTERLEAVED_STREAMS];
const KEYS: usize = 256;
const SIZE: usize = 64;

fn cpu(isa: Isa, tuning: &str) -> Cpu {
    Cpu::new(Host::new(1, None, isa.name().to_str().ok()).unwrap(), Some(tuning)).unwrap()
}

fn random<T>(count: usize, from_f32: fn(f32) -> T) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(count as u64);
    (0..count).map(|_| from_f32(rng.f32() * 2.0 - 1.0)).collect()
}

fn tensor<'a, T: Element>(data: &'a [T], shape: &[usize]) -> Option<Tensor<'a>> {
    Some(Tensor::new(data, shape).unwrap())
}

/// One head of `rows` tokens in f64, with its log-sum-exp after each row.
fn reference(problem: &AttentionProblem, rows: usize) -> Vec<f64> {
    let real = |input: &crate::problem::Input, [page, slot]: [usize; 2], channel: usize| {
        let per_row =
            |view: Option<crate::view::View>| view.map(|view| view.float([page, 0, slot]));
        if let Some(block_bytes) = input.values.dtype.block_bytes() {
            let block = &input.values.row([page, 0, slot])[channel / 32 * block_bytes..];
            let code = match input.values.dtype {
                DType::Q8_0 => block[2 + channel % 32] as i8,
                _ => (block[2 + channel % 16] >> (channel % 32 / 16 * 4) & 15) as i8 - 8,
            };
            return half::f16::from_le_bytes([block[0], block[1]]).to_f64() * f64::from(code);
        }
        let stored = input.values.float([page, 0, slot, channel]);
        f64::from(stored - per_row(input.zero_points).unwrap_or(0.0))
            * f64::from(per_row(input.scales).unwrap_or(1.0))
    };
    let bias = |key| problem.dynamic_mask.map_or(0.0, |mask| mask.scores.float([0, 0, key]));
    let place = |key| problem.batch.locate(0, key).into();
    let mut results = Vec::new();
    for row in 0..rows {
        let mut keys: Vec<usize> = problem.visible_keys(0).seen_by_any(row..row + 1).collect();
        if let Some(lists) = &problem.key_lists {
            let listed = (0..lists.places()).flat_map(|place| lists.block([0, 0, 0, place]));
            keys = listed.filter(|key| keys.contains(key)).collect();
        }
        keys.sort_by(|&a, &b| bias(b).total_cmp(&bias(a)));
        keys.truncate(problem.dynamic_mask.map_or(KEYS, |mask| mask.keep));
        let mut sum = problem.sinks.map_or(0.0, |sinks| f64::from(sinks.float([0])).exp());
        let mut output = [0.0; SIZE];
        for key in keys {
            let products =
                (0..SIZE).map(|i| real(&problem.q, [0, row], i) * real(&problem.k, place(key), i));
            let score = products.sum::<f64>() * f64::from(problem.scale);
            let capped =
                problem.softcap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh());
            let addend = problem.mask.map_or(0.0, |mask| mask.float([0, 0, row, key]));
            let weight = (capped + f64::from(addend) + f64::from(bias(key))).exp();
            sum += weight;
            (0..SIZE).for_each(|i| output[i] += weight * real(&problem.v, place(key), i));
        }
        results.extend(output.map(|total| total / sum));
        results.extend(problem.lse.map(|_| sum.ln()));
    }
    results
}

/// Runs a request, holds it to `bound`, and returns the features that it needed.
fn check(cpu: &mut Cpu, request: &Attention, rows: usize, bound: f64) -> Features {
    let problem = &AttentionProblem::new(request, Device::Host).unwrap();
    cpu.attention(problem).unwrap();
    let result = |row| {
        let lse = problem.lse.map(|lse| lse.float([0, 0, row]));
        (0..SIZE).map(move |i| problem.out.float([0, 0, row, i])).chain(lse)
    };
    let (mut error, mut norm) = (0.0, 0.0);
    for (got, expected) in (0..rows).flat_map(result).zip(reference(problem, rows)) {
        error += (f64::from(got) - expected).powi(2);
        norm += expected * expected;
    }
    let (path, features) = (cpu.host.isa.name(), problem.features());
    assert!(error.sqrt() <= bound * norm.sqrt(), "{path:?}, {rows} rows, with {features}");
    features
}

fn run_types<T: Element, O: Element + Default>(cpu: &mut Cpu, from_f32: fn(f32) -> T, bound: f64) {
    for (rows, keys) in [(1, KEYS), (5, KEYS), (11, KEYS), (64, KEYS), (64, 20)] {
        let (q, cache) = (random(rows * SIZE, from_f32), random(keys * SIZE, from_f32));
        let (mut out, shape) = (vec![O::default(); rows * SIZE], [1, 1, rows, SIZE]);
        let (q, cache) =
            (tensor(&q, &shape).unwrap(), tensor(&cache, &[1, 1, keys, SIZE]).unwrap());
        let mut call = Attention::new(q, cache, cache, TensorMut::new(&mut out, &shape).unwrap());
        for operand in [&mut call.q, &mut call.k, &mut call.v] {
            operand.scales = tensor(&[0.01f32], &[1]).filter(|_| T::DTYPE != O::DTYPE);
        }
        check(cpu, &call, rows, bound);
    }
}

fn run_blocks(cpu: &mut Cpu, format: DType, precision: Precision, bound: f64) {
    // The last step of keys is a partial one.
    let (block_bytes, keys) = (format.block_bytes().unwrap(), KEYS - 5);
    let mut bytes = random(keys * SIZE / 32 * block_bytes, |x| (x * 128.0).floor() as i8 as u8);
    // Scales of either sign, for values of about 1.
    let exponent = if format == DType::Q8_0 { 0x20 } else { 0x30 };
    bytes.chunks_mut(block_bytes).for_each(|block| block[1] = block[1] & 0x83 | exponent);
    let cache = Tensor::blocks(&bytes, format, &[1, 1, keys, SIZE / 32 * block_bytes]).unwrap();
    for rows in [1, 2, 7] {
        let (q, shape) = (random(rows * SIZE, |x| x), [1, 1, rows, SIZE]);
        let mut out = vec![0.0f32; rows * SIZE];
        let out = TensorMut::new(&mut out, &shape).unwrap();
        let mut call = Attention::new(tensor(&q, &shape).unwrap(), cache, cache, out);
        call.precision = precision;
        check(cpu, &call, rows, bound);
    }
}

/// Keys with equal logits share the outputs' gradients equally, as their values'.
fn run_backward(cpu: &mut Cpu, tokens: usize) {
    let (shape, len) = ([1, 1, tokens, SIZE], tokens * SIZE);
    let (ones, threes, logit) = (vec![1.0f32; len], vec![3.0f32; len], (SIZE as f32).sqrt());
    let (mut data, mut lse) =
        ([(); 4].map(|()| ones.clone()), vec![logit + (tokens as f32).ln(); tokens]);
    let [out, grad_q, grad_k, grad_v] =
        data.each_mut().map(|data| TensorMut::new(data, &shape).unwrap());
    let (one, grad_out) = (tensor(&ones, &shape).unwrap(), tensor(&threes, &shape).unwrap());
    let call =
        Attention::new(one, one, one, out).lse(TensorMut::new(&mut lse, &shape[..3]).unwrap());
    let gradients = Gradients::new(grad_out, grad_q, grad_k, grad_v);
    cpu.attention_backward(&BackwardProblem::new(&call, &gradients, Device::Host).unwrap())
        .unwrap();
    assert!(data[3].iter().all(|gradient| (gradient / 3.0 - 1.0).abs() < 2e-5));
}

#[test]
fn every_kernel_for_this_processor_is_reached() {
    for isa in Isa::present() {
        for (name, tuning) in Tuning::PRESETS {
            let cpu = &mut cpu(isa, name);
            run_types::<f32, f32>(cpu, |x| x, 1e-5);
            run_types::<bf16, bf16>(cpu, bf16::from_f32, 6e-3);
            run_types::<i8, f32>(cpu, |x| (x * 127.0) as i8, 1e-5);
            for format in [DType::Q8_0, DType::Q4_0] {
                run_blocks(cpu, format, Precision::Exact, 1e-5);
                run_blocks(cpu, format, Precision::Int8, 0.015);
            }
            run_backward(cpu, 1);
            run_backward(cpu, KEYS);
            let kernels = || Kernels::of_isa(isa).iter();
            let mut declared: BTreeSet<_> = kernels().map(|kernel| kernel.name).collect();
            if kernels().any(|kernel| kernel.operands == [Operands::Bf16]) {
                declared.insert(FOLDED_SCALE.name);
            }
            let can_stream = !tuning.prefetches_streams || AVX2.contains(isa.path());
            if tuning.stream_token_bytes.is_some() && can_stream {
                declared.insert(INTERLEAVED_STREAMS.name);
            }
            assert_eq!(USED.take(), declared, "{isa:?}, tuned as {name}");
        }
    }
}

/// Returns the features that a request for `feature` needed.
fn run_feature(cpu: &mut Cpu, feature: Feature, rows: usize) -> Features {
    let (shape, cache_shape) = ([1, 1, rows, SIZE], [1, 1, KEYS, SIZE]);
    let (floats, bytes) = (random(KEYS * SIZE, |x| x), random(KEYS * SIZE, |x| (x * 127.0) as i8));
    let halves = random(KEYS * SIZE, bf16::from_f32);
    // 0x2000 is a scale of 2^-7.
    let blocks: Vec<u8> =
        bytes.chunks(32).flat_map(|codes| [&[0, 0x20], codes].concat()).map(|x| x as u8).collect();
    let (mut out, mut lse) = (vec![0.0f32; rows * SIZE], vec![0.0f32; rows]);
    let (q, offsets) = (random(rows * SIZE, |x| x), [0, rows as i32]);
    let cache = tensor(&floats, &cache_shape).unwrap();
    let output = TensorMut::new(&mut out, &shape).unwrap();
    let mut call = Attention::new(tensor(&q, &shape).unwrap(), cache, cache, output);
    let quantized = |shape: [usize; 4]| Operand {
        scales: tensor(&[0.01f32], &[1]),
        ..tensor(&bytes[..shape[2] * SIZE], &shape).unwrap().into()
    };
    let key_scores = tensor(&floats[..KEYS], &[1, 1, KEYS]);
    match feature {
        Feature::Lengths => call.kv_lens = tensor(&[200], &[1]),
        Feature::StartPositions => {
            (call.is_causal, call.start_positions) = (true, tensor(&[90], &[1]))
        }
        Feature::RightBound => call.window_right = Some(150),
        Feature::LeftBound => (call.start_pos, call.window_left) = (Some(100), Some(30)),
        Feature::PackedQueries => call.q_offsets = tensor(&offsets, &[2]),
        Feature::PackedKeys => call.k_offsets = tensor(&[21, 230], &[2]),
        Feature::Pages => {
            let pages = tensor(&floats, &[4, 1, KEYS / 4, SIZE]).unwrap().into();
            (call.k, call.v, call.page_table) = (pages, pages, tensor(&[3, 0, 2], &[1, 3]));
        }
        Feature::Mask => call.attn_mask = tensor(&floats[..rows * KEYS], &[rows, KEYS]),
        Feature::Softcap => call.softcap = Some(0.5),
        Feature::NonPositiveScale => call.scale = Some(-0.2),
        Feature::Sinks => call.sinks = tensor(&[5.0f32], &[1]),
        Feature::LogSumExp => call.lse = Some(TensorMut::new(&mut lse, &shape[..3]).unwrap()),
        Feature::KeyScores => (call.key_scores, call.keep) = (key_scores, Some(KEYS)),
        Feature::TopK => (call.key_scores, call.keep) = (key_scores, Some(40)),
        Feature::QuantizedQueries => call.q = quantized(shape),
        Feature::QuantizedCache => {
            (call.k, call.v) = (quantized(cache_shape), quantized(cache_shape))
        }
        Feature::ZeroPoints => {
            call.k = Operand { zero_points: tensor(&[9i8], &[1]), ..quantized(cache_shape) };
            call.v = call.k;
        }
        Feature::MaskOfOtherType => call.attn_mask = tensor(&halves[..rows * KEYS], &[rows, KEYS]),
        Feature::NarrowerCache => call.v = tensor(&halves, &cache_shape).unwrap().into(),
        Feature::BlockCache => {
            call.k = Tensor::blocks(&blocks, DType::Q8_0, &[1, 1, KEYS, 68]).unwrap().into()
        }
        Feature::KeyLists => {
            (call.key_indices, call.index_block) =
                (tensor(&[5, -1, 1, 5], &[1, 1, 1, 4]), (rows, 48))
        }
        Feature::BatchInvariant => call.batch_invariant = true,
        _ => panic!("no request here needs {}", feature.name()),
    }
    check(cpu, &call, rows, 1e-5)
}

#[test]
fn every_feature_is_served_in_prefill_and_in_decode() {
    for isa in Isa::present() {
        for &feature in Feature::ALL {
            for (rows, family) in [(2, Family::Decode), (64, Family::Prefill)] {
                assert!(run_feature(&mut cpu(isa, "intel"), feature, rows).contains(feature));
                let used = USED.take();
                let ran = |kernel: &Kernel| kernel.family == family && used.contains(kernel.name);
                assert!(KERNELS.iter().any(ran), "{family:?} did not serve {}", feature.name());
            }
        }
    }
}

#[test]
fn a_refusal_names_the_feature_that_no_kernel_supports() {
    let needed = Features::NONE.with(&[Feature::Softcap]);
    let refusal = Kernels(0).candidates(Family::Decode, Operands::Floats, needed).err().unwrap();
    assert_eq!(refusal.message(), "no CPU kernel supports softcap");
}

fn tables() -> String {
    let all = Features::NONE.with(Feature::ALL).with(Feature::OF_TRAINING);
    let lacking = |features| match all.outside(features) {
        Features::NONE => "All".to_owned(),
        lacking => format!("All but {lacking}"),
    };
    let mut text = String::from(
        "| Kernel | Paths | Operands | Tile, rows × keys | Cost | From rows | Features |\n",
    );
    text += "|---|---|---|---|--:|--:|---|\n";
    for Kernel { name, paths, operands, tile, cost, min_rows, features, .. } in &KERNELS {
        let names: Vec<_> = Path::ALL
            .into_iter()
            .filter(|&path| paths.contains(path))
            .map(|path| path.name().to_str().unwrap())
            .collect();
        let paths =
            if names.len() == Path::ALL.len() { "All".to_owned() } else { names.join(", ") };
        let operands = format!("{operands:?}").to_lowercase().replace(['[', ']'], "");
        let rows = tile.rows.map_or("panel".to_owned(), |rows| rows.to_string());
        let (name, keys, features) = (name.to_str().unwrap(), tile.keys, lacking(*features));
        writeln!(text, "| `{name}` | {paths} | {operands} | {rows} × {keys} | {cost} | {min_rows} | {features} |").unwrap();
    }
    text += "\n| Fast path | Features |\n|---|---|\n";
    for FastPath { name, features } in FAST_PATHS {
        writeln!(text, "| {} | {} |", name.to_str().unwrap(), lacking(*features)).unwrap();
    }
    text
}

#[test]
fn the_manual_lists_the_catalogue() {
    const MARK: &str = "<!-- catalogue -->\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/cpu.md");
    let manual = std::fs::read_to_string(path).unwrap();
    let [before, _, after] = manual.split(MARK).collect::<Vec<_>>().try_into().unwrap();
    let current = [before, &format!("\n{}\n", tables()), after].join(MARK);
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, current).unwrap();
    } else {
        assert!(manual == current, "docs/cpu.md is stale: run `UPDATE_DOCS=1 cargo test --lib`");
    }
}
