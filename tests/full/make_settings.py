"""Writes fixtures/settings.json with transformers.

Run from tests/, with full/requirements.txt installed: python -m full.make_settings
"""

import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from support import settings
from support.families import COLUMNS, family
from support.llama import Config

with tempfile.TemporaryDirectory() as temporary:
    root = Path(temporary)

    def reply(name: str, generation: Config) -> list[int]:
        model = AutoModelForCausalLM.from_pretrained(settings.write_llama(root / name, generation))
        return list(model.generate(torch.tensor([settings.PROMPT]))[0, len(settings.PROMPT) :].tolist())

    plain = reply("plain", settings.GREEDY)
    replies = {name: reply(name, generation) for name, generation in settings.configs(plain).items()}

    phi3 = family("phi3-long")
    model = AutoModelForCausalLM.from_pretrained(phi3.write(root / "phi3"), dtype=torch.float32)
    prompt = torch.tensor([phi3.prompt[: settings.BEFORE_THRESHOLD]])
    made = model.generate(prompt, do_sample=False, max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
    crossing = [[round(logit, 6) for logit in row[0, COLUMNS].tolist()] for row in made.logits]
settings.FIXTURE.write_text(json.dumps({"plain": plain, "replies": replies, "crossing": crossing}) + "\n")
