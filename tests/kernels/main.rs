//! Walks the CPU kernels on every path of this architecture, through the Rust API. It is small
//! enough for an emulator; cpp-tests has the wider suite, on one path at a time.

#[cfg(target_arch = "aarch64")]
mod arm;
mod backward;
mod blocks;
mod data;
mod extremes;
mod guarded;
mod harness;
mod reference;
mod threads;

use custom_sdpa::{Attention, DType, Precision, Tensor, TensorMut};
use fastrand::Rng;
use harness::{Case, Inputs, PLAIN, TYPES, check_all, contexts};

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
    let tokens = around(&[2, 5, 8, 11, 14, 17, 20, 24, 28, 36, 44, 48, 60, 64, 96, 512]);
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
    let large_tokens = Case { kv_heads: 8, head_size: 256, value_size: 256, ..PLAIN };
    let cases = around(&[8, 24, 128]).map(|keys| (keys, 2)).chain([(9, 10), (25, 13)]);
    check_all(typed(cases.map(|(keys, group)| Case { keys, group, ..large_tokens })));
}

/// Where such blocks are read as streams, those that a mask or a bound cuts must keep their order.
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

/// Each height and width of the tiles for 16 registers, in key order and as streams of a few heads.
#[cfg(target_arch = "x86_64")]
#[test]
fn rows_and_columns_that_fill_few_registers() {
    let sizes = [16, 48, 64, 80, 96, 112];
    let cases = (1..=9).flat_map(|rows| [0, 1, 2].map(|types| (rows, TYPES[types])));
    check_all(cases.enumerate().map(|(nth, (group, types))| Case {
        types,
        group,
        kv_heads: [3, 1, 4, 2][nth % 4],
        keys: [259, 19, 384, 141, 300][nth % 5],
        head_size: sizes[(nth + group) % sizes.len()],
        value_size: sizes[nth / 2 % sizes.len()],
        ..PLAIN
    }));
}

/// One thread takes all of a head's splits and merges them itself. Three do so with six heads.
#[test]
fn splits_merge_alike_in_a_task_and_after_the_tasks() {
    let case = |kv_heads| Case { kv_heads, group: 2, tokens: 2, keys: 600, sinks: true, ..PLAIN };
    check_all(typed([2, 4, 6].into_iter().map(case)));
}

/// Tiles of each height, with strips that are partial in their keys and in their columns.
#[test]
fn many_rows_on_long_heads() {
    let shapes = [(10, 3, 272, 272), (16, 133, 576, 512), (19, 70, 400, 300), (28, 17, 280, 336)];
    let case = |(nth, (group, keys, head_size, value_size))| {
        let (kv_heads, masked) = (1 + nth % 2, nth == 2);
        Case { kv_heads, group, keys, head_size, value_size, masked, spare_slots: 2, ..PLAIN }
    };
    check_all(typed(shapes.into_iter().enumerate().map(case)));
    check_all([Case { types: TYPES[4], group: 12, keys: 520, ..case((0, shapes[0])) }]);
}

/// A row's last vector overlaps the one before, after an even and an odd number of whole ones.
#[test]
fn decode_at_head_sizes_between_whole_vectors() {
    let shapes = [17, 36, 52, 100]
        .into_iter()
        .flat_map(|size| (0..TYPES.len()).map(move |types| (size, types)));
    check_all(shapes.enumerate().map(|(nth, (head_size, types))| {
        let (group, value_size) = (1 + nth % 6, 140 - head_size);
        let case = Case { kv_heads: 2, group, tokens: 1, keys: 45, masked: nth % 4 == 3, ..PLAIN };
        Case { types: TYPES[types], head_size, value_size, ..case }
    }));
}

/// Each count of packs and each last tile of rows. An odd key ends some steps, before NaN.
#[test]
fn pairs_of_bf16_in_decode() {
    let sizes = [(32, 96), (64, 64), (96, 32), (576, 512), (64, 40), (40, 64)];
    check_all([5, 6, 7, 8, 11, 13, 18, 22, 27].into_iter().enumerate().map(|(nth, rows)| {
        let ((head_size, value_size), keys) = (sizes[nth % sizes.len()], [37, 128, 271][nth % 3]);
        let (kv_heads, group) = if nth == 0 { (12, rows) } else { (2, 1) };
        let case = Case { kv_heads, group, tokens: rows / group, keys, spare_slots: 1, ..PLAIN };
        Case { types: [DType::Bf16; 4], head_size, value_size, masked: nth % 4 == 3, ..case }
    }));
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
fn negligible_keys_count_only_for_rows_that_see_nothing_else() {
    let (slots, shown) = (1100, 600..661);
    let (zeros, ramp) = (vec![0.0f32; slots], (0..slots).map(|key| key as f32).collect::<Vec<_>>());
    let mask: Vec<f32> =
        (0..slots).map(|key| if shown.contains(&key) { 0.0 } else { f32::MIN }).collect();
    for context in &mut contexts(1, "generic") {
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

/// A tile is cut to the band at both ends, and the last block ends in padding.
#[test]
fn a_mask_that_is_a_band() {
    let mut contexts = contexts(1, "generic");
    let bands = [(300, f32::NEG_INFINITY), (5, f32::NEG_INFINITY), (70, f32::MIN), (1, f32::MIN)];
    for (seed, (width, hidden)) in bands.into_iter().enumerate() {
        let (tokens, keys, types) = (150, 150 + 31 * seed, TYPES[seed]);
        let case = Case { types, tokens, keys, group: 1 + seed, causal: false, ..PLAIN };
        let case = Case { head_size: 32, value_size: 32, ..case };
        let mut inputs = Inputs::random(case, seed as u64);
        let addend = |i: usize| {
            let distance = (i / case.slots() + keys - tokens).checked_sub(i % case.slots());
            if distance.is_some_and(|distance| distance < width) { 0.0 } else { hidden }
        };
        inputs.mask = Some((0..tokens * case.slots()).map(addend).collect());
        let expected = inputs.reference();
        contexts.iter_mut().for_each(|context| _ = inputs.check(context, &expected));
    }
}

/// Every way to select: by evictions, by thresholds, row by row, and not at all in a narrow window.
#[test]
fn top_k_beside_masks_and_windows() {
    let mut contexts = contexts(1, "generic");
    for (seed, tokens) in [3, 7, 9, 150].into_iter().enumerate() {
        for (window, mask_rows) in [
            (None, 1),
            (None, tokens),
            (Some(39), 0),
            (Some(40), 0),
            (Some(170), 1),
            (Some(170), tokens),
        ] {
            let case = Case {
                tokens,
                group: 4,
                keys: 330,
                keep: Some(40),
                window,
                causal: seed != 2,
                ..PLAIN
            };
            let (mut inputs, mut rng) = (Inputs::random(case, seed as u64), Rng::with_seed(1));
            let addend = |_| [f32::NEG_INFINITY, 0.0, 0.5][rng.usize(..3)];
            inputs.mask =
                (mask_rows > 0).then_some((0..mask_rows * case.keys).map(addend).collect());
            let expected = inputs.reference();
            contexts.iter_mut().for_each(|context| _ = inputs.check(context, &expected));
        }
    }
}

#[test]
fn int8_precision_at_sizes_that_the_rotation_pads() {
    let case = |head_size| Case { tokens: 62, head_size, precision: Precision::Int8, ..PLAIN };
    check_all([3, 16, 40, 80, 96, 130, 256].map(case));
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
