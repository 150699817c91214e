"""Runs transformers' text models, tiny and random, with our attention and with "eager".

    python python/tests/model_sweep.py [MODEL_TYPE...]

It prints a verdict for each type, and fails if any differs in silence or fails without saying why.
"""

import collections
import contextlib
import copy
import logging
import multiprocessing
import resource
import sys
import warnings

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

import custom_sdpa.transformers
from custom_sdpa.transformers import _forward

SERVED, OWN, REFUSED = "served", "own attention", "refused"
UNBUILT, DIFFERS, FAILED = "not constructible", "DIFFERS", "FAILED"

TASKS = (
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
TEXT_BODIES = {
    name: model
    for name, model in auto.MODEL_MAPPING_NAMES.items()
    if "text" in name
    or name in auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES
    or name in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
    or name in auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES
}
MODELS = dict(sorted(collections.ChainMap(*TASKS, TEXT_BODIES).items()))

# What each size becomes, under all the names that configurations have for it.
SIZES = {
    64: """hidden_size d_model n_embd embed_dim dim emb_dim embedding_size word_embed_proj_dim
        intermediate_size ffn_dim d_ff d_inner n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim
        ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size
        shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size lru_width dff
        moe_shared_expert_intermediate_size out_hidden_size projection_dim pooler_hidden_size
        entity_emb_size mamba_d_ssm mlp_dim prefix_dense_intermediate_size
        dense_intermediate_size""",
    4: """num_attention_heads n_head n_heads num_heads encoder_attention_heads
        decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        mamba_n_heads mamba_num_heads linear_num_key_heads linear_num_value_heads linear_num_heads
        index_n_heads swa_num_attention_heads index_topk zero_expert_num index_block_size""",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts
        swa_num_key_value_heads num_global_key_value_heads o_groups index_topk_blocks""",
    1: "n_group topk_group n_groups mamba_n_groups",
    16: """head_dim d_kv d_head kv_channels global_head_dim swa_head_dim v_head_dim q_lora_rank
        kv_lora_rank o_lora_rank qk_head_dim index_head_dim linear_key_head_dim linear_head_dim
        linear_value_head_dim mamba_d_state ssm_state_size state_size hidden_size_per_layer_input
        mamba_chunk_size chunk_size""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    6: "sliding_window sliding_window_size attention_chunk_size local_attention local_radius",
    128: "vocab_size vocab_size_per_layer_input entity_vocab_size decoder_vocab_size",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth"
DEPTHS += " num_decoder_layers num_encoder_layers"
# Models whose layers only differ in ways that no default shows.
SPECIAL = {
    "gemma4_text": {"num_kv_shared_layers": 2},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "indexed_attention"] * 2},
}


def shrunk(config, layers, changes):
    """A small configuration of the same class. `changes` amend `SMALL`: None keeps a size."""
    sizes = SMALL | dict.fromkeys(DEPTHS.split(), layers) | changes
    fields, values = vars(config), {}
    depth = next((fields[name] for name in DEPTHS.split() if name in fields), None)
    for name, value in fields.items():
        if isinstance(value, transformers.PreTrainedConfig):
            values[name] = shrunk(value, layers, changes)
        elif sizes.get(name) and (type(value) is int or (value is None and "key_value" in name)):
            values[name] = sizes[name]
        elif name.endswith(("_token_id", "_token_index", "_index")) and type(value) is int:
            values[name] = value if value < 3 else 0 if "pad" in name else 100 + value % 28
        elif isinstance(value, list) and len(value) == depth and depth > 2:
            kinds = [kind for index, kind in enumerate(value) if kind not in value[:index]]
            values[name] = (kinds * layers)[:layers] if "mlp" not in name else value[-layers:]
        elif name == "num_kv_shared_layers" and value:
            values[name] = 2
        elif name in ("rope_parameters", "rope_scaling") and "mrope_section" in (value or ()):
            values[name] = value | {"mrope_section": [2, 3, 3]}
    return type(config)(**values | SPECIAL.get(config.model_type, {}))


def variants(config):
    plain_heads = {"num_key_value_heads": 4, "num_kv_heads": 4}
    latent = plain_heads | {"head_dim": 8}
    own_heads = dict.fromkeys(("head_dim", "qk_rope_head_dim", "qk_head_dim", "index_head_dim"))
    wide = {"hidden_size": 512, "out_hidden_size": 512} | own_heads
    for changes in {}, plain_heads, latent, plain_heads | own_heads, wide:
        yield lambda changes=changes: shrunk(config, 4, changes)


def build(model_class, config, implementation):
    config = copy.deepcopy(config)
    with torch.device("meta"):
        size = sum(p.numel() for p in model_class._from_config(copy.deepcopy(config)).parameters())
    if size > 4e7:
        raise MemoryError(f"it has {size} parameters")
    torch.manual_seed(0)
    model = model_class._from_config(
        config, attn_implementation=implementation, dtype=torch.float32
    )
    # Many defaults leave attention too small, or too even, for a fault to show.
    for parameter in model.parameters():
        if parameter.ndim > 1 and parameter.is_floating_point():
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
    return model.eval()


def trials(model):
    """Named functions of a model, each of which returns numbers that attention decides."""
    tokens = torch.randint(3, 100, (2, 12), generator=torch.Generator().manual_seed(1))
    whole = torch.ones_like(tokens)
    right = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    masks = {"unpadded": whole, "right-padded": right, "left-padded": right.flip(1)}
    is_seq2seq = model.config.is_encoder_decoder

    def forward(mask, **options):
        options |= {"decoder_input_ids": tokens} if is_seq2seq else {}

        def run(model):
            out = model(input_ids=tokens, attention_mask=mask, **options)
            out = out["logits"] if "logits" in out else out[0]
            return out[mask.bool()] if mask is not None and out.shape[:2] == mask.shape else out

        return run

    def generate(mask, cache):
        options = {"max_new_tokens": 3, "do_sample": False, "num_beams": 1, "pad_token_id": 0}
        options |= {"cache_implementation": cache, "disable_compile": True, "eos_token_id": 127}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        options |= {"decoder_start_token_id": 1} if is_seq2seq else {}
        return lambda model: torch.stack(
            model.generate(input_ids=tokens, attention_mask=mask, **options).logits
        )

    yield "no mask", forward(None)
    yield from ((name, forward(mask)) for name, mask in masks.items())
    if model.can_generate():
        yield "the last rows", forward(None, logits_to_keep=4)
        for cache in "dynamic", "static":
            for name in "unpadded", "left-padded":
                yield f"{name}, {cache} cache", generate(masks[name], cache)


def eager_results(model_type):
    """A configuration that eager can run, and the results of the trials that it can."""
    names = MODELS[model_type]
    model_class = getattr(transformers, names if isinstance(names, str) else names[0])
    first_error = None
    for make_config in variants(model_class.config_class()):
        try:
            config = make_config()
            model = build(model_class, config, "eager")
            dict(trials(model))["unpadded"](model)
        except Exception as error:
            first_error = first_error or error
            continue
        results = {}
        for name, trial in trials(model):
            with contextlib.suppress(Exception):
                if (result := trial(model)).isfinite().all():
                    results[name] = trial, result
        if results:
            return model_class, config, results
    raise first_error or ArithmeticError("eager's results are not finite")


@contextlib.contextmanager
def counted_calls():
    calls, function = [], _forward.scaled_dot_product_attention

    def counted(*arguments, **options):
        calls.append(None)
        return function(*arguments, **options)

    _forward.scaled_dot_product_attention = counted
    try:
        yield calls
    finally:
        _forward.scaled_dot_product_attention = function


def describe(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


@torch.no_grad()
def judge(model_type):
    """The verdict, and its details."""
    try:
        model_class, config, results = eager_results(model_type)
    except Exception as error:
        return UNBUILT, describe(error)
    name, step = custom_sdpa.transformers.register(), "building"
    try:
        model = build(model_class, config, name)
        with counted_calls() as calls:
            for step, (trial, expected) in results.items():
                error = (trial(model) - expected).norm() / expected.norm()
                if not error < 2e-4:
                    return DIFFERS, f"{step}: by {error:.1e}"
    except Exception as error:
        # A model with a table of attention classes looks our name up in it.
        says_why = "custom_sdpa" in str(error) or name in str(error)
        return REFUSED if says_why else FAILED, f"{step}: {describe(error)}"
    return SERVED if calls else OWN, f"{len(results)} trials"


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    # A size that stays large must fail that model, and not the machine.
    resource.setrlimit(resource.RLIMIT_DATA, (5 << 30, 5 << 30))
    judge("llama")  # so that each child finds the common modules imported
    counts = collections.Counter()
    for model_type in sys.argv[1:] or MODELS:
        with multiprocessing.get_context("fork").Pool(1) as child:
            try:
                verdict, details = child.apply_async(judge, (model_type,)).get(300)
            except multiprocessing.TimeoutError:
                verdict, details = FAILED, "it hung or crashed"
        counts[verdict] += 1
        print(f"{model_type:32} {verdict:18} {details}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return bool(counts[DIFFERS] or counts[FAILED])


if __name__ == "__main__":
    sys.exit(main())
