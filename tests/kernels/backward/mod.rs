//! The backward pass and dropout, on every path.

mod case;
mod reference;
mod refusals;
mod tiny_operands;

use custom_sdpa::{Context, DType, Dropout};
use fastrand::Rng;

use crate::around;
use crate::harness::{context, contexts};
use case::{Case, Inputs, NAMES, PLAIN, Packing, Results, TYPES};

const FULL_MASK: Option<[bool; 4]> = Some([true; 4]);

fn bits(results: &Results) -> Vec<u64> {
    results.iter().flatten().map(|value| value.to_bits()).collect()
}

/// Holds each result to its bound. An element that is not finite must be expected so.
fn check(inputs: &Inputs, context: &mut Context, expected: &Results) -> Results {
    let (case, path, results) = (inputs.case, context.isa().unwrap(), inputs.run(context));
    for (nth, (got, expected)) in results.iter().zip(expected).enumerate() {
        let bound = match case.types[usize::from(nth == 2 || nth == 3)] {
            DType::F32 => 2e-5,
            DType::F16 => 3e-3,
            _ => 2e-2,
        };
        assert_eq!(got.len(), expected.len());
        let (name, mut error, mut norm) = (NAMES[nth], 0.0, 0.0);
        for (i, (got, expected)) in got.iter().zip(expected).enumerate() {
            let is_finite = expected.is_finite();
            assert!(got.is_finite() == is_finite, "{path}: {name}[{i}] is {got} in {case:?}");
            if is_finite {
                (error, norm) = (error + (got - expected).powi(2), norm + expected * expected);
            }
        }
        // The terms are of size 1. Where they cancel, as for a row's only key, they set the error.
        let relative = (error / norm.max(1.0)).sqrt();
        assert!(relative <= bound, "{path}: {name} has error {relative:e} in {case:?}");
    }
    results
}

fn check_inputs(all: impl IntoIterator<Item = Inputs>) {
    let (mut serial, mut parallel) = (contexts(1, "generic"), contexts(3, "generic"));
    for inputs in all {
        let expected = inputs.reference();
        let results: Vec<_> =
            serial.iter_mut().map(|context| check(&inputs, context, &expected)).collect();
        let (shared, alone) = (inputs.run(parallel.last_mut().unwrap()), results.last().unwrap());
        assert!(bits(&shared) == bits(alone), "threads changed {:?}", inputs.case);
    }
}

fn check_all(cases: impl IntoIterator<Item = Case>) {
    check_inputs(cases.into_iter().zip(0..).map(|(case, seed)| Inputs::random(case, seed)));
}

/// The case with enough rows, keys and channels for its operands to be split on AMX.
fn for_amx(case: Case) -> Case {
    let (tokens, keys) = (case.tokens + 64usize.div_ceil(case.group), case.keys + 128);
    let [head_size, value_size] = [case.head_size, case.value_size].map(|size| 26 + size % 7);
    Case { tokens, keys, head_size, value_size, ..case }
}

#[test]
fn rows_keys_and_head_sizes_at_every_tile_edge() {
    let rows =
        around(&[2, 8, 16, 64, 128, 256]).map(|tokens| Case { tokens, causal: false, ..PLAIN });
    let keys = around(&[1, 8, 128, 256]).map(|keys| Case { keys, group: 2, ..PLAIN });
    let sizes = around(&[2, 8, 16, 64]).chain([256, 600]);
    let sizes =
        sizes.map(|size| Case { head_size: size, value_size: 80 - size % 80, scale: 0.1, ..PLAIN });
    let cases = rows.chain(keys).chain(sizes).enumerate();
    check_all(cases.map(|(nth, case)| Case { types: TYPES[nth % 2 * (nth / 2 % 4)], ..case }));
}

#[test]
fn split_operands_at_every_tile_edge() {
    let base = for_amx(Case { causal: false, ..PLAIN });
    let rows = around(&[80, 96, 128]).map(|tokens| Case { tokens, ..base });
    let keys = around(&[144, 160, 256]).map(|keys| Case { keys, causal: true, ..base });
    let sizes = [[32, 63], [64, 80], [81, 96], [129, 52]];
    let sizes =
        sizes.map(|[head_size, value_size]| Case { head_size, value_size, scale: 0.1, ..base });
    let cases = rows.chain(keys).chain(sizes).enumerate();
    check_all(cases.map(|(nth, case)| Case { types: TYPES[nth % 2 * (nth / 2 % 4)], ..case }));
}

#[test]
fn seeded_combinations_of_features() {
    let mut rng = Rng::with_seed(11);
    let random = |offset| {
        let packing =
            [Packing::Padded, Packing::Queries, Packing::Both][rng.usize(..5).saturating_sub(2)];
        let by_key = packing != Packing::Both;
        // Along a mask of one column the gradient is only what the sinks and the log-sum-exp leave.
        let mask = [rng.bool(), rng.bool(), rng.bool(), rng.u8(..6) > 0];
        Case {
            types: TYPES[rng.usize(..6).saturating_sub(2)],
            batch: rng.usize(1..4),
            packing,
            kv_heads: rng.usize(1..3),
            group: rng.usize(1..4),
            tokens: if rng.u8(..4) == 0 { rng.usize(0..4) } else { rng.usize(4..40) },
            keys: if rng.bool() { rng.usize(0..40) } else { rng.usize(40..300) },
            head_size: rng.usize(1..20),
            value_size: rng.usize(1..20),
            scale: if rng.u8(..8) == 0 { -0.2 } else { 0.3 },
            causal: rng.bool(),
            window: (rng.u8(..4) == 0).then(|| rng.i64(0..100)),
            softcap: (rng.u8(..4) == 0).then_some(1.5),
            keep: (by_key && rng.u8(..3) == 0).then(|| rng.usize(1..150)),
            mask: (by_key && rng.bool()).then_some(mask),
            sinks: rng.u8(..3) == 0,
            grad_lse: rng.bool() || !mask[3],
            dropout: (rng.u8(..4) == 0).then(|| Dropout { p: 0.3, seed: rng.u64(..), offset }),
        }
    };
    let cases: Vec<_> = (0..120).map(random).collect();
    let split = cases.iter().step_by(4).map(|&case| for_amx(case));
    check_all(cases.iter().copied().chain(split));
}

/// Heads of several chunks and blocks, which threads cut into cells.
#[test]
fn thread_counts_and_repeats_give_the_same_bits() {
    let large = Case { tokens: 150, group: 2, keys: 270, sinks: true, ..PLAIN };
    let dropout = Some(Dropout { p: 0.1, seed: 1, offset: 2 });
    let cases = [
        Case { causal: false, softcap: Some(2.0), dropout, ..large },
        Case { kv_heads: 3, window: Some(70), keep: Some(270), ..large },
        Case { kv_heads: 2, mask: Some([false, false, true, true]), ..large },
        Case { batch: 2, mask: Some([false, true, false, true]), ..large },
        Case { batch: 2, packing: Packing::Both, types: TYPES[2], ..large },
        Case { kv_heads: 2, keep: Some(140), ..large },
        Case { kv_heads: 7, tokens: 300, keys: 12, causal: false, ..large },
        Case { keep: Some(60), window: Some(200), mask: FULL_MASK, ..large },
        // So many bands that each cuts the keys in its own way.
        Case { tokens: 512, keys: 530, mask: Some([false, false, false, true]), ..large },
        Case { tokens: 512, keys: 640, window: Some(300), ..large },
        // The last head is in halves.
        Case { kv_heads: 3, batch: 2, sinks: false, packing: Packing::Both, ..large },
        Case { tokens: 400, keys: 400, sinks: false, dropout, ..large },
    ];
    let wide = |case| Case { head_size: 32, value_size: 28, ..case };
    let path = contexts(1, "generic").last().unwrap().isa().unwrap();
    for (case, seed) in cases.into_iter().chain(cases.map(wide)).zip(0..) {
        let inputs = Inputs::random(case, seed);
        let expected =
            bits(&check(&inputs, &mut context(path, "generic", 1, None), &inputs.reference()));
        for threads in [2, 5] {
            let shared = inputs.run(&mut context(path, "generic", threads, None));
            assert!(bits(&shared) == expected, "{threads} threads changed {case:?}");
        }
    }
}

#[test]
fn what_a_row_cannot_see_leaves_its_gradients_alone() {
    let base = Case { tokens: 45, group: 2, mask: FULL_MASK, grad_lse: true, ..PLAIN };
    let cases =
        [base, Case { softcap: Some(2.0), sinks: true, ..base }, Case { keep: Some(9), ..base }];
    let garbage = [f32::NAN, f32::INFINITY, f32::MIN];
    let split = cases.map(|case| Case { tokens: 133, keys: 128, ..for_amx(case) });
    check_inputs(cases.into_iter().chain(split).zip(0..).map(|(case, seed)| {
        let mut inputs = Inputs::random(case, seed);
        let (slots, is_hidden) = (inputs.k_shape[2], |key: usize| key % 7 == 3);
        for (i, addend) in inputs.mask.iter_mut().enumerate() {
            *addend = if is_hidden(i % slots) { f32::NEG_INFINITY } else { 0.25 };
        }
        for cache in [&mut inputs.k, &mut inputs.v] {
            cache.edit(|key, _, old| if is_hidden(key) { garbage[key % 3] } else { old });
        }
        // These rows lie before the first key.
        inputs.q.edit(|token, _, old| if token < 5 { garbage[token % 3] } else { old });
        inputs
    }));
}

/// A tile is cut to the band at both ends, so the panels of a strip differ in their keys.
#[test]
fn a_mask_that_is_a_band() {
    let case = Case { tokens: 150, keys: 150, causal: false, mask: FULL_MASK, ..PLAIN };
    let split = Case { head_size: 32, value_size: 32, ..case };
    let bands = [(case, 150, f32::NEG_INFINITY), (case, 5, f32::MIN), (split, 40, f32::MIN)];
    check_inputs(bands.map(|(case, width, hidden)| {
        let mut inputs = Inputs::random(case, 0);
        for (i, addend) in inputs.mask.iter_mut().enumerate() {
            let distance = (i / case.keys).checked_sub(i % case.keys);
            *addend = if distance.is_some_and(|distance| distance < width) { 0.0 } else { hidden };
        }
        inputs
    }));
}

#[test]
fn a_visible_nan_reaches_only_its_rows_and_their_keys() {
    for (tokens, size) in [(40, 8), (130, 32)] {
        let case = Case {
            tokens,
            keys: tokens,
            head_size: size,
            value_size: size,
            window: Some(3),
            ..PLAIN
        };
        let mut inputs = Inputs::random(case, 0);
        let mut expected = inputs.reference();
        inputs.k.edit(|key, _, old| if key == 17 { f32::NAN } else { old });
        for (result, spoilt) in expected.iter_mut().zip([17..21, 17..21, 14..21, 14..21]) {
            result[size * spoilt.start..size * spoilt.end].fill(f64::NAN);
        }
        contexts(1, "generic")
            .iter_mut()
            .for_each(|context| _ = check(&inputs, context, &expected));
    }
}

/// A row's dS sums to 0 only if the logits round as in the forward pass. What is left of that sum,
/// or of a product's precision, reaches dQ times the offset.
#[test]
fn keys_with_a_common_offset() {
    let case = Case { tokens: 70, keys: 200, head_size: 128, scale: 0.2, causal: false, ..PLAIN };
    let split = Case { value_size: 32, ..case };
    check_inputs([case, split, Case { types: TYPES[3], ..split }].map(|case| {
        let mut inputs = Inputs::random(case, 0);
        inputs.k.edit(|_, channel, old| old + if channel % 3 == 0 { 12.0 } else { -9.0 });
        inputs
    }));
}

/// dP and dO·O then cancel in their first digits.
#[test]
fn values_with_a_common_offset() {
    let case =
        Case { tokens: 70, keys: 200, head_size: 32, value_size: 64, causal: false, ..PLAIN };
    let mut inputs = Inputs::random(case, 0);
    inputs.v.edit(|_, channel, old| old + if channel % 3 == 0 { 6.0 } else { -5.0 });
    check_inputs([inputs]);
}

/// The output is then its value times dropout's factor, rounded, and dO·O does not cancel dP.
#[test]
fn a_rows_only_key_beside_dropout() {
    let dropout = Some(Dropout { p: 0.3, seed: 1, offset: 2 });
    let case = Case { tokens: 128, keys: 128, value_size: 256, window: Some(0), dropout, ..PLAIN };
    let long = Case { tokens: 130, keys: 130, types: TYPES[1], ..case };
    check_all([
        Case { types: TYPES[1], ..case },
        long,
        Case { types: TYPES[2], head_size: 32, ..long },
    ]);
}

/// Beside such addends f32 absorbs the scores, and the log-sum-exp absorbs the logarithm of the sum.
#[test]
fn rows_whose_logits_are_all_huge() {
    let huge = [(f32::MIN, false), (-1e20, false), (1e30, false), (f32::MIN, true)];
    check_inputs(huge.into_iter().zip(0..).map(|((huge, splits), seed)| {
        let case = Case { tokens: 30, keys: 140, mask: FULL_MASK, sinks: huge > 0.0, ..PLAIN };
        let case = if splits { for_amx(case) } else { case };
        let mut inputs = Inputs::random(case, seed);
        let slots = inputs.k_shape[2];
        for (token, row) in inputs.mask.chunks_mut(slots).enumerate() {
            row.fill(if token < 19 { huge } else { 0.0 });
        }
        inputs
    }));
}

#[test]
fn dropout_keeps_its_share_and_scales_it() {
    // With equal weights and values of 1, a row's output is its kept share over `1 - p`.
    let uniform = Case { tokens: 64, keys: 256, causal: false, scale: 0.0, value_size: 1, ..PLAIN };
    let context = &mut contexts(1, "generic").pop().unwrap();
    let mut shares = |p: f64, seed, offset| -> Vec<f64> {
        let mut inputs =
            Inputs::random(Case { dropout: Some(Dropout { p, seed, offset }), ..uniform }, 0);
        inputs.v.edit(|_, _, _| 1.0);
        let [out, ..] = inputs.run(context);
        out.into_iter().map(|value| if p < 1.0 { value * (1.0 - p) } else { value }).collect()
    };
    for p in [0.1, 0.5, 0.9] {
        let (rows, variance) = (shares(p, 5, 0), p * (1.0 - p) / 256.0);
        let mean = rows.iter().sum::<f64>() / 64.0;
        assert!((mean - (1.0 - p)).abs() < 4.0 * (variance / 64.0).sqrt(), "kept {mean} at {p}");
        let spread = rows.iter().map(|share| (share - mean).powi(2)).sum::<f64>() / 63.0;
        assert!((0.5..1.8).contains(&(spread / variance)), "variance {spread} at {p}");
        assert!(rows != shares(p, 6, 0) && rows != shares(p, 5, 1));
    }
    assert!(shares(1.0, 5, 0).iter().all(|&value| value == 0.0));
    assert!(shares(0.0, 5, 0).iter().all(|&value| value == 1.0));
}
