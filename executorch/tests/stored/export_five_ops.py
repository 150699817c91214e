"""The source of five_ops.pte, which commit 83ff7dd exported. Exporting it again defeats its test.

Neighbouring arguments of one type have different values, so that a moved one changes a result.
"""

import sys
from pathlib import Path

import torch
from executorch.exir import to_edge

import custom_sdpa.executorch.ops  # noqa: F401

ops = torch.ops.custom_sdpa


class FiveOps(torch.nn.Module):
    """Tensors are [B,S,H,D], or [B,H,S,D] where their names end in `_t`."""

    def forward(self, q, k, v, k_cache_t, v_cache, mask, q8, k8_t, v8, *quantization):
        fused_caches = k_cache_t.clone(), v_cache.clone()
        fused = ops.sdpa_with_kv_cache(
            q, k, v, *fused_caches, 4, 3, None, 0.0, True, 0.3, False, True, False
        )
        k_cache_t, v_cache = k_cache_t.clone(), v_cache.clone()
        ops.update_cache(k, k_cache_t, 4, False, True)
        ops.update_cache_with_indices(v, v_cache, 0, torch.tensor([[6, 0, 2]]))
        masked = ops.custom_sdpa(q, k_cache_t, v_cache, 4, mask, 0.0, False, 0.2, False, True)
        quantized = ops.custom_quantized_sdpa(
            q8, k8_t, v8, 4, None, 0.0, True, None, *quantization, False, True
        )
        return fused, masked, quantized


if __name__ == "__main__":
    q, new, cache_t, cache = (1, 3, 4, 8), (1, 3, 2, 8), (1, 2, 10, 8), (1, 10, 2, 8)
    inputs = [torch.zeros(shape) for shape in (q, new, new, cache_t, cache, (3, 10))]
    inputs += [torch.zeros(shape, dtype=torch.int8) for shape in (q, cache_t, cache)]
    for shape in (q, cache_t, cache):
        inputs += [torch.zeros(*shape[:3], 1, dtype=dtype) for dtype in (torch.int8, torch.float32)]
    exported = torch.export.export(FiveOps(), tuple(inputs))
    Path(sys.argv[1]).write_bytes(to_edge(exported).to_executorch().buffer)
