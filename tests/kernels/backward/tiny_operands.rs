//! Operands whose smaller planes on AMX lie below f32's normal range.

use custom_sdpa::Dropout;

use super::case::{Case, Inputs, NAMES, PLAIN, Results, TYPES};
use super::{FULL_MASK, bits, check_inputs};
use crate::harness::contexts;

/// One head, with enough rows, keys and channels to be split on AMX.
const SPLIT: Case =
    Case { tokens: 150, keys: 170, head_size: 32, value_size: 32, causal: false, ..PLAIN };

/// The factors of Q, K, V and dO, and the step between the channels that get them.
type Factors = ([f32; 4], usize);

const FACTORS: [Factors; 11] = [
    ([1e-34, 1e34, 1.0, 100.0], 1),
    ([1e34, 1e-34, 1.0, 100.0], 1),
    ([1e-34, 1e34, 1.0, 100.0], 2),
    ([1e34, 1e-34, 1.0, 100.0], 2),
    ([1.0, 1.0, 1e35, 1e-35], 2),
    ([1.0, 1.0, 1e-33, 1e6], 1),
    ([1e-34, 1.0, 1.0, 1e6], 1),
    ([1.0, 1e-35, 1.0, 1e6], 1),
    ([1.0, 1.0, 1e-16, 1e-16], 1),
    ([1e-23, 1.0, 1.0, 1e-9], 1),
    ([1.0, 1.0, 1.0, 1e-31], 1),
];

/// Which tokens, and which keys, keep their usual size.
type Usual = [fn(usize) -> bool; 2];

const THIRDS: Usual = [|token| token % 3 == 0, |key| key % 3 == 0];

fn scale(inputs: &mut Inputs, ([q, k, v, grad_out], step): Factors, [token, key]: Usual) {
    for (data, factor, is_usual) in [
        (&mut inputs.q, q, token),
        (&mut inputs.k, k, key),
        (&mut inputs.v, v, key),
        (&mut inputs.grad_out, grad_out, token),
    ] {
        data.edit(
            |at, channel, old| if is_usual(at) || channel % step > 0 { old } else { old * factor },
        );
    }
}

/// The elements of dQ, dK or dV for the usual tokens or keys, or for the others.
fn part(results: &Results, nth: usize, usual: Usual, is_usual: bool) -> Vec<f64> {
    let rows = results[nth].chunks(SPLIT.head_size).enumerate();
    let rows = rows.filter(|(at, _)| usual[usize::from(nth > 1)](*at) == is_usual);
    rows.flat_map(|(_, row)| row).copied().collect()
}

/// Holds the usual rows and the others to the bound apart, since either would drown the other's error.
fn check_digits(case: Case, usual: Usual, prepare: impl Fn(&mut Inputs)) {
    for factors in FACTORS {
        let mut inputs = Inputs::random(case, 0);
        prepare(&mut inputs);
        scale(&mut inputs, factors, usual);
        let expected = inputs.reference();
        for context in &mut contexts(1, "generic") {
            let (path, results) = (context.isa().unwrap(), inputs.run(context));
            for (nth, is_usual) in (1..4).flat_map(|nth| [(nth, false), (nth, true)]) {
                let [got, expected] =
                    [&results, &expected].map(|all| part(all, nth, usual, is_usual));
                let error: f64 = got.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
                let norm: f64 = expected.iter().map(|value| value * value).sum();
                let (name, relative) = (NAMES[nth], (error / norm).sqrt());
                let is_close = error == 0.0 || relative <= 2e-5;
                assert!(is_close, "{path}: {name} has error {relative:e} at {factors:?}");
            }
        }
    }
}

/// The usual tokens see the usual keys, and the others the others.
fn mask_thirds_apart(inputs: &mut Inputs) {
    let ([token, key], slots) = (THIRDS, inputs.k_shape[2]);
    for (i, addend) in inputs.mask.iter_mut().enumerate() {
        *addend = if token(i / slots) == key(i % slots) { 0.0 } else { f32::NEG_INFINITY };
    }
}

#[test]
fn keep_their_digits() {
    check_digits(SPLIT, [|_| false; 2], |_| {});
}

#[test]
fn beside_keys_that_a_mask_hides() {
    let is_hidden = |key: usize| key < 20 || key.is_multiple_of(50);
    let case = Case { mask: Some([false, false, false, true]), ..SPLIT };
    check_digits(case, [|_| false, is_hidden], |inputs| {
        for (key, addend) in inputs.mask.iter_mut().enumerate() {
            *addend = if is_hidden(key) { f32::NEG_INFINITY } else { 0.0 };
        }
    });
}

#[test]
fn beside_keys_that_the_dynamic_mask_drops() {
    check_digits(Case { keep: Some(140), ..SPLIT }, [|_| false, |key| key < 30], |inputs| {
        inputs.key_scores[..30].fill(-9.0);
    });
}

/// The later rows have no gradient, as where a loss ignores them.
#[test]
fn beside_keys_that_only_later_rows_see() {
    let usual: Usual = [|token| token >= 100, |key| key >= 120];
    check_digits(Case { causal: true, ..SPLIT }, usual, |inputs| {
        inputs.grad_out.edit(|token, _, old| if token >= 100 { 0.0 } else { old });
    });
}

#[test]
fn beside_rows_that_see_no_key() {
    let case = Case { tokens: SPLIT.keys + 10, causal: true, ..SPLIT };
    check_digits(case, [|token| token < 10, |_| false], |_| {});
}

#[test]
fn beside_usual_rows_with_keys_of_their_own() {
    check_digits(Case { mask: FULL_MASK, ..SPLIT }, THIRDS, mask_thirds_apart);
}

#[test]
fn leave_the_bits_of_rows_that_do_not_see_them() {
    for (types, keys) in [(TYPES[0], 170), (TYPES[2], 128)] {
        let case = Case { types, keys, mask: FULL_MASK, ..SPLIT };
        for context in &mut contexts(1, "generic") {
            let mut usual_part = |factors| {
                let mut inputs = Inputs::random(case, 0);
                mask_thirds_apart(&mut inputs);
                scale(&mut inputs, factors, THIRDS);
                let results = inputs.run(context);
                bits(&std::array::from_fn(|nth| part(&results, nth % 4, THIRDS, true)))
            };
            let expected = usual_part(([1.0; 4], 1));
            for factors in FACTORS {
                assert!(usual_part(factors) == expected, "{factors:?} changed bits in {case:?}");
            }
        }
    }
}

/// Some rows of each chunk have a tiny channel, and the last see a tiny key. Each row's share of
/// every gradient must count once, however threads cut the head.
#[test]
fn among_usual_rows_with_every_feature() {
    let base = Case { group: 2, keys: 300, causal: true, sinks: true, grad_lse: true, ..SPLIT };
    let dropout = Some(Dropout { p: 0.2, seed: 1, offset: 2 });
    let cases = [
        Case { softcap: Some(2.0), dropout, ..base },
        Case { keep: Some(140), ..base },
        Case { types: TYPES[2], tokens: 100, keys: 128, ..base },
        Case { types: TYPES[2], dropout, window: Some(70), ..base },
        Case { mask: FULL_MASK, ..base },
    ];
    let with_tiny_rows = |case: Case| {
        let mut inputs = Inputs::random(case, 0);
        inputs.q.edit(|token, channel, old| if token % 5 + channel == 0 { 1e-34 } else { old });
        inputs.k.edit(|key, _, old| if key == case.keys - 20 { old * 1e-34 } else { old });
        inputs
    };
    check_inputs(cases.map(with_tiny_rows));

    // Every other row's log-sum-exp is computed again.
    let mut inputs = with_tiny_rows(Case { mask: FULL_MASK, sinks: false, ..base });
    for (row, addends) in inputs.mask.chunks_mut(base.keys).enumerate() {
        addends.fill(if row % 2 == 0 { f32::MIN } else { 0.0 });
    }
    check_inputs([inputs]);
}
