"""A model that follows a script whatever the sampling, so that clients can be tried at their defaults."""

import json
from itertools import pairwise
from pathlib import Path

from support.llama import TINY, random_weights
from support.safetensors_model import write_safetensors
from support.templates import EOS, template, tokenizer_for

# The tokens that follow each cue.
SCRIPTS = {
    "<|call|>": [
        *["<think>", "Let me ", "look.", "</think>", "One moment."],
        *["<tool_call>", '\n{"name": "weather", "arguments": {"city": "', "Par", 'is"}}\n', "</tool_call>"],
    ],
    "<|told|>": ["It rains", " there."],
    "<|first|>": ["Good ", "morning."],
    "<|second|>": ["Hello ", "again."],
    "<|lost|>": ["Some message was lost."],
}
# The cue tells whether the conversation came back as it was.
CUES = """
{%- if messages | length == 1 %}{{ '<|call|>' if tools else '<|first|>' }}
{%- elif messages | length != 3 %}<|lost|>
{%- elif messages[1].content == 'Good morning.' %}<|second|>
{%- elif messages[1].content == 'One moment.' and messages[1].tool_calls[0].function.arguments.city == 'Paris'
    and messages[2].tool_call_id == messages[1].tool_calls[0].id and 'rain' in messages[2].content %}<|told|>
{%- else %}<|lost|>{% endif %}"""


def write_scripted(folder: Path) -> Path:
    """Its layers add nothing, so each token chooses the next. Qwen3's template ends with a cue."""
    source = template("qwen3").rstrip() + CUES
    tokenizer = tokenizer_for(source)
    steps = [step for cue, tokens in SCRIPTS.items() for step in pairwise([cue, *tokens, EOS])]
    tokenizer.add_tokens([token for token, _ in steps if tokenizer.token_to_id(token) is None])
    config = TINY | {"vocab_size": tokenizer.get_vocab_size(), "tie_word_embeddings": False, "eos_token_id": 1}
    weights = random_weights(config)
    for name, weight in weights.items():
        weight[:] = "norm" in name
    for channel, (token, following) in enumerate(steps):
        weights["model.embed_tokens.weight"][tokenizer.token_to_id(token), channel] = 1
        weights["lm_head.weight"][tokenizer.token_to_id(following), channel] = 10
    write_safetensors(folder, config, weights)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": EOS}))
    (folder / "chat_template.jinja").write_text(source)
    return folder
