"""Prints, as a JSON list, the greedy answers of a model with an adapter under PEFT.

Run with full/requirements.txt installed: python peft_answers.py MODEL ADAPTER QUESTION...
"""

import json
import sys
import warnings
from typing import Any

import peft
import torch
import transformers

if __name__ == "__main__":
    folder, adapter, *questions = sys.argv[1:]
    # PEFT only warns of a matrix that it does not find.
    warnings.filterwarnings("error", module="peft")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model: Any = peft.PeftModel.from_pretrained(base, adapter)
    answers = []
    for question in questions:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        tokens = model.generate(input_ids=prompt, max_new_tokens=30, do_sample=False)[0, prompt.shape[1] :]
        answers.append(tokenizer.decode(tokens, skip_special_tokens=True))
    print(json.dumps(answers))
