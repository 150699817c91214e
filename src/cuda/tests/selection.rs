//! Selection, from descriptions of GPUs.

use super::case::{Case, Lists};
use super::coverage::{assert_all_reached, plan, seeded_plans};
use crate::cuda::declaration::Phase;
use crate::cuda::runtime::device::tests::{A100, H100, RTX_4090};
use crate::cuda::runtime::device::{Chip, Device, Limits};
use crate::feature::{Feature, Features};
use crate::{DType, Precision, Status};

fn device(chip: Chip, portable_only: bool) -> Device {
    Device::new(chip, (13, 0), &[80, 90], Limits { portable_only, shared_bytes: None }).unwrap()
}

/// Every exact call is served, every feature in both phases, and every kernel gets some call.
fn walk_the_catalogue(devices: &[Device]) {
    let mut reached = Vec::new();
    for device in devices {
        let mut served = [(Phase::Prefill, Features::NONE), (Phase::Decode, Features::NONE)];
        for (case, planned) in seeded_plans(device) {
            let planned = match planned {
                Ok(planned) => planned,
                Err(error) => {
                    assert_ne!(case.precision, Precision::Exact, "{case:?}: {error}");
                    assert_eq!(error.status(), Status::Unsupported, "{case:?}: {error}");
                    continue;
                }
            };
            for &kernel in &planned.kernels {
                assert!(planned.asks_of(&kernel).is_within(kernel.family.supports), "{case:?}");
                let phase = kernel.family.template.phase();
                if let Some((_, features)) = served.iter_mut().find(|(own, _)| *own == phase) {
                    *features = features.union(planned.serves_with(&kernel));
                }
                reached.push(kernel);
            }
        }
        let all = Features::NONE.with(Feature::ALL).with(Feature::OF_CUDA);
        for (phase, features) in served {
            assert!(all.is_within(features), "no {phase:?} case had {}", all.outside(features));
        }
    }
    assert_all_reached(&reached, &devices[0]);
}

#[test]
fn an_h100_reaches_every_kernel_and_serves_every_feature() {
    walk_the_catalogue(&[device(H100, false), device(H100, true)]);
}

#[test]
fn an_a100_reaches_every_portable_kernel_and_serves_every_feature() {
    walk_the_catalogue(&[device(A100, false)]);
}

#[test]
fn an_rtx_4090_reaches_every_portable_kernel_and_serves_every_feature() {
    walk_the_catalogue(&[device(RTX_4090, false)]);
}

const PREFILL: Case = Case {
    batch: 5,
    kv_heads: 4,
    group: 4,
    queries: 570,
    keys: 1520,
    key_dim: 128,
    value_dim: 128,
    dtype: DType::Bf16,
    byte_dtype: DType::I8,
    cache_formats: [DType::Q8_0, DType::Q4_0],
    latent: false,
    lists: Lists { block: (1, 1), heads: 1, dtype: DType::I32 },
    precision: Precision::Exact,
    features: Features::NONE,
    bool_mask: false,
    head_scales: false,
};

#[test]
fn common_calls_get_the_cheapest_family() {
    use Feature::*;
    let expect = |chip, queries, features: &[Feature], family: &str| {
        let case = Case { queries, features: Features::NONE.with(features), ..PREFILL };
        let kernels = plan(&case, &device(chip, false)).unwrap().kernels;
        assert_eq!(kernels[0].family.name, family, "{features:?}");
    };
    expect(H100, 570, &[RightBound, Lengths], "sm90_base");
    expect(H100, 570, &[RightBound, PackedQueries, PackedKeys], "sm90_base");
    expect(H100, 570, &[KeyScores], "sm90_key_bias");
    expect(H100, 570, &[KeyScores, TopK], "sm90_gather");
    expect(H100, 570, &[Pages], "sm90_paged");
    expect(H100, 570, &[Pages, PagesNotBy8], "sm90_paged");
    expect(H100, 570, &[Pages, QuantizedCache], "sm90_widening");
    expect(H100, 570, &[QuantizedCache, Softcap], "sm90_widening");
    expect(H100, 570, &[Mask, PerRowMask, UnalignedMask], "sm90_general");
    expect(H100, 8, &[RightBound, Lengths], "sm90_decode");
    expect(H100, 8, &[Pages, PagesNotBy16], "sm90_paged");
    expect(H100, 570, &[UnalignedInputs], "sm80_prefill");
    expect(A100, 570, &[RightBound, PackedQueries, PackedKeys], "sm80_base_prefill");
    expect(A100, 570, &[Softcap], "sm80_prefill");
    expect(H100, 1, &[Lengths], "sm80_base_decode");
    expect(H100, 1, &[Lengths, Pages], "sm90_decode");
    expect(H100, 1, &[Lengths, Pages, QuantizedCache], "sm80_multi_token_decode");
    expect(H100, 1, &[QuantizedCache, ZeroPoints], "sm80_decode");
    expect(H100, 1, &[Softcap], "sm80_decode");
    expect(H100, 1, &[BlockCache, Pages, Mask, MaskOfOtherType], "sm80_block_decode");
    expect(A100, 570, &[KeyLists], "sm80_decode");
    expect(H100, 570, &[BlockCache], "sm90_base");
    expect(H100, 16, &[BlockCache, Pages], "sm90_blocks");
    expect(H100, 16, &[BlockCache, Softcap], "sm90_blocks");
}

#[test]
fn a_dense_call_is_split_only_if_the_paged_kernels_gain_by_it() {
    let family = |case: Case| plan(&case, &device(H100, false)).unwrap().kernels[0].family.name;
    let long = Case { batch: 1, kv_heads: 8, queries: 4096, keys: 4096, ..PREFILL };
    // Only the base family has a tile of 192 rows.
    assert_eq!(family(Case { key_dim: 64, value_dim: 64, ..long }), "sm90_base");
    assert_eq!(family(Case { queries: 64, keys: 32768, ..long }), "sm90_paged");
    // Half of the chip already reads this as fast as memory allows.
    let step = Case { batch: 64, kv_heads: 1, group: 1, queries: 64, keys: 1904, ..PREFILL };
    assert_eq!(family(step), "sm90_base");
}

#[test]
fn a_few_rows_go_to_the_kernel_that_combines_sooner() {
    let family = |batch, queries, keys| {
        let features = Features::NONE.with(&[Feature::RightBound, Feature::Lengths]);
        let small = Case { key_dim: 64, value_dim: 64, ..PREFILL };
        let case = Case { batch, kv_heads: 8, queries, keys, features, ..small };
        plan(&case, &device(H100, false)).unwrap().kernels[0].family.name
    };
    assert_eq!(family(2, 4, 512), "sm80_multi_token_decode");
    assert_eq!(family(2, 8, 512), "sm80_multi_token_decode");
    assert_eq!(family(2, 4, 8192), "sm90_paged");
    assert_eq!(family(2, 1, 8192), "sm80_base_decode");
    assert_eq!(family(64, 4, 8192), "sm80_multi_token_decode");
}

#[test]
fn small_calls_avoid_the_kernels_that_they_would_leave_idle() {
    let family = |case: Case| plan(&case, &device(H100, false)).unwrap().kernels[0].family.name;
    let window = Case { group: 1, queries: 49, keys: 49, key_dim: 32, value_dim: 32, ..PREFILL };
    assert_eq!(family(Case { batch: 64, ..window }), "sm80_short");
    assert_eq!(family(Case { batch: 2, ..window }), "sm90_base");
    let masked = Case { features: Features::NONE.with(&[Feature::Mask]), batch: 2, ..window };
    assert_eq!(family(masked), "sm80_short");
    assert_eq!(family(Case { queries: 16, keys: 150, ..masked }), "sm80_decode");

    let step = Case { batch: 8, kv_heads: 8, queries: 8, keys: 227, dtype: DType::F32, ..PREFILL };
    assert_eq!(family(step), "sm80_decode");
    assert_eq!(family(Case { queries: 227, ..step }), "sm80_split_prefill");

    let features = Features::NONE.with(&[Feature::QuantizedCache]);
    let bytes = Case { key_dim: 64, value_dim: 64, keys: 5000, features, ..step };
    assert_eq!(family(Case { dtype: DType::Bf16, ..bytes }), "sm80_decode");
    assert_eq!(family(Case { dtype: DType::Bf16, queries: 32, ..bytes }), "sm90_widening");

    let chunk = Case { dtype: DType::Bf16, queries: 32, keys: 50, ..bytes };
    assert_eq!(family(Case { batch: 2, ..chunk }), "sm80_multi_token_decode");
    assert_eq!(family(Case { batch: 16, ..chunk }), "sm90_widening");

    let one = Case { batch: 1, queries: 1, keys: 3300, key_dim: 64, value_dim: 64, ..PREFILL };
    assert_eq!(family(Case { group: 8, ..one }), "sm80_base_decode");
    assert_eq!(family(Case { group: 16, kv_heads: 1, keys: 9000, ..one }), "sm90_paged");
}

#[test]
fn a_step_on_hopper_gets_a_tile_for_its_rows_and_is_balanced_if_it_can_be_long() {
    use Feature::*;
    let launches = |batch, queries, keys| {
        let features = Features::NONE.with(&[RightBound, Lengths, Pages, QuantizedCache]);
        let fp8 = Case { byte_dtype: DType::E4m3, head_scales: true, features, ..PREFILL };
        let planned = plan(&Case { batch, queries, keys, ..fp8 }, &device(H100, false)).unwrap();
        (planned.kernels[0].family.name, planned.kernels[0].tile.rows, planned.launches)
    };
    assert_eq!(launches(32, 1, 1024), ("sm90_decode", 16, 1));
    assert_eq!(launches(32, 10, 1024), ("sm90_decode", 48, 1));
    assert_eq!(launches(48, 20, 1024), ("sm90_decode", 80, 1));
    assert_eq!(launches(14, 20, 3072), ("sm90_decode", 80, 1));
    assert_eq!(launches(10, 20, 6000), ("sm90_decode", 80, 2));
    assert_eq!(launches(32, 10, 16384), ("sm90_decode", 48, 2));
    assert_eq!(launches(200, 10, 16384), ("sm90_widening", 64, 2));
    assert_eq!(launches(32, 128, 16384), ("sm90_widening", 128, 2));
}

#[test]
fn large_heads_get_the_latent_kernels_on_hopper() {
    use Feature::*;
    for queries in [1, 570] {
        let expect = |features: &[Feature], family: &str| {
            let (features, latent) = (Features::NONE.with(features), true);
            let wide = Case { kv_heads: 1, group: 64, key_dim: 576, value_dim: 512, ..PREFILL };
            let case = Case { batch: 64, queries, latent, features, ..wide };
            let kernels = plan(&case, &device(H100, false)).unwrap().kernels;
            assert_eq!(kernels[0].family.name, family, "{features:?}");
        };
        expect(&[RightBound, Lengths, Pages], "sm90_latent");
        expect(&[KeyLists, Pages], "sm90_latent");
        expect(&[QuantizedCache, KeyLists], "sm90_byte_latent");
    }
}

#[test]
fn few_latent_rows_get_the_decode_kernel_unless_it_would_read_the_cache_too_often() {
    let family = |batch, group, features: &[Feature]| {
        let wide = Case { kv_heads: 1, queries: 1, key_dim: 576, value_dim: 512, ..PREFILL };
        let features = Features::NONE.with(features);
        let case = Case { batch, group, latent: true, features, ..wide };
        plan(&case, &device(H100, false)).unwrap().kernels[0].family.name
    };
    assert_eq!(family(64, 16, &[]), "sm90_latent_decode");
    assert_eq!(family(64, 32, &[]), "sm90_latent");
    assert_eq!(family(64, 32, &[Feature::QuantizedCache]), "sm90_latent_decode");
    assert_eq!(family(1, 128, &[]), "sm90_latent_decode");
}

#[test]
fn a_refusal_names_what_no_kernel_supports() {
    let int8 = Case { precision: Precision::Int8, ..PREFILL };
    let refusal = |case: Case, chip| plan(&case, &device(chip, false)).err().unwrap().to_string();
    for chip in [H100, A100] {
        let features = Features::NONE.with(&[Feature::Sinks, Feature::KeyScores]);
        assert_eq!(
            refusal(Case { features, ..int8 }, chip),
            "no CUDA kernel of precision Int8 supports key_scores"
        );
        assert!(refusal(Case { key_dim: 192, ..int8 }, chip).contains("192; expected up to 128"));
    }
    for queries in [1, 570] {
        let fp8 = Case { precision: Precision::Fp8, queries, ..PREFILL };
        assert!(refusal(fp8, A100).contains("compute capability 9.0"));
    }
}
