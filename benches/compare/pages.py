"""A case's cache on shuffled pages."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .case import Case


@dataclass(frozen=True)
class Pages:
    table: Tensor  # [B, pages]: -1 past a sequence's last
    # For each page of the pool, the sequence that it came from and its place there.
    sequences: Tensor
    places: Tensor
    size: int

    @staticmethod
    def shuffled(case: Case, slots: int, generator: torch.Generator) -> Pages:
        """The pages of a shared prefix are the first sequence's."""
        device, shared = generator.device, case.shared_prefix // case.page_size
        starts = torch.arange(0, slots, case.page_size, device=device)
        owned = starts < torch.tensor(case.lengths, device=device)[:, None]
        owned[1:, :shared] = False
        used = owned.nonzero()
        order = torch.randperm(len(used), generator=generator, device=device)
        sequences, places = used[order].unbind(1)
        table = torch.full(owned.shape, -1, dtype=torch.int32, device=device)
        table[sequences, places] = torch.arange(len(used), dtype=torch.int32, device=device)
        table[1:, :shared] = table[0, :shared]
        return Pages(table, sequences, places, case.page_size)

    def pool(self, cache: Tensor) -> Tensor:
        """[pool, H, page size, D], from [B, H, S, D]."""
        by_page: Tensor = cache.unflatten(2, (-1, self.size)).transpose(1, 2)
        return by_page[self.sequences, self.places].contiguous()
