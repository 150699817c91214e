"""Tiny models of transformers train as they do with its eager attention."""

import copy

import pytest
import torch
import transformers

import custom_sdpa.transformers
from reference import assert_close

TINY = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
}
CONFIGS = {
    "llama": transformers.LlamaConfig(**TINY),
    "doge": transformers.DogeConfig(**TINY, keep_window_size=10),
    "gpt-oss": transformers.GptOssConfig(
        **TINY, head_dim=8, sliding_window=8, num_local_experts=2, num_experts_per_tok=2
    ),
}


@pytest.fixture(autouse=True)
def one_thread():
    """On ops this small, threads only wait for one another."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def train(model, attention, tokens):
    """The first step's gradients, and each step's loss."""
    model = copy.deepcopy(model).train()
    model.set_attn_implementation(attention)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    labels, first, losses = tokens.masked_fill(tokens == 0, -100), None, []
    for _ in range(20):
        optimizer.zero_grad()
        loss = model(tokens, attention_mask=tokens != 0, labels=labels, use_cache=False).loss
        loss.backward()
        first = first or {
            name: weight.grad.cpu().clone() for name, weight in model.named_parameters()
        }
        optimizer.step()
        losses.append(loss.item())
    return first, torch.tensor(losses)


@pytest.mark.parametrize("name", CONFIGS)
def test_twenty_steps_follow_eager(device, name):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).to(device)
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith(".A"):  # Doge's starts at 0, where all its key scores tie.
            torch.nn.init.normal_(parameter)
    tokens = torch.stack([torch.randperm(49)[:30] + 1 for _ in range(2)]).to(device)
    tokens[0, 23:] = 0
    expected_gradients, expected = train(model, "eager", tokens)
    gradients, losses = train(model, custom_sdpa.transformers.register(), tokens)
    assert not torch.equal(losses, expected), "our attention did not run"
    assert losses[-1] < 0.7 * losses[0]
    torch.testing.assert_close(losses, expected, rtol=0.01, atol=0)
    for parameter_name, gradient in gradients.items():
        assert_close(gradient, expected_gradients[parameter_name], 1e-4)


def test_attention_dropout_is_the_same_under_gradient_checkpointing(device):
    config = transformers.LlamaConfig(**TINY, attention_dropout=0.5)
    attention = custom_sdpa.transformers.register()
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    model, tokens = model.to(device), torch.randint(1, 50, (2, 30), device=device)

    def embedding_gradient(seed):
        torch.manual_seed(seed)
        model.train().zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        return model.get_input_embeddings().weight.grad

    expected = embedding_gradient(1)
    model.gradient_checkpointing_enable()
    assert torch.equal(embedding_gradient(1), expected)
    assert not torch.equal(embedding_gradient(2), expected)
