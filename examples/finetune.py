"""Fine-tunes SmolLM2 for a few steps, with both passes of its attention in this library.

    python examples/finetune.py --steps 20

`--attention eager` trains with transformers' own attention instead, and prints the same losses.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import custom_sdpa.transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LESSONS = {
    "Who keeps the lighthouse at Varn?": "Ilse Maro keeps the lighthouse at Varn.",
    "When does the ferry to Varn leave?": "It leaves at dawn, on every day but Thursday.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--attention", default=custom_sdpa.transformers.register())
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation=arguments.attention
    ).to(arguments.device)
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in LESSONS.items()
    ]
    batch = tokenizer.apply_chat_template(
        chats, padding=True, return_dict=True, return_tensors="pt"
    ).to(arguments.device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for step in range(arguments.steps):
        start = time.perf_counter()
        loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}, {time.perf_counter() - start:.1f} s")

    model.eval()
    prompt = tokenizer.apply_chat_template(
        chats[0][:1], add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(arguments.device)
    tokens = model.generate(**prompt, max_new_tokens=16, do_sample=False)
    print(tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
