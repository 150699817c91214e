"""Seeded combinations of the attention features, as NumPy arguments with their right results."""

import ml_dtypes
import numpy as np

from reference import attend_sequence

FLOATS = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


class Scenario:
    """`arguments` for the call, and the `out` and `lse` that it must give."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = list(FLOATS)[seed % 3]
        self.batch, self.kv_heads = self.pick(1, 2, 3), self.pick(1, 2, 3)
        self.heads = self.kv_heads * self.pick(1, 3, 4, 7)
        self.page_size = self.pick(1, 5, 16, 64)
        self.slots = self.page_size * -(-self.pick(7, 70, 300) // self.page_size)
        self.packed = self.chance()
        rows = [self.pick(0, 1, 1, 4, 70) for _ in range(self.batch)]
        self.rows = rows if self.packed else [max(rows[0], 1)] * self.batch
        self.arguments = {"enable_gqa": True, "return_lse": True}

        self.draw_positions()
        size = self.pick(8, 40, 64, 128)
        q = self.floats(*self.row_shape(), size)
        k = self.draw_cache("key", size)
        v = self.draw_cache("value", self.pick(size, size, 32))
        self.arguments["query"] = q
        self.draw_score_changes()
        self.out, self.lse = self.right_results(q, k, v)
        if self.chance():
            self.scatter_into_pages()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self):
        return self.rng.random() < 0.3

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(FLOATS[self.dtype])

    def row_shape(self):
        if self.packed:
            return 1, self.heads, sum(self.rows)
        return self.batch, self.heads, self.rows[0]

    def draw_positions(self):
        index_type = self.pick(np.int32, np.int64)
        self.offsets = np.cumsum([0, *self.rows]).astype(index_type)
        if self.packed:
            self.arguments["q_offsets"] = self.offsets
        self.lengths, self.starts = np.full(self.batch, self.slots), np.zeros(self.batch, int)
        if self.pick(False, True):
            self.lengths = self.rng.integers(0, self.slots + 1, self.batch).astype(index_type)
            self.starts = self.lengths - self.rows
            self.arguments["kv_lens"] = self.lengths
        if self.chance():
            self.starts = self.rng.integers(-3, self.slots, self.batch).astype(index_type)
            self.arguments["start_pos"] = self.starts
        elif self.chance():
            self.arguments["start_pos"] = self.pick(-2, 0, self.slots // 2)
            self.starts = np.full(self.batch, self.arguments["start_pos"])

    def draw_cache(self, name, size):
        """Returns the values that the cache stands for. Its unused slots hold NaN if they can."""
        shape = (self.batch, self.kv_heads, self.slots, size)
        stored = self.floats(*shape)
        values = stored.astype(np.float64)
        if self.chance():
            eight_bits = self.pick(np.int8, ml_dtypes.float8_e4m3fn)
            stored = np.clip(30 * values, -127, 127).astype(eight_bits)
            rank = self.pick(2, 3)
            scales = self.rng.uniform(0.02, 0.04, shape[:rank]).astype(np.float32)
            self.arguments[f"{name[0]}_scales"] = scales
            values = stored.astype(np.float64)
            if eight_bits is np.int8 and rank == 3 and self.pick(False, True):
                zero_points = self.rng.integers(-9, 9, shape[:3]).astype(np.int8)
                self.arguments[f"{name[0]}_zero_points"] = zero_points
                values -= zero_points[..., None]
            values *= scales.reshape(*shape[:2], -1, 1)
        if stored.dtype != np.int8:
            for sequence, length in enumerate(self.lengths):
                stored[sequence, :, length:] = np.nan
        self.arguments[name] = stored
        return values

    def draw_score_changes(self):
        drawn = {
            "scale": self.pick(0.05, 0.2, -0.1),
            "window": self.pick((0, 0), (5, None), (40, 3), (None, 2)),
            "softcap": self.pick(1.5, 30.0),
            "sinks": self.rng.standard_normal(self.heads).astype(np.float32),
        }
        self.shared = {name: value for name, value in drawn.items() if self.chance()}
        self.shared["is_causal"] = self.pick(False, True)
        if self.chance():
            # Rounded, so that there are ties.
            scores = self.rng.standard_normal((self.batch, self.kv_heads, self.slots)).round(1)
            self.arguments["key_scores"] = scores.astype(np.float32)
            self.shared["keep"] = self.pick(1, 9, 1000)
        self.arguments |= self.shared
        if self.chance():
            shape = [self.pick(1, size) for size in self.row_shape()] + [self.slots]
            bias = self.floats(*shape)
            self.arguments["attn_mask"] = self.pick(bias, bias.astype(np.float32), bias > -0.5)

    def right_results(self, q, k, v):
        out, lse = np.zeros((*q.shape[:3], v.shape[3])), np.zeros(q.shape[:3])
        for sequence, length in enumerate(self.lengths):
            own = slice(self.offsets[sequence], self.offsets[sequence + 1])
            rows = (0, slice(None), own) if self.packed else sequence
            options = dict(self.shared, start_pos=self.starts[sequence])
            if "attn_mask" in self.arguments:
                mask = np.broadcast_to(self.arguments["attn_mask"], (*q.shape[:3], self.slots))
                options["mask"] = mask[rows][..., :length]
            if "key_scores" in self.arguments:
                options["key_scores"] = self.arguments["key_scores"][sequence, :, :length]
            valid = (sequence, slice(None), slice(length))
            out[rows], lse[rows] = attend_sequence(q[rows], k[valid], v[valid], **options)
        return out, lse

    def scatter_into_pages(self):
        table = self.rng.permutation(self.batch * self.slots // self.page_size)
        self.arguments["page_table"] = table.reshape(self.batch, -1).astype(np.int32)
        for name in ("key", "value", "k_scales", "v_scales", "k_zero_points", "v_zero_points"):
            if (dense := self.arguments.get(name)) is None:
                continue
            if dense.ndim == 2:
                dense = np.repeat(dense[..., None], self.slots, axis=2)
            pages = dense.reshape(*dense.shape[:2], -1, self.page_size, *dense.shape[3:])
            pages = pages.swapaxes(1, 2)
            self.arguments[name] = pages.reshape(-1, *pages.shape[2:])[np.argsort(table)]
