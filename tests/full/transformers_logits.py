"""Saves a greedy reply of a model, with its logits. Usage: transformers_logits.py MODEL OUT.npz"""

import sys

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, out = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
prompt = AutoTokenizer.from_pretrained(folder)("The three largest cities of France are, in order,").input_ids
reply = model.generate(
    torch.tensor([prompt]), max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True
)
np.savez(
    out, prompt=prompt, generated=reply.sequences[0, len(prompt) :].numpy(), logits=torch.cat(reply.logits).numpy()
)
