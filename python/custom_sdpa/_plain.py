"""A short cut for the commonest call, which saves most of what Python adds to a decode step."""

import ctypes
import struct

from . import _abi
from ._arrays import FRAMEWORKS
from ._framework import ON_HOST, Array, Layout
from ._library import check, lib

_FLOATS = frozenset(_abi.DTYPES[name] for name in ("float32", "float16", "bfloat16"))
_WORDS = _abi.TENSOR.size // 8
_K, _V, _OUT = _WORDS, 2 * _WORDS, 3 * _WORDS
_pack_descriptors = struct.Struct(4 * _abi.TENSOR.format).pack_into
_attention = lib.custom_sdpa_attention


class _Block:
    """Arguments that point to their own descriptors of q, k, v and out.

    The layers of a model make the same call on other memory, so most calls set only the addresses.
    """

    __slots__ = ("args", "fingerprint", "grouped", "out_shape", "pointer", "words")

    def __init__(self) -> None:
        descriptors = (ctypes.c_uint64 * (4 * _WORDS))()
        self.words = memoryview(descriptors).cast("B").cast("Q")
        first = ctypes.addressof(descriptors)
        addresses = (first + index * _abi.TENSOR.size for index in range(4))
        self.args = _abi.AttentionArgs(ctypes.sizeof(_abi.AttentionArgs), 0, *addresses)
        self.pointer = ctypes.byref(self.args)
        self.fingerprint: object = None
        self.grouped = False
        self.out_shape = (0, 0, 0, 0)

    def describe(self, q: Layout, k: Layout, v: Layout) -> bool:
        """False unless the library can take the operands as they are."""
        dtype, device, q_shape, q_strides = q
        k_dtype, k_device, k_shape, k_strides = k
        v_dtype, v_device, v_shape, v_strides = v
        if not (
            device == k_device == v_device == ON_HOST
            and dtype in _FLOATS
            and dtype == k_dtype == v_dtype
            and q_strides
            and k_strides
            and v_strides
            and len(q_strides) == len(k_strides) == len(v_strides) == 4
            and q_strides[3] == k_strides[3] == v_strides[3] == 1
        ):
            return False
        batch, heads, rows, q_size = q_shape
        k_batch, k_heads, keys, k_size = k_shape
        v_batch, v_heads, values, size = v_shape
        if not (batch == k_batch == v_batch and k_heads == v_heads):
            return False
        _pack_descriptors(
            self.words, 0,
            0, dtype, _abi.HOST, 4, batch, heads, rows, q_size, *q_strides,
            0, dtype, _abi.HOST, 4, batch, k_heads, keys, k_size, *k_strides,
            0, dtype, _abi.HOST, 4, batch, v_heads, values, size, *v_strides,
            0, dtype, _abi.HOST, 4, batch, heads, rows, size,
            heads * rows * size, rows * size, size, 1,
        )  # fmt: skip
        self.grouped, self.out_shape = heads != k_heads, (batch, heads, rows, size)
        return True


# A call takes its block out of this list, so that no other thread has it meanwhile.
_idle_blocks: list[_Block] = []


def try_plain_attention(
    query: Array,
    key: Array,
    value: Array,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    start_pos: object,
) -> Array | None:
    """The result, if the operands are on the host and the library can take them as they are."""
    kind = type(query)
    framework = FRAMEWORKS.get(kind)
    if framework is None or not kind is type(key) is type(value):
        return None
    if not (start_pos is None or (type(start_pos) is int and abs(start_pos) < 2**63)):
        return None
    fingerprint, address = framework.fingerprint(query, key, value), framework.address
    try:
        block = _idle_blocks.pop()
    except IndexError:
        block = _Block()
    try:
        if fingerprint != block.fingerprint:
            block.fingerprint = None
            if not block.describe(*map(framework.layout, (query, key, value))):
                return None
            block.fingerprint = fingerprint
        if block.grouped and not enable_gqa:
            return None
        args, words = block.args, block.words
        out, words[_OUT], _ = framework.empty(query, block.out_shape, False)
        words[0], words[_K], words[_V] = address(query), address(key), address(value)
        flags = _abi.HAS_START_POS if scale is None else _abi.HAS_START_POS | _abi.HAS_SCALE
        args.flags = flags | _abi.CAUSAL if is_causal else flags
        args.scale = 0.0 if scale is None else scale
        args.start_pos = start_pos or 0
        status = _attention(None, block.pointer)
    finally:
        _idle_blocks.append(block)
    if status:
        check(status)
    return framework.without_gradient(out, query, key, value)
