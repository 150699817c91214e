from functools import partial
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.doge import modeling_doge

import custom_sdpa
import custom_sdpa.transformers
import model_sweep
from custom_sdpa.transformers import _forward, _sparse
from reference import assert_close

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
WINDOWED = {**SMALL, "head_dim": 16, "sliding_window": 8}
CONFIGS = {
    "gemma2": transformers.Gemma2Config(**WINDOWED, attn_logit_softcapping=0.5),
    "gpt-oss": transformers.GptOssConfig(**WINDOWED, num_local_experts=4, num_experts_per_tok=2),
}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def smollm2():
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(SMOLLM2)


def built_in_and_ours(model, compute, precision="exact"):
    for name in ("eager", custom_sdpa.transformers.register(precision)):
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        yield compute()


def assert_same_logits(model, input_ids, attention_mask):
    def logits():
        return model(input_ids, attention_mask=attention_mask).logits[attention_mask.bool()].cpu()

    expected, actual = built_in_and_ours(model, logits)
    assert not torch.equal(actual, expected), "our attention did not run"
    assert_close(actual, expected, 2e-5)


@pytest.mark.parametrize("side", ["left", "right"])
def test_smollm2_on_a_padded_batch(smollm2, side):
    model, tokenizer = smollm2
    texts = ["Hello", "The capital of France is a city that lies on the river", "One, two, three,"]
    batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    assert_same_logits(model, batch.input_ids, batch.attention_mask)


def test_smollm2_compiles_as_one_graph(smollm2):
    model, tokenizer = smollm2
    model.set_attn_implementation(custom_sdpa.transformers.register())
    batch = tokenizer(["Hello", "One, two, three,"], padding=True, return_tensors="pt")
    ops = []

    def backend(graph, _):
        ops.extend(node.target for node in graph.graph.nodes)
        return graph

    logits = torch.compile(model, fullgraph=True, backend=backend)(**batch).logits
    assert ops.count(torch.ops.custom_sdpa.attention.default) == model.config.num_hidden_layers
    assert_close(logits, model(**batch).logits, 2e-5)


def test_smollm2_perplexity_moves_under_one_percent_in_int8(smollm2):
    model, tokenizer = smollm2
    prose = " ".join(topics["types"].split()[:2000])  # from Python's language reference
    tokens = tokenizer(prose, return_tensors="pt").input_ids[:, :2000]
    assert tokens.shape == (1, 2000)
    exact, int8 = built_in_and_ours(model, lambda: model(tokens, labels=tokens).loss.exp(), "int8")
    print(f"perplexity {exact:.4f} exact, {int8:.4f} in int8")
    assert 0 < abs(int8 / exact - 1) < 0.01


@pytest.fixture(params=CONFIGS)
def small_model(request, device):
    return AutoModelForCausalLM.from_config(CONFIGS[request.param]).eval().to(device)


@pytest.mark.parametrize(("length", "padding"), [(6, 0), (40, 0), (40, 13)])
def test_small_models_with_windows_softcap_and_sinks(small_model, device, length, padding):
    mask = torch.ones(2, length, dtype=torch.long, device=device)
    mask[0, :padding] = 0
    assert_same_logits(small_model, torch.randint(1, 100, mask.shape, device=device), mask)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_past_the_window(small_model, device, cache):
    prompt = torch.randint(1, 100, (2, 5), device=device)
    options = {"max_new_tokens": 10, "min_new_tokens": 10, "do_sample": False}
    options |= {"cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected, actual = built_in_and_ours(
        small_model, lambda: torch.stack(small_model.generate(prompt, **options).logits).cpu()
    )
    assert_close(actual, expected, 2e-5)


SAMPLE = {
    model_sweep.SERVED: (
        *("bert", "gemma2", "gpt_oss", "qwen3", "t5"),
        *("pegasus_x", "splinter"),  # Their modules' `is_causal` is wrong, or absent.
        "bert-generation",  # An encoder, to which `generate` gives a causal mask.
        "paligemma",  # The same, by another setting.
        "recurrent_gemma",  # Its padding tokens reach the others.
        "inkling2_text",  # It has a sink for each row.
        "gemma4_text",  # It slices its queries.
        "deepseek_v32",  # It passes `indices` beside its mask.
        "minimax_m3_vl_text",  # It passes `block_indices`, and no mask.
    ),
    model_sweep.OWN: ("bloom", "mpnet"),
    model_sweep.REFUSED: ("gpt_neo",),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("model_type", "verdict"), [(name, verdict) for verdict in SAMPLE for name in SAMPLE[verdict]]
)
def test_a_model_matches_eager_or_is_refused(model_type, verdict):
    found, details = model_sweep.judge(model_type)
    assert found == verdict, details


@pytest.fixture
def listed(monkeypatch):
    """The block of each call that reaches the library with key lists, and whether it has a mask."""
    seen = []

    def record(*arguments, **options):
        if options["key_indices"] is not None:
            seen.append((options["index_block"], arguments[3] is not None))
        return custom_sdpa.scaled_dot_product_attention(*arguments, **options)

    monkeypatch.setattr(_forward, "scaled_dot_product_attention", record)
    return seen


def tiny(model_type, device, **changes):
    model_class = getattr(transformers, model_sweep.MODELS[model_type])
    config = model_sweep.shrunk(model_class.config_class(), 4, changes)
    return model_sweep.build(model_class, config, "eager").to(device)


SPARSE = {
    "deepseek_v32": ({"num_key_value_heads": 4, "head_dim": 8}, (1, 1)),
    "minimax_m3_vl_text": ({"index_n_heads": 2}, (1, 4)),
}


@pytest.mark.parametrize("padding", [0, 6])
@pytest.mark.parametrize("model_type", SPARSE)
def test_a_sparse_model_passes_its_indices(device, listed, model_type, padding):
    changes, block = SPARSE[model_type]
    mask = torch.ones(2, 30, dtype=torch.long, device=device)
    mask[0, :padding] = 0
    tokens = torch.randint(3, 100, mask.shape, device=device)
    assert_same_logits(tiny(model_type, device, **changes), tokens, mask)
    assert set(listed) == {(block, block != (1, 1) and padding > 0)}


@pytest.mark.parametrize("model_type", SPARSE)
def test_a_sparse_model_trains_through_its_mask(listed, model_type):
    model, tokens = tiny(model_type, "cpu", **SPARSE[model_type][0]), torch.randint(3, 100, (2, 20))
    mask = (torch.arange(20) >= torch.tensor([[0], [6]])).long()

    @torch.enable_grad()
    def gradient():
        loss = model(tokens, attention_mask=mask).logits[mask.bool()].square().mean()
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]

    expected, actual = built_in_and_ours(model, gradient)
    assert_close(actual, expected, 1e-4)
    assert not listed


@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_indices_and_a_mask_that_differ_both_apply(trains, is_additive):
    """So DeepSeek V3.2 passes them in transformers 5.17."""
    query, key, value = (torch.randn(2, 4, 12, 8, requires_grad=trains) for _ in range(3))
    causal = torch.ones(1, 1, 12, 12, dtype=torch.bool).tril()
    scores = torch.rand(2, 12, 12) + torch.eye(12)
    chosen = scores.topk(5)
    seen = causal & (scores >= chosen.values[..., -1:])[:, None]
    logits = (query.double() @ key.double().mT / 8**0.5).masked_fill(~seen, -torch.inf)
    expected = (logits.softmax(3) @ value.double()).transpose(1, 2)
    mask = torch.where(causal, 0.0, torch.finfo().min) if is_additive else causal
    with torch.enable_grad():
        actual, _ = _forward.attention_forward(
            torch.nn.Module(), query, key, value, mask, indices=chosen.indices
        )
    assert_close(actual.detach(), expected.detach())


@pytest.mark.parametrize("attention", ["eager", _forward.NAME])
def test_an_indexer_that_returns_indices_alone_is_left_as_it_is(attention):
    """So does MiniMax M3's in transformers 5.17. A batch of 2 would unpack as a pair."""
    indices = torch.zeros(2, 1, 3, 2, dtype=torch.long)
    indexer = torch.nn.Module()
    indexer.config, indexer.block_size = transformers.LlamaConfig(), 4
    indexer.config._attn_implementation = attention
    assert _sparse._returning_blocks(lambda *_: indices)(indexer, None, None, None) is indices


def test_gemma4_with_global_heads_of_512(device):
    model = tiny("gemma4_text", device, global_head_dim=512)
    assert 512 in {layer.self_attn.head_dim for layer in model.model.layers}
    tokens = torch.randint(3, 100, (2, 30), device=device)
    assert_same_logits(model, tokens, torch.ones_like(tokens))


@pytest.fixture
def calls(monkeypatch):
    """The mask's shape, `is_causal` and the window of each call that reaches the library."""
    seen = []

    def record(*arguments, **options):
        mask, is_causal = arguments[3], arguments[5]
        seen.append((None if mask is None else tuple(mask.shape), is_causal, options["window"]))
        return custom_sdpa.scaled_dot_product_attention(*arguments, **options)

    monkeypatch.setattr(_forward, "scaled_dot_product_attention", record)
    return seen


@pytest.mark.parametrize("padding", [0, 13])
def test_causal_and_padded_batches_need_no_mask_of_rows_by_keys(
    small_model, device, calls, padding
):
    small_model.set_attn_implementation(custom_sdpa.transformers.register())
    mask = torch.ones(2, 40, dtype=torch.long, device=device)
    mask[0, :padding] = 0
    with torch.inference_mode():
        small_model(mask, attention_mask=mask)
    keys = (2, 1, 1, 40) if padding else None
    assert calls == [(keys, True, (7, 0)), (keys, True, None)]


def test_a_mask_that_a_model_has_written_to_is_read(calls):
    config = transformers.LlamaConfig(attn_implementation=custom_sdpa.transformers.register())
    with torch.inference_mode():
        q, padding = torch.randn(1, 2, 6, 8), torch.tensor([[0, 1, 1, 1, 1, 1]])
        mask = transformers.masking_utils.create_causal_mask(config, q[:, 0], padding, None)
        custom_sdpa.transformers.attention_forward(None, q, q, q, mask)
        mask[..., 2, 5] = mask[0, 0, 1, 1].clone()
        custom_sdpa.transformers.attention_forward(None, q, q, q, mask)
    assert calls == [((1, 1, 1, 6), True, None), ((1, 1, 6, 6), False, None)]


def test_an_unknown_keyword_is_an_error_if_it_holds_a_value():
    q = torch.randn(1, 2, 6, 8)
    attend = partial(custom_sdpa.transformers.attention_forward, torch.nn.Identity(), q, q, q, None)
    assert torch.equal(attend(novelty=None, output_attentions=False)[0], attend()[0])
    for name in "novelty", "block_indices", "output_attentions":
        with pytest.raises(NotImplementedError, match=name):
            attend(**{name: q})


def test_an_encoder_decoder_with_position_biases():
    config = transformers.T5Config(vocab_size=100, d_model=32, d_kv=8, d_ff=32, num_layers=2)
    tokens, mask = torch.randint(1, 100, (2, 12)), torch.arange(12) < torch.tensor([[12], [7]])
    logits = []
    for name in ("eager", custom_sdpa.transformers.register()):
        torch.manual_seed(0)
        model = transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=name)
        logits.append(model.eval()(tokens, mask, decoder_input_ids=tokens[:, :9]).logits)
    assert not torch.equal(*logits), "our attention did not run"
    assert_close(*logits, 2e-5)


@pytest.mark.parametrize("keep", [1, 16, 500])
def test_the_dynamic_mask_is_doge_attention(device, keep):
    config = transformers.DogeConfig(**SMALL, keep_window_size=keep, attn_implementation="eager")
    doge = modeling_doge.DogeAttention(config, layer_idx=0).eval().to(device)
    doge.A.normal_()
    hidden = torch.randn(2, 90, 64, device=device)
    unrotated = torch.ones(1, 90, 16, device=device), torch.zeros(1, 90, 16, device=device)
    causal = torch.ones(1, 1, 90, 90, dtype=torch.bool, device=device).tril()
    expected, _ = doge(hidden, unrotated, causal)

    q, k, v = (
        projection(hidden).view(2, 90, -1, 16).transpose(1, 2)
        for projection in (doge.q_proj, doge.k_proj, doge.v_proj)
    )
    scores = custom_sdpa.key_scores(v, doge.dt_proj.weight, doge.A, doge.dt_proj.bias)
    assert (scores.sort().values.diff() > 0).all(), "Doge leaves the order of ties open"
    options = {"is_causal": True, "enable_gqa": True, "key_scores": scores, "keep": keep}
    out = custom_sdpa.scaled_dot_product_attention(doge.q_norm(q), doge.k_norm(k), v, **options)
    assert_close(doge.o_proj(out.transpose(1, 2).flatten(2)).cpu(), expected.cpu())
