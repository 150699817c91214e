"""One attention problem to be timed, and the work that it takes."""

from __future__ import annotations

from dataclasses import dataclass, replace

ELEMENT_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "int8": 1, "fp8": 1}
BLOCK_VALUES = 32
BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}
# A run of calls with this much work each takes a GPU to its power limit.
LONG_CALL_FLOPS = 1e11
# The backward pass takes five products where the forward pass takes two.
BACKWARD_WORK = 2.5


@dataclass(frozen=True)
class Case:
    """A shape, and the features that it uses. With `causal`, the last row sees the last key."""

    rows: int
    keys: int
    batch: int = 1
    q_heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    value_size: int = 0  # where it is not the head size
    latent: bool = False  # V is a view of K's first channels
    causal: bool = False
    top_left: bool = False  # with `causal`, row 0 sees key 0 alone, as in PyTorch
    slots: int = 0  # the cache's capacity, where it is more than `keys`
    dtype: str = "bf16"
    threads: int = 0  # on the CPU
    backward: bool = False

    window: int = 0  # keys that a row sees, its own included
    softcap: float = 0.0
    bias: bool = False
    pattern: str = ""  # of a bool mask, which also carries `causal`: "tree" or "padded"
    keep: int = 0
    listed: int = 0  # blocks in each key list
    list_rows: int = 1  # rows that share a list
    list_keys: int = 1  # keys in a listed block
    precision: str = "exact"
    cache_dtype: str = ""
    one_scale: bool = False  # an 8-bit cache has one scale, and not one for each token
    page_size: int = 0
    longest: int = 0  # keys of the first sequence, where the batch is ragged
    shared_prefix: int = 0

    def plain(self) -> Case:
        """Dense attention over as many keys in all, with none of the features."""
        return replace(
            self,
            keys=sum(self.lengths) // self.batch,
            window=0,
            softcap=0.0,
            bias=False,
            pattern="",
            keep=0,
            listed=0,
            list_rows=1,
            list_keys=1,
            precision="exact",
            cache_dtype="",
            one_scale=False,
            page_size=0,
            longest=0,
            shared_prefix=0,
        )

    @property
    def v_size(self) -> int:
        return self.value_size or self.head_size

    @property
    def lengths(self) -> list[int]:
        return [self.longest or self.keys] + [self.keys] * (self.batch - 1)

    @property
    def paddings(self) -> list[int]:
        """The keys that the mask hides at the start of each sequence: up to an eighth."""
        hidden = self.keys if self.pattern == "padded" else 0
        return [hidden * sequence // (8 * self.batch) for sequence in range(self.batch)]

    @property
    def start_pos(self) -> int:
        return 0 if self.top_left else self.keys - self.rows

    @property
    def is_decode(self) -> bool:
        return self.rows <= 16

    @property
    def is_bound_by_memory(self) -> bool:
        """Whether reading the cache, rather than arithmetic, sets the pace."""
        return self.is_decode and self.rows * self.q_heads <= 64 * self.kv_heads

    @property
    def has_cold_cache(self) -> bool:
        """Whether a model's other layers would have flushed K and V from the L2."""
        return self.is_decode or self.page_size > 0

    @property
    def is_long(self) -> bool:
        """Whether a GPU is slower in a steady run of these calls than in a burst."""
        return self.flops >= LONG_CALL_FLOPS

    @property
    def has_gradients(self) -> bool:
        quantized = self.cache_dtype or self.precision != "exact"
        return not (quantized or self.page_size or self.listed or self.latent)

    @property
    def flops(self) -> float:
        """2·(D + Dv) for each visible (row, key) pair of each query head."""
        most = self.keep or self.window or self.listed * self.list_keys or max(self.lengths)
        if self.causal:
            ends = range(self.start_pos + 1, self.start_pos + self.rows + 1)
            seen = {
                hidden: sum(min(max(end - hidden, 0), most) for end in ends)
                for hidden in set(self.paddings)
            }
            pairs = sum(seen[hidden] for hidden in self.paddings)
        else:
            spans = zip(self.lengths, self.paddings, strict=True)
            pairs = self.rows * sum(min(length - hidden, most) for length, hidden in spans)
        forward = 2 * self.q_heads * (self.head_size + self.v_size) * pairs
        return forward * BACKWARD_WORK if self.backward else forward

    @property
    def cache_bytes(self) -> int:
        """The bytes of K and V that a call has to read."""
        lists = -(-self.rows // self.list_rows)
        most = self.keep or lists * self.listed * self.list_keys
        keys = sum(min(length, most or length) for length in self.lengths)
        keys -= (self.batch - 1) * self.shared_prefix
        values = keys * self.kv_heads * (self.head_size + (0 if self.latent else self.v_size))
        if self.cache_dtype in BLOCK_BYTES:
            return values // BLOCK_VALUES * BLOCK_BYTES[self.cache_dtype]
        return values * ELEMENT_BYTES[self.cache_dtype or self.dtype]

    @property
    def all_bytes(self) -> int:
        """With those of Q and the output."""
        values = self.batch * self.q_heads * self.rows * (self.head_size + self.v_size)
        return self.cache_bytes + values * ELEMENT_BYTES[self.dtype]

    @property
    def name(self) -> str:
        words = [
            f"B{self.batch}",
            f"H{self.q_heads}/{self.kv_heads}",
            f"S{self.rows}" if self.rows == self.keys else f"S{self.rows}x{self.keys}",
            f"D{self.head_size}" + (f"/{self.value_size}" if self.value_size else ""),
            self.latent and "latent",
            self.dtype,
            "causal" if self.causal else "full",
            self.top_left and "top-left",
            self.window and f"window={self.window}",
            self.softcap and "softcap",
            self.bias and "bias",
            self.pattern and f"mask={self.pattern}",
            self.keep and f"keep={self.keep}",
            self.listed and f"lists={self.listed}x({self.list_rows},{self.list_keys})",
            self.precision != "exact" and f"precision={self.precision}",
            self.cache_dtype and f"cache={self.cache_dtype}",
            self.page_size and f"pages={self.page_size}",
            self.longest and f"longest={self.longest}",
            self.shared_prefix and f"prefix={self.shared_prefix}",
            self.backward and "backward",
            self.threads and f"T{self.threads}",
        ]
        return " ".join(word for word in words if isinstance(word, str) and word)
