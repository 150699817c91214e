"""FlashInfer on a paged cache. Its plan, which a server makes once for all layers, is not timed."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from .case import Case
from .implementation import Call, Implementation
from .inputs import Inputs

WORKSPACE_BYTES = 512 << 20
HEAD_SIZES = (64, 128, 256)
LATENT_SIZES = (576, 512)


@cache
def workspace() -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def is_hopper() -> bool:
    return torch.cuda.get_device_capability()[0] == 9


def layout(case: Case, table: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Where each sequence's rows start and where its pages do, the pages, and the lengths."""
    lengths = torch.tensor(case.lengths, dtype=torch.int32)
    pages = torch.nn.functional.pad((lengths + case.page_size - 1) // case.page_size, (1, 0))
    row_starts = torch.arange(case.batch + 1, dtype=torch.int32) * case.rows
    return row_starts, pages.cumsum(0, dtype=torch.int32), table[table >= 0], lengths


def bind(backend: str, case: Case, inputs: Inputs) -> Call:
    import flashinfer

    assert inputs.pages is not None
    row_starts, page_starts, pages, lengths = layout(case, inputs.pages.table)
    q = inputs.q.transpose(1, 2).flatten(0, 1).contiguous()
    k, v = inputs.pools(case)
    options = {
        "page_size": case.page_size,
        "causal": case.causal and case.rows > 1,
        "sm_scale": case.head_size**-0.5,
        "q_data_type": q.dtype,
        "kv_data_type": k.dtype,
    }
    if case.latent:
        backend = "fa3" if is_hopper() else backend
        latent = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace(), backend=backend)
        latent.plan(
            metadata=flashinfer.mla.MLAPlanMetadata.csr(row_starts, page_starts, pages, lengths),
            num_heads=case.q_heads,
            head_dim_ckv=case.v_size,
            head_dim_kpe=case.head_size - case.v_size,
            **options,
        )
        run = partial(latent.run, query=q, kv_cache=k.squeeze(1))
    else:
        paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace(), "HND", backend=backend)
        last_page_keys = (lengths - 1) % case.page_size + 1
        sizes = case.q_heads, case.kv_heads, case.head_size
        paged.plan(row_starts, page_starts, pages, last_page_keys, *sizes, **options)
        scales = {"k_scale": inputs.k_scale, "v_scale": inputs.v_scale}
        given = {name: float(scale) for name, scale in scales.items() if scale is not None}
        run = partial(paged.run, q, (k, v), **given)
    return Call(run, lambda out: out.unflatten(0, (case.batch, -1)).transpose(1, 2))


def takes(case: Case) -> Case | None:
    paged = replace(case.plain(), keys=case.keys, page_size=case.page_size, longest=case.longest)
    if not case.page_size or case.dtype == "f32" or case.top_left:
        return None
    if case.latent:
        return case if case == paged and (case.head_size, case.v_size) == LATENT_SIZES else None
    fits = case.head_size in HEAD_SIZES and not case.value_size
    return (
        case
        if fits and case in (paged, replace(paged, cache_dtype="fp8", one_scale=True))
        else None
    )


def takes_on_hopper(case: Case) -> Case | None:
    """These kernels have no 8-bit cache under 16-bit queries, and pack no heads into a tile."""
    return None if case.latent or case.cache_dtype or case.is_decode else takes(case)


def bind_on_hopper(case: Case, inputs: Inputs) -> Call:
    if not is_hopper():
        raise ImportError("these kernels are for Hopper")
    return bind("fa3", case, inputs)


PEERS = [
    Implementation("flashinfer", ("cuda",), takes, partial(bind, "fa2")),
    Implementation("flashinfer-fa3", ("cuda",), takes_on_hopper, bind_on_hopper),
]
