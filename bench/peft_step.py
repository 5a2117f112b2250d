"""Prints the seconds of PEFT's steps on a random Llama, for training.py. Its argument is the work, as JSON.

It keeps all activations, which is faster than computing them again.
"""

import json
import sys
import time
from typing import Any

import peft
import torch
import transformers

if __name__ == "__main__":
    work = json.loads(sys.argv[1])
    config = transformers.LlamaConfig(
        num_hidden_layers=work["layers"],
        hidden_size=work["width"],
        intermediate_size=work["inner"],
        num_attention_heads=work["heads"],
        num_key_value_heads=work["kv_heads"],
        vocab_size=work["vocabulary"],
        tie_word_embeddings=work["tied"],
    )
    with torch.device(work["device"]):
        base = transformers.LlamaForCausalLM(config)
        tokens = torch.randint(work["vocabulary"], [1, work["tokens"]])
    model: Any = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    parameters = [it for it in model.parameters() if it.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 5e-4)
    seconds = []
    for _ in range(work["runs"] + 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        parameters[0].sum().item()
        seconds.append(time.perf_counter() - start)
    print(json.dumps(seconds[1:]))
