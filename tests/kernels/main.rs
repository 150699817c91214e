//! Walks both CPU kernels on every path of this architecture, through the Rust API. It is small
//! enough for an emulator; cpp-tests has the wider suite, on one path at a time.

mod data;
mod reference;

use std::io::Write;

use custom_sdpa::DType::{Bf16, E4m3, F16, F32, I8};
use custom_sdpa::{Attention, Context, CpuOptions, DType, Precision, Tensor, TensorMut};
use data::Data;
use fastrand::Rng;
use reference::Reference;

#[cfg(target_arch = "x86_64")]
const PATHS: &[&str] =
    &["scalar", "avx2", "avx2-vnni", "avx512", "avx512-vnni", "avx512-bf16", "amx"];
#[cfg(target_arch = "aarch64")]
const PATHS: &[&str] = &["scalar", "neon", "neon-dotprod"];

/// q, k, v and out.
const TYPES: [[DType; 4]; 7] = [
    [F32; 4],
    [F16; 4],
    [Bf16; 4],
    [I8, I8, I8, F32],
    [F32, I8, I8, F32],
    [Bf16, E4m3, E4m3, Bf16],
    [I8, I8, Bf16, Bf16],
];

/// One batch entry whose last row sits at its last key.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    types: [DType; 4],
    kv_heads: usize,
    group: usize,
    tokens: usize,
    keys: usize,
    spare_slots: usize,
    head_size: usize,
    value_size: usize,
    causal: bool,
    window: Option<i64>,
    softcap: Option<f64>,
    keep: Option<usize>,
    masked: bool,
    sinks: bool,
    precision: Precision,
}

const PLAIN: Case = Case {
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
    fn slots(&self) -> usize {
        self.keys + self.spare_slots
    }
}

/// For each path that this processor has, contexts of one thread and of three.
fn contexts() -> Vec<[Context; 2]> {
    let context = |path, threads| {
        let mut options = CpuOptions::default();
        (options.isa, options.threads) = (Some(path), threads);
        Context::cpu(options).unwrap()
    };
    let present = |path: &&&'static str| {
        let present = context(path, 1).isa() == Some(path);
        if !present {
            // Not `eprintln!`, which the test runner would hide.
            let note = format!("skipped {path}: this processor lacks it\n");
            std::io::stderr().write_all(note.as_bytes()).unwrap();
        }
        present
    };
    PATHS.iter().filter(present).map(|path| [context(path, 1), context(path, 3)]).collect()
}

fn check_all(cases: impl IntoIterator<Item = Case>) {
    let mut contexts = contexts();
    for (seed, case) in cases.into_iter().enumerate() {
        check(&case, &mut Rng::with_seed(seed as u64), &mut contexts);
    }
}

fn check(case: &Case, rng: &mut Rng, contexts: &mut [[Context; 2]]) {
    let &Case { types, kv_heads, tokens, keys, head_size, value_size, .. } = case;
    let (heads, slots) = (kv_heads * case.group, case.slots());
    let mut random = |dtype, shape, valid| {
        let heads_first = rng.bool();
        Data::random(&mut rng.fork(), dtype, shape, valid, heads_first)
    };
    let q = random(types[0], [heads, tokens, head_size], tokens);
    let k = random(types[1], [kv_heads, slots, head_size], keys);
    let v = random(types[2], [kv_heads, slots, value_size], keys);
    // Runs of hidden, clear and biased keys, long enough to cover whole tiles.
    let runs: Vec<u8> = (0..=slots / 90).map(|_| rng.u8(0..3)).collect();
    let addend = |i: usize| [f32::NEG_INFINITY, 0.0, rng.f32()][runs[i % slots / 90] as usize];
    let mask: Option<Vec<f32>> = case.masked.then_some((0..tokens * slots).map(addend).collect());
    let key_scores: Vec<f32> =
        (0..kv_heads * slots).map(|_| f32::from(rng.i8(-20..20)) / 16.0).collect();
    let sinks: Option<Vec<f32>> = case.sinks.then(|| (0..heads).map(|_| rng.f32() * 4.0).collect());
    let (mask, sinks, kv_lens) = (mask.as_deref(), sinks.as_deref(), [keys as i32]);
    let reference = Reference {
        case,
        q: &q.exact,
        k: &k.exact,
        v: &v.exact,
        mask,
        key_scores: &key_scores,
        sinks,
    };
    let (expected, expected_lse) = reference.attend();

    let run = |context: &mut Context| {
        let mut out =
            Data::random(&mut Rng::new(), types[3], [heads, tokens, value_size], 0, false);
        let mut lse = vec![f32::NAN; heads * tokens];
        let mut call = Attention::new(
            q.operand().values,
            k.operand().values,
            v.operand().values,
            out.output(),
        );
        (call.q, call.k, call.v) = (q.operand(), k.operand(), v.operand());
        call.lse = Some(TensorMut::new(&mut lse, &[1, heads, tokens]).unwrap());
        call.kv_lens = Some(Tensor::new(&kv_lens, &[1]).unwrap());
        call.attn_mask = mask.map(|mask| Tensor::new(mask, &[tokens, slots]).unwrap());
        call.sinks = sinks.map(|sinks| Tensor::new(sinks, &[heads]).unwrap());
        call.key_scores =
            case.keep.map(|_| Tensor::new(&key_scores, &[1, kv_heads, slots]).unwrap());
        (call.is_causal, call.window_left, call.softcap) = (case.causal, case.window, case.softcap);
        (call.keep, call.precision) = (case.keep, case.precision);
        context.attention(&call).unwrap();
        (out.values(), lse)
    };
    let (power, bound) = match (case.precision, types[3]) {
        (Precision::Int8, _) => (1.0, 0.03),
        (_, F32) => (2.0, 1e-5),
        (_, F16) => (2.0, 1e-3),
        _ => (2.0, 6e-3),
    };
    let norm = |values: &mut dyn Iterator<Item = f64>| {
        values.map(|x| x.abs().powf(power)).sum::<f64>().powf(1.0 / power)
    };
    for [serial, parallel] in contexts {
        let (path, (out, lse)) = (serial.isa().unwrap(), run(serial));
        let error = norm(&mut out.iter().zip(&expected).map(|(got, expected)| got - expected));
        assert!(
            error <= bound * norm(&mut expected.iter().copied()),
            "{path}: error {error:e} in {case:?}"
        );
        for (&got, &expected) in lse.iter().zip(&expected_lse) {
            let got = f64::from(got);
            assert!(
                got == expected || (got - expected).abs() <= bound,
                "{path}: lse {got}, not {expected}, in {case:?}"
            );
        }
        assert!(run(parallel) == (out, lse), "{path}: threads changed the bits of {case:?}");
    }
}

fn around(edges: &[usize]) -> impl Iterator<Item = usize> {
    edges.iter().flat_map(|&edge| edge - 1..=edge + 1)
}

/// Each case with the next of the types, in turn, and the first few with every type.
fn typed(cases: impl Iterator<Item = Case>) -> impl Iterator<Item = Case> {
    cases
        .enumerate()
        .flat_map(|(i, case)| [0, 2, 1 + i % 6].map(|which| Case { types: TYPES[which], ..case }))
}

#[test]
fn rows_at_every_tile_edge() {
    let tokens = around(&[2, 5, 8, 11, 14, 17, 20, 24, 28, 36, 48, 60, 64, 96, 512]);
    check_all(typed(tokens.map(|tokens| Case { tokens, head_size: 16, value_size: 16, ..PLAIN })));
}

#[test]
fn keys_at_every_tile_edge() {
    let cases = |keys| {
        [(1, 4), (7, 2), (31, 2)].map(|(tokens, group)| Case {
            tokens,
            group,
            keys,
            head_size: 16,
            ..PLAIN
        })
    };
    check_all(typed(around(&[2, 8, 16, 32, 64, 80, 128, 256]).flat_map(cases)));
}

#[test]
fn head_sizes_at_every_tile_edge() {
    let cases = |size| {
        [3, 13, 62].map(|tokens| Case {
            tokens,
            keys: 20,
            head_size: size,
            value_size: size,
            ..PLAIN
        })
    };
    check_all(typed(around(&[2, 8, 16, 32, 48, 64, 128]).chain([96, 4096]).flat_map(cases)));
}

#[test]
fn tokens_that_fill_whole_ways_of_l1() {
    let wide_tokens = Case { kv_heads: 8, head_size: 256, value_size: 256, ..PLAIN };
    let cases = around(&[8, 24, 128]).map(|keys| (keys, 2)).chain([(9, 10), (25, 13)]);
    check_all(typed(cases.map(|(keys, group)| Case { keys, group, ..wide_tokens })));
}

/// Where such blocks are read as streams, the masked and the partly seen must keep their order.
#[test]
fn blocks_of_several_pages() {
    let case = |(nth, keys): (usize, usize)| Case {
        keys,
        kv_heads: 1 + nth % 2,
        tokens: [1, 3, 12][nth % 3],
        head_size: 64,
        value_size: 128,
        window: (nth % 4 == 3).then_some(200),
        masked: nth % 5 == 4,
        ..PLAIN
    };
    check_all(typed(around(&[129, 160, 200, 256, 264, 400, 700]).enumerate().map(case)));
}

/// Every tile that spans a row, on a partial block, whole blocks and split keys.
#[test]
fn few_rows_on_short_heads() {
    let sizes = [64, 79, 80, 96, 128];
    let shapes = (1..=4).flat_map(|rows| (0..sizes.len()).map(move |size| (rows, size)));
    let cases = shapes.flat_map(|shape| [0, 1, 2].map(|types| (shape, TYPES[types])));
    check_all(cases.enumerate().map(|(nth, ((rows, size), types))| {
        let group = if nth % 2 == 0 { 1 } else { rows };
        Case {
            types,
            kv_heads: 2,
            group,
            tokens: rows / group,
            keys: [37, 256, 301, 530][nth % 4],
            head_size: sizes[size],
            value_size: sizes[(size + nth % 3) % sizes.len()],
            ..PLAIN
        }
    }));
}

/// One thread takes all of a head's splits and merges them itself. Three do so with six heads.
#[test]
fn splits_merge_alike_in_a_task_and_after_the_tasks() {
    let case = |kv_heads| Case { kv_heads, group: 2, tokens: 2, keys: 600, sinks: true, ..PLAIN };
    check_all(typed([2, 4, 6].into_iter().map(case)));
}

#[test]
fn split_keys() {
    let case =
        |(tokens, keys)| Case { tokens, keys, head_size: 8, value_size: 8, sinks: true, ..PLAIN };
    check_all(typed([(1, 511), (1, 513), (2, 9000), (21, 1100), (62, 2049)].into_iter().map(case)));
}

#[test]
fn seeded_combinations_of_features() {
    let mut rng = Rng::with_seed(7);
    check_all((0..150).map(|_| Case {
        types: TYPES[rng.usize(..TYPES.len())],
        kv_heads: rng.usize(1..4),
        group: rng.usize(1..8),
        tokens: if rng.bool() { rng.usize(1..4) } else { rng.usize(4..30) },
        keys: rng.usize(0..300),
        spare_slots: rng.usize(1..20),
        head_size: rng.usize(1..9) * 8,
        value_size: rng.usize(1..40),
        causal: rng.u8(..4) > 0,
        window: (rng.u8(..4) == 0).then(|| rng.i64(0..100)),
        softcap: (rng.u8(..4) == 0).then_some(2.0),
        keep: (rng.u8(..3) == 0).then(|| rng.usize(1..120)),
        masked: rng.u8(..4) == 0,
        sinks: rng.u8(..4) == 0,
        precision: Precision::Exact,
    }));
}

/// The ramp's mean over what each row sees, under a mask that hides with f32's lowest value.
#[test]
fn faint_keys_count_only_for_rows_that_see_nothing_else() {
    let (slots, shown) = (1100, 600..661);
    let (zeros, ramp) = (vec![0.0f32; slots], (0..slots).map(|key| key as f32).collect::<Vec<_>>());
    let mask: Vec<f32> =
        (0..slots).map(|key| if shown.contains(&key) { 0.0 } else { f32::MIN }).collect();
    for [context, _] in &mut contexts() {
        for (start, tokens) in [(1099, 1), (598, 4), (570, 100), (600, 100)] {
            let (mut out, rows, keys) = (vec![0.0f32; tokens], [1, 1, tokens, 1], [1, 1, slots, 1]);
            let [q, k, v] = [(&zeros, rows), (&zeros, keys), (&ramp, keys)]
                .map(|(data, shape)| Tensor::new(data, &shape).unwrap());
            let mut call = Attention::new(q, k, v, TensorMut::new(&mut out, &rows).unwrap());
            (call.is_causal, call.start_pos) = (true, Some(start as i64));
            call.attn_mask = Some(Tensor::new(&mask, &[slots]).unwrap());
            context.attention(&call).unwrap();
            for (position, mean) in (start..).zip(out) {
                let twice = if position < 600 { position } else { 600 + position.min(660) };
                assert!((2.0 * mean - twice as f32).abs() < 1e-3, "{mean} at position {position}");
            }
        }
    }
}

#[test]
fn int8_precision() {
    let case = |types| Case {
        types,
        tokens: 40,
        group: 2,
        keys: 150,
        head_size: 64,
        sinks: true,
        precision: Precision::Int8,
        ..PLAIN
    };
    check_all(TYPES.map(case));
}
