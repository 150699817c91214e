"""Decodes a DeepSeek-style attention layer from its latent cache, and checks the expanded form.

    python examples/latent_decode.py

The layer is small and randomly initialised. Its cache holds 576 numbers for each token, whatever
the number of heads. It runs on a GPU if there is one.
"""

import argparse
import sys

import torch
from torch import Tensor, nn

import custom_sdpa

HIDDEN, HEADS = 256, 16
LATENT, ROTARY, HEAD_SIZE = 512, 64, 128
SCALE = (HEAD_SIZE + ROTARY) ** -0.5
PAGE_SIZE = 64


def rotate(x: Tensor, start: int) -> Tensor:
    """Rotary embedding of [B,H,S,ROTARY], whose first token is at position `start`."""
    positions = torch.arange(start, start + x.shape[2], device=x.device)
    angles = positions[:, None] * torch.logspace(0, -4, ROTARY // 2, device=x.device)
    cos, sin, (left, right) = angles.cos(), angles.sin(), x.chunk(2, -1)
    return torch.cat((left * cos - right * sin, right * cos + left * sin), -1).to(x.dtype)


class LatentAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_query = nn.Linear(HIDDEN, HEADS * (HEAD_SIZE + ROTARY), bias=False)
        self.to_latent = nn.Linear(HIDDEN, LATENT + ROTARY, bias=False)
        self.norm = nn.RMSNorm(LATENT)
        self.key_up = nn.Parameter(torch.randn(HEADS, HEAD_SIZE, LATENT) * LATENT**-0.5)
        self.value_up = nn.Parameter(torch.randn(HEADS, HEAD_SIZE, LATENT) * LATENT**-0.5)
        self.to_hidden = nn.Linear(HEADS * HEAD_SIZE, HIDDEN, bias=False)

    def project(self, x: Tensor, start: int) -> tuple[Tensor, Tensor, Tensor]:
        """The queries' plain and rotary parts, and what the cache keeps: [B,1,S,576]."""
        query = self.to_query(x).unflatten(2, (HEADS, -1)).transpose(1, 2)
        plain, rotary = query.split((HEAD_SIZE, ROTARY), -1)
        latent, key_rotary = self.to_latent(x)[:, None].split((LATENT, ROTARY), -1)
        cached = torch.cat((self.norm(latent), rotate(key_rotary, start)), -1)
        return plain, rotate(rotary, start), cached

    def expanded(self, x: Tensor) -> Tensor:
        """The layer as it is trained: each head has keys and values of its own."""
        plain, rotary, cached = self.project(x, 0)
        latent, key_rotary = cached.expand(-1, HEADS, -1, -1).split((LATENT, ROTARY), -1)
        key = torch.cat((latent @ self.key_up.mT, key_rotary), -1)
        query, value = torch.cat((plain, rotary), -1), latent @ self.value_up.mT
        out = nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=SCALE
        )
        return self.merge_heads(out)

    def step(self, x: Tensor, start: int, cache: Tensor, page_table: Tensor) -> Tensor:
        """Caches some tokens and attends. The up-projections move to the query and the result."""
        plain, rotary, cached = self.project(x, start)
        custom_sdpa.append(cached, None, cache, start_pos=start, page_table=page_table)
        out = custom_sdpa.scaled_dot_product_attention(
            torch.cat((plain @ self.key_up, rotary), -1),
            cache,
            cache[..., :LATENT],  # A view, so the cache is read once.
            is_causal=True,
            scale=SCALE,
            enable_gqa=True,
            start_pos=start,
            page_table=page_table,
        )
        return self.merge_heads(out @ self.value_up.mT)

    def merge_heads(self, out: Tensor) -> Tensor:
        hidden: Tensor = self.to_hidden(out.transpose(1, 2).flatten(2))
        return hidden


@torch.no_grad()
def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", type=int, default=120, help="tokens to prefill")
    parser.add_argument("--steps", type=int, default=16, help="tokens to decode one by one")
    options = parser.parse_args()
    on_gpu = custom_sdpa.capabilities().cuda_devices > 0 and torch.cuda.is_available()
    device, dtype, bound = (
        ("cuda", torch.bfloat16, 2e-2) if on_gpu else ("cpu", torch.float32, 1e-5)
    )

    torch.manual_seed(0)
    batch, length = 2, options.prompt + options.steps
    layer, x = LatentAttention().to(device), torch.randn(batch, length, HIDDEN, device=device)
    expected = layer.expanded(x)

    layer, x = layer.to(dtype), x.to(dtype)
    pages = batch * -(-length // PAGE_SIZE)
    cache = x.new_full((pages, 1, PAGE_SIZE, LATENT + ROTARY), torch.nan)
    page_table = torch.randperm(pages, device=device).view(batch, -1)
    outs = [layer.step(x[:, : options.prompt], 0, cache, page_table)]
    for position in range(options.prompt, length):
        outs.append(layer.step(x[:, position : position + 1], position, cache, page_table))

    differences = torch.cat(outs, 1) - expected
    error = float((differences.norm(dim=2) / expected.norm(dim=2)).max())
    saving = HEADS * (2 * HEAD_SIZE + ROTARY) / (LATENT + ROTARY)
    print(f"{device}: each token is within {error:.1e} of the expanded form")
    print(f"whose cache would be {saving:.1f} times as large")
    return error <= bound


if __name__ == "__main__":
    sys.exit(not main())
