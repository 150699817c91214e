"""One attention problem to be timed, and the work that it takes."""

from __future__ import annotations

from dataclasses import dataclass, replace

ELEMENT_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "int8": 1, "fp8": 1}
BLOCK_VALUES = 32
BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}
# A run of calls with this much work each takes a GPU to its power limit.
LONG_CALL_FLOPS = 1e11


@dataclass(frozen=True)
class Case:
    """A shape, and the features that it uses. With `causal`, the last row sees the last key."""

    rows: int
    keys: int
    batch: int = 1
    q_heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    causal: bool = False
    top_left: bool = False  # with `causal`, row 0 sees key 0 alone, as in PyTorch
    slots: int = 0  # the cache's capacity, where it is more than `keys`
    dtype: str = "bf16"
    threads: int = 0  # on the CPU

    window: int = 0  # keys that a row sees, its own included
    softcap: float = 0.0
    bias: bool = False
    keep: int = 0
    precision: str = "exact"
    cache_dtype: str = ""
    page_size: int = 0
    longest: int = 0  # keys of the first sequence, where the batch is ragged

    def plain(self) -> Case:
        """Dense attention over as many keys in all, with none of the features."""
        return replace(
            self,
            keys=sum(self.lengths) // self.batch,
            window=0,
            softcap=0.0,
            bias=False,
            keep=0,
            precision="exact",
            cache_dtype="",
            page_size=0,
            longest=0,
        )

    @property
    def lengths(self) -> list[int]:
        return [self.longest or self.keys] + [self.keys] * (self.batch - 1)

    @property
    def start_pos(self) -> int:
        return 0 if self.top_left else self.keys - self.rows

    @property
    def is_decode(self) -> bool:
        """Whether reading the cache, rather than arithmetic, sets the pace."""
        return self.rows <= 16

    @property
    def is_long(self) -> bool:
        """Whether a GPU is slower in a steady run of these calls than in a burst."""
        return self.flops >= LONG_CALL_FLOPS

    @property
    def flops(self) -> int:
        """4·D for each visible (row, key) pair of each query head."""
        if self.causal:
            most = self.keep or self.window or self.keys
            seen = range(self.start_pos + 1, self.start_pos + self.rows + 1)
            pairs = self.batch * sum(min(keys, most) for keys in seen)
        else:
            pairs = self.rows * sum(self.lengths)
        return 4 * self.q_heads * self.head_size * pairs

    @property
    def cache_bytes(self) -> int:
        """The bytes of K and V that a decode step has to read."""
        keys = sum(min(length, self.keep or length) for length in self.lengths)
        values = 2 * keys * self.kv_heads * self.head_size
        if self.cache_dtype in BLOCK_BYTES:
            return values // BLOCK_VALUES * BLOCK_BYTES[self.cache_dtype]
        return values * ELEMENT_BYTES[self.cache_dtype or self.dtype]

    @property
    def name(self) -> str:
        words = [
            f"B{self.batch}",
            f"H{self.q_heads}/{self.kv_heads}",
            f"S{self.rows}" if self.rows == self.keys else f"S{self.rows}x{self.keys}",
            f"D{self.head_size}",
            self.dtype,
            "causal" if self.causal else "full",
            self.top_left and "top-left",
            self.window and f"window={self.window}",
            self.softcap and "softcap",
            self.bias and "bias",
            self.keep and f"keep={self.keep}",
            self.precision != "exact" and f"precision={self.precision}",
            self.cache_dtype and f"cache={self.cache_dtype}",
            self.page_size and f"pages={self.page_size}",
            self.longest and f"longest={self.longest}",
            self.threads and f"T{self.threads}",
        ]
        return " ".join(word for word in words if isinstance(word, str) and word)
