"""Seeded combinations of the features that have gradients, and their right results in float64."""

import random

import numpy as np
import torch

BOUNDS = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
DIFFERENTIABLE = ("query", "key", "value", "attn_mask", "sinks", "key_scores")
# On both sides of every kernel's tile sizes.
LENGTHS = (1, 2, 15, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 256, 257, 385, 700)


def kept_by_dropout(p, seed, offset, batch, heads, tokens, keys):
    """As docs/training.md defines it, for one entry of q: [heads, tokens, keys]."""

    def splitmix64(x):
        x = x + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
        return x ^ x >> 31

    def fmix32(x):
        x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
        x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
        return x ^ x >> 16

    row = np.zeros((1, 1, 1), np.uint64)
    places = (batch << 32 | np.arange(heads))[:, None, None], np.array(tokens)[:, None]
    for word in seed, offset, *places:
        row = splitmix64(row ^ np.asarray(word, np.uint64))
    low, high = row.astype(np.uint32), (row >> 32).astype(np.uint32)
    draw = fmix32(fmix32(low + np.arange(keys, dtype=np.uint32)) ^ high)
    return torch.from_numpy(draw >> 8 >= round(p * 2**24))


class Case:
    """The op's `arguments`. Its tensors are drawn on the CPU, so a seed means one case anywhere."""

    def __init__(self, device, dtype, *, rows, keys, heads=(2, 1), sizes=(64, 64), seed=0):
        """A dense batch, with an entry for each of `keys`."""
        self.device, self.dtype, self.generator = device, dtype, torch.Generator().manual_seed(seed)
        self.batch, (self.heads, self.kv_heads), self.sizes = len(keys), heads, sizes
        self.rows = [range(rows)] * self.batch
        self.keys = [range(length) for length in keys]
        self.starts = [0] * self.batch
        self.tokens, self.slots, self.arguments = rows, max(keys), {"return_lse": True}
        if len(set(keys)) > 1:
            self.give_lengths()

    def floats(self, *shape, dtype=None):
        return torch.randn(shape, generator=self.generator).to(self.device, dtype or self.dtype)

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def give_lengths(self):
        self.arguments["kv_lens"] = self.indices([len(keys) for keys in self.keys])
        self.align_ends()

    def align_ends(self):
        self.starts = [
            len(keys) - len(rows) for rows, keys in zip(self.rows, self.keys, strict=True)
        ]

    def pack(self, name, lengths, margin=0):
        """`margin` tokens at either end belong to no sequence."""
        offsets = np.cumsum([margin, *lengths]).tolist()
        self.arguments[name] = self.indices(offsets)
        spans = list(map(range, offsets, offsets[1:]))
        if name == "q_offsets":
            self.rows, self.tokens = spans, offsets[-1] + margin
        else:
            self.keys, self.slots = spans, offsets[-1] + margin
            self.arguments.pop("kv_lens", None)
        if {"kv_lens", "k_offsets"} & self.arguments.keys():
            self.align_ends()

    def entry(self, offsets, index):
        return 0 if offsets in self.arguments else index

    def score_shape(self):
        return self.entry("q_offsets", self.batch - 1) + 1, self.heads, self.tokens, self.slots

    def fill(self, layout=lambda tensor: tensor, **arguments):
        """Draws the operands and the results' gradients. What no sequence owns is NaN."""
        rows = self.score_shape()[:3]
        keys = self.entry("k_offsets", self.batch - 1) + 1, self.kv_heads, self.slots

        def draw(shape, size, offsets, spans):
            tensor = self.floats(*shape, size)
            owned = torch.zeros(shape[0], 1, shape[2], 1, dtype=torch.bool)
            for index, span in enumerate(spans):
                owned[self.entry(offsets, index), :, span.start : span.stop] = True
            return layout(tensor.where(owned.to(self.device), torch.nan))

        self.arguments |= {
            "query": draw(rows, self.sizes[0], "q_offsets", self.rows),
            "key": draw(keys, self.sizes[0], "k_offsets", self.keys),
            "value": draw(keys, self.sizes[1], "k_offsets", self.keys),
        } | arguments
        self.grad_out = draw(rows, self.sizes[1], "q_offsets", self.rows)
        self.grad_lse = self.floats(*rows, dtype=torch.float32)
        return self

    def leaves(self, convert):
        tensors = ((name, self.arguments.get(name)) for name in DIFFERENTIABLE)
        return {
            name: convert(tensor).detach().requires_grad_()
            for name, tensor in tensors
            if tensor is not None and tensor.is_floating_point()
        }

    def run(self):
        """The output, and each gradient."""
        leaves = self.leaves(lambda tensor: tensor)
        results = torch.ops.custom_sdpa.attention(**self.arguments | leaves)
        found = torch.autograd.grad(results, list(leaves.values()), (self.grad_out, self.grad_lse))
        return {"out": results[0].detach(), **dict(zip(leaves, found, strict=True))}

    def expected(self):
        leaves, self.sink_shares = self.leaves(torch.Tensor.double), []
        whole = torch.zeros_like(self.grad_out, dtype=torch.float64)
        for index, span in enumerate(self.rows):
            rows = self.entry("q_offsets", index), slice(None), slice(span.start, span.stop)
            out, lse = self.attend(index, rows, self.arguments | leaves)
            ((out * self.grad_out[rows]).sum() + (lse * self.grad_lse[rows]).sum()).backward()
            whole[rows] = out.detach()
        return {"out": whole} | {name: leaf.grad for name, leaf in leaves.items()}

    def attend(self, index, rows, given):
        """One sequence. A row that sees nothing has a log-sum-exp of 0 here."""
        span, group, get = self.keys[index], self.heads // self.kv_heads, given.get
        q, own = given["query"][rows], self.entry("k_offsets", index)
        k, v = (given[name][own, :, span.start : span.stop] for name in ("key", "value"))
        logits = q @ k.repeat_interleave(group, 0).mT * get("scale", q.shape[2] ** -0.5)
        if get("softcap"):
            logits = given["softcap"] * torch.tanh(logits / given["softcap"])
        queries, keys = (torch.arange(size, device=self.device) for size in logits.shape[1:])
        ahead = (keys - queries[:, None] - get("start_pos", self.starts[index])).expand_as(logits)
        right = 0 if get("is_causal") else get("window_right", 2**40)
        visible = (ahead >= -get("window_left", 2**40)) & (ahead <= right)
        if get("attn_mask") is not None:
            mask = given["attn_mask"].expand(self.score_shape())[rows][..., : len(span)]
            visible = visible & (mask if mask.dtype == torch.bool else mask != -torch.inf)
            logits = logits if mask.dtype == torch.bool else logits + mask
        if get("key_scores") is not None:
            scores = given["key_scores"][index, :, None, : len(span)].repeat_interleave(group, 0)
            order = scores.argsort(descending=True, stable=True, dim=-1)
            places = (
                visible.take_along_dim(order, -1).cumsum(-1).take_along_dim(order.argsort(), -1)
            )
            visible, logits = visible & (places <= given["keep"]), logits + scores
        sinks = get("sinks", q.new_full([self.heads], -torch.inf))
        sinks = sinks[:, None, None].expand(-1, len(queries), 1)
        if sinks.requires_grad:
            sinks.register_hook(lambda shares: self.sink_shares.append(shares.flatten()))
        logits = torch.cat([logits.where(visible, -torch.inf), sinks], -1)
        is_blind = (logits == -torch.inf).all(-1, keepdim=True)
        logits = logits.where(~is_blind, 0)
        weights = logits.softmax(-1)[..., :-1].where(~is_blind, 0)
        if p := get("dropout_p"):
            place = rows[0], self.heads, self.rows[index], len(span)
            kept = kept_by_dropout(p, *given["dropout_state"].tolist(), *place)
            weights = weights * kept.to(self.device) / (1 - p)
        # Without the shift, this derivative too would lose the sum beside a mask's lowest value.
        top = logits.detach().amax(-1)
        return weights @ v.repeat_interleave(group, 0), top + (logits - top[..., None]).logsumexp(
            -1
        )

    def errors(self, found=None):
        """Each result's relative L2 error, as a share of its bound."""
        found, expected = found or self.run(), self.expected()
        sizes = {name: float(want.norm()) for name, want in expected.items()}
        if self.sink_shares:
            # A sink's gradient is one number, in which its rows' shares can happen to cancel.
            sizes["sinks"] = max(sizes["sinks"], float(torch.cat(self.sink_shares).norm()))
        return {
            name: float((found[name] - want).norm()) / max(sizes[name], 1e-30) / BOUNDS[self.dtype]
            for name, want in expected.items()
        }

    def check(self, found=None):
        errors = self.errors(found)
        assert all(error <= 1 for error in errors.values()), (errors, str(self))

    def __str__(self):
        shown = {name: getattr(value, "shape", value) for name, value in self.arguments.items()}
        return f"{self.dtype}, rows {self.rows}, keys {self.keys}, {shown}"


LAYOUTS = (
    lambda tensor: tensor,
    lambda tensor: tensor.transpose(1, 2).contiguous().transpose(1, 2),
    lambda tensor: torch.nn.functional.pad(tensor, (1, 2), value=torch.nan)[..., 1:-2],
)


def seeded_case(seed, device, dtypes=tuple(BOUNDS), sizes=(8, 36, 64, 64, 96, 128, 128, 192, 256)):
    rng = random.Random(seed)
    # Every fourth case has only what the fastest kernels take.
    is_plain = seed % 4 == 0

    def pick(*choices):
        return rng.choice(choices)

    def chance():
        return rng.random() < 0.3

    def draw_lengths():
        return [pick(0, *LENGTHS) for _ in range(batch)]

    batch, kv_heads, size = pick(1, 2, 3), pick(1, 2, 3), pick(*sizes)
    case = Case(
        device,
        dtypes[seed % len(dtypes)],
        rows=pick(*LENGTHS),
        keys=[pick(*LENGTHS), *draw_lengths()[1:]] if chance() else [pick(*LENGTHS)] * batch,
        heads=(kv_heads * pick(1, 2, 3), kv_heads),
        sizes=(size, pick(*sizes) if chance() else size),
        seed=seed,
    )
    if chance():
        case.pack("q_offsets", [pick(*LENGTHS), *draw_lengths()[1:]], margin=pick(0, 3))
    if chance() or ("q_offsets" in case.arguments and pick(False, True)):
        case.pack("k_offsets", [pick(*LENGTHS), *draw_lengths()[1:]], margin=pick(0, 3))

    options = {
        "start_pos": pick(-20, 0, 5, 100),
        "window_left": pick(0, 5, 64, 200),
        "window_right": pick(0, 3, 130),
        "sinks": case.floats(case.heads, dtype=torch.float32),
    }
    if not is_plain:
        options |= {"scale": pick(0.05, 0.15, -0.1), "softcap": pick(1.5, 30.0), "dropout_p": 0.25}
    given = {name: value for name, value in options.items() if chance()}
    given |= {"is_causal": pick(False, True)}
    if "dropout_p" in given:
        given["dropout_state"] = torch.tensor([seed, 2**40 + seed], device=device)
    if not is_plain and chance() and "k_offsets" not in case.arguments:
        # Rounded, so that there are ties.
        scores = case.floats(batch, kv_heads, case.slots, dtype=torch.float32).round(decimals=1)
        given |= {"key_scores": scores, "keep": pick(1, 9, 100, 1000)}
    if not is_plain and pick(False, True) and "k_offsets" not in case.arguments:
        shape = [pick(1, full, full) for full in case.score_shape()]
        bias = case.floats(*shape, dtype=pick(case.dtype, torch.float32))
        hidden = case.floats(*shape) < -0.5
        given["attn_mask"] = pick(bias, bias.masked_fill(hidden, -torch.inf), ~hidden)
    return case.fill(pick(*LAYOUTS[: 2 if is_plain else 3]), **given)
