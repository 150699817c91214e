//! Garbage in hidden keys, large logits and values, and long sums.

use custom_sdpa::{DType, Precision};

use crate::harness::{Case, Inputs, Output, PLAIN, TYPES, contexts};

/// Each type in decode's three kinds of tile and in prefill, on whole vectors and on padded ones.
/// AMX splits the f32 of the last.
fn shapes() -> impl Iterator<Item = Case> {
    TYPES.into_iter().flat_map(|types| {
        [(2, 64), (6, 20), (11, 32), (70, 48), (70, 60)].map(|(tokens, size)| Case {
            types,
            tokens,
            keys: 300,
            head_size: size,
            value_size: size,
            ..PLAIN
        })
    })
}

fn check(inputs: &Inputs, expected: &Output) {
    contexts(1, "intel").iter_mut().for_each(|context| _ = inputs.check(context, expected));
}

#[test]
fn garbage_that_no_row_sees_changes_no_bit() {
    for (nth, case) in shapes().enumerate() {
        let keep = [None, Some(300), Some(100)][nth % 3];
        let mut inputs = Inputs::random(Case { keep, ..case }, 0);
        let hidden = |key: usize| key < 3 || key % 50 == 7 || key >= 295;
        inputs.mask =
            Some((0..300).map(|key| if hidden(key) { f32::NEG_INFINITY } else { 0.0 }).collect());
        let (expected, mut contexts) = (inputs.reference(), contexts(1, "intel"));
        let clean: Vec<_> =
            contexts.iter_mut().map(|context| inputs.check(context, &expected).bits()).collect();
        for garbage in [f32::NAN, f32::NEG_INFINITY, 3e38] {
            for cache in [&mut inputs.k, &mut inputs.v] {
                cache.edit(|key, _, old| if hidden(key) { garbage } else { old });
            }
            (0..300).filter(|&key| hidden(key)).for_each(|key| inputs.key_scores[key] = garbage);
            for (context, clean) in contexts.iter_mut().zip(&clean) {
                assert!(
                    inputs.run(context).bits() == *clean,
                    "{:?}: {garbage} in {case:?}",
                    context.isa()
                );
            }
        }
    }
}

#[test]
fn values_that_are_not_finite_reach_just_the_rows_and_channels_that_see_them() {
    for case in shapes() {
        let mut inputs = Inputs::random(Case { window: Some(200), ..case }, 1);
        // Only the first row sees `behind`, and only the last sees key 299.
        let (behind, floats) =
            (100 - case.tokens, ![DType::I8, DType::E4m3].contains(&case.types[2]));
        inputs.v.edit(|key, channel, old| match (key, channel) {
            (299, 0) => f32::NAN,
            (299, 1 | 2) if floats => f32::INFINITY,
            (298, 2 | 3) if floats => f32::NEG_INFINITY,
            (_, 5) if key == behind => f32::NAN,
            _ => old,
        });
        let expected = inputs.reference();
        assert!(
            expected.values[0].is_finite()
                && expected.values[(case.tokens - 1) * case.value_size].is_nan()
        );
        check(&inputs, &expected);
    }
}

#[test]
fn a_nan_key_reaches_just_the_rows_that_see_it() {
    for case in shapes() {
        let mut inputs = Inputs::random(case, 2);
        let hides = |i: usize| i % 300 == 150 && (i / 300).is_multiple_of(2);
        inputs.mask = Some(
            (0..case.tokens * 300)
                .map(|i| if hides(i) { f32::NEG_INFINITY } else { 0.0 })
                .collect(),
        );
        inputs.k.edit(|key, _, old| if key == 150 { f32::NAN } else { old });
        let expected = inputs.reference();
        assert!(expected.lse[0].is_finite() && expected.lse[1].is_nan());
        check(&inputs, &expected);
    }
}

#[test]
fn the_largest_values_have_a_finite_mean() {
    for case in shapes().filter(|case| [TYPES[0], TYPES[2]].contains(&case.types)) {
        let largest =
            if case.types == TYPES[0] { f32::MAX } else { custom_sdpa::bf16::MAX.to_f32() };
        for keys in [300, 1100] {
            let mut inputs = Inputs::random(Case { keys, sinks: keys == 300, ..case }, 3);
            inputs.v.edit(|_, channel, old| [largest, -largest, old * 1e38][channel % 3]);
            check(&inputs, &inputs.reference());
        }
    }
}

/// The smaller planes of such numbers lie below f32's normal range.
#[test]
fn tiny_operands_keep_their_digits() {
    for [q, k, v] in [[1e-33, 1e33, 1.0], [1e35, 1e-35, 1.0], [1.0, 1.0, 1e-33]] {
        let case =
            Case { tokens: 70, keys: 300, head_size: 64, value_size: 64, causal: false, ..PLAIN };
        let mut inputs = Inputs::random(case, 0);
        inputs.q.edit(|_, _, old| old * q);
        inputs.k.edit(|_, _, old| old * k);
        inputs.v.edit(|_, _, old| old * v);
        check(&inputs, &inputs.reference());
    }
}

/// The logits are finite, but their products before the scale of 1/8 are not.
#[test]
fn logits_near_the_end_of_f32() {
    for (types, tokens) in
        [0, 2].into_iter().flat_map(|types| [(TYPES[types], 2), (TYPES[types], 70)])
    {
        let mut inputs =
            Inputs::random(Case { types, tokens, head_size: 64, causal: false, ..PLAIN }, 4);
        inputs.q.edit(|_, _, _| 2f32.powi(60));
        inputs.k.edit(|key, _, _| 2f32.powi(64) * if key % 30 == 9 { 1.0 } else { -1.0 });
        check(&inputs, &inputs.reference());
    }
}

/// Each of the other keys weighs less than half of the last bit of key 0's weight.
#[test]
fn long_sums_take_in_small_terms() {
    for (tokens, keys, keep, [head_size, value_size]) in [
        (1, 300_000, None, [1, 4]),
        (1, 100_000, Some(99_999), [1, 4]),
        (60, 60_000, Some(59_999), [1, 4]),
        (64, 10_000, Some(9_999), [26, 26]),
    ] {
        let case = Case { tokens, keys, keep, head_size, value_size, causal: false, ..PLAIN };
        let mut inputs = Inputs::random(case, 5);
        inputs.key_scores.fill(0.0);
        inputs.q.edit(|token, _, _| 17.0 + (token % 6) as f32);
        inputs.k.edit(|key, channel, _| f32::from(key + channel == 0));
        inputs.v.edit(|key, _, _| if key == 0 { 1.0 } else { -1.1 });
        check(&inputs, &inputs.reference());
    }
}

#[test]
fn hidden_keys_do_not_coarsen_int8() {
    let case = Case { tokens: 256, keys: 256, head_size: 64, precision: Precision::Int8, ..PLAIN };
    let garbage: [fn(f32) -> f32; 3] = [|old| old * 1e5, |_| 1e30, |_| f32::NAN];
    for garbage in garbage {
        // The first 64 rows see keys with a large offset. Most keys, which they do not see, are
        // garbage.
        let mut inputs = Inputs::random(case, 6);
        inputs.k.edit(|_, channel, old| old + if channel % 20 == 3 { 40.0 } else { 0.0 });
        let mut expected = inputs.reference();
        inputs.k.edit(|key, _, old| if key < 64 { old } else { garbage(old) });
        for context in &mut contexts(1, "generic") {
            let result = inputs.run(context);
            expected.values.truncate(64 * case.value_size);
            let errors = result
                .values
                .iter()
                .zip(&expected.values)
                .map(|(got, expected)| (got - expected).abs());
            let error = errors.sum::<f64>() / expected.values.iter().map(|x| x.abs()).sum::<f64>();
            assert!(error < 0.03, "{:?}: {error}", context.isa());
        }
    }
}
