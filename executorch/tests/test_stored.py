"""A program that an earlier release exported still runs, and gives the same results."""

from pathlib import Path

import torch
from executorch.runtime import Runtime
from harness import assert_accurate, lay_out, random_int8, random_mask, reference, served

FIVE_OPS = Path(__file__).with_name("stored") / "five_ops.pte"


def test_the_stored_program_has_all_five_ops():
    program = FIVE_OPS.read_bytes()
    names = ["custom_sdpa", "sdpa_with_kv_cache", "custom_quantized_sdpa", "update_cache"]
    for name in [*names, "update_cache_with_indices"]:
        assert f"custom_sdpa::{name}\0".encode() in program


def test_the_stored_program_matches_the_reference():
    q, (k, v) = torch.randn(1, 3, 4, 8), torch.randn(2, 1, 3, 2, 8)
    k_cache, v_cache = torch.randn(2, 1, 10, 2, 8)
    mask = random_mask(torch.float32, rows=3, slots=10)
    q8, k8, v8 = (random_int8(x.shape) for x in (q, k_cache, v_cache))
    k8_t = [lay_out(part, True) for part in k8]
    inputs = [q, k, v, lay_out(k_cache, True), v_cache, mask, q8[0], k8_t[0], v8[0]]
    inputs += [*q8[1:3], *k8_t[1:3], *v8[1:3]]

    forward = Runtime.get().load_program(FIVE_OPS).load_method("forward")
    with served(5):
        fused, masked, quantized = forward.execute([x.clone() for x in inputs])

    k_cache[:, 4:7] = k
    appended, scattered = v_cache.clone(), v_cache.clone()
    appended[:, 4:7], scattered[:, [6, 0, 2]] = v, v
    assert_accurate(fused, reference(q, k_cache, appended, 4, causal=True, scale=0.3))
    assert_accurate(masked, reference(q, k_cache, scattered, 4, mask, scale=0.2))
    assert_accurate(quantized, reference(q8[3], k8[3], v8[3], 4, causal=True))
