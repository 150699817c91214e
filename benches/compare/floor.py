"""The least time that a GPU call could take at the best rates that this library reaches."""

from __future__ import annotations

from dataclasses import dataclass

from .case import Case

# Its name among the implementations.
FLOOR = "floor"
LAUNCH_MICROSECONDS = 4.0
# The calls whose rates count: the longest of the `decode` suite, and one of `long`.
DECODE = Case(rows=1, keys=131072)
PREFILL = Case(rows=16384, keys=16384, q_heads=16, kv_heads=16, causal=True)


@dataclass(frozen=True)
class Floor:
    decode_microseconds: float
    prefill_microseconds: float

    def microseconds(self, case: Case) -> float:
        reading = self.decode_microseconds * case.all_bytes / DECODE.all_bytes
        multiplying = self.prefill_microseconds * case.flops / PREFILL.flops
        return LAUNCH_MICROSECONDS + max(reading, multiplying)
