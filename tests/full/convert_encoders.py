"""Converts tiny random embedders and rerankers that have real vocabularies, with llama.cpp's converter.

Each GGUF gets a JSON file with its inputs, and with what transformers or sentence-transformers makes of them.
Run from tests/: python -m full.convert_encoders CONVERTER FOLDER
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoConfig, AutoTokenizer

from support.classifiers import INSTRUCTION, QWEN3_PROMPT

CONVERTER, FOLDER = sys.argv[1], Path(sys.argv[2])
QUERY = "Where is Zürich?"
TEXTS = ["It lies in Switzerland.", "Cats sleep for 16 hours a day, and naïve dogs don't. " * 4]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODERNBERT = "ibm-granite/granite-embedding-small-english-r2"


def save(name: str, kind: Any, model_type: str, vocabulary: str, **settings: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(vocabulary)
    tokenizer.chat_template = None
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **SIZES, **settings)
    model = kind.from_config(config).eval()
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(FOLDER / name)
    tokenizer.save_pretrained(FOLDER / name)
    return model, tokenizer


def add_keys(name: str, **keys: Any) -> None:
    """Published configurations have them, and the converter needs them."""
    file = FOLDER / name / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def convert(name: str, want: Any, *options: str) -> None:
    outfile = FOLDER / f"{name}.gguf"
    command = [sys.executable, CONVERTER, str(FOLDER / name), "--outtype", "f32", "--outfile", str(outfile), *options]
    subprocess.run(command, check=True)
    outfile.with_suffix(".json").write_text(json.dumps({"query": QUERY, "texts": TEXTS, "want": want}))


def embeddings(name: str, *after: Any) -> Any:
    parts = [modules.Transformer(str(FOLDER / name)), modules.Pooling(32), *after, modules.Normalize()]
    model = SentenceTransformer(modules=parts)
    model.save(str(FOLDER / name))
    pooling = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True}
    (FOLDER / name / "1_Pooling/config.json").write_text(json.dumps(pooling))
    return model.encode(TEXTS, batch_size=1).tolist()


def logits(model: Any, tokenizer: Any) -> list[float]:
    return [model(**tokenizer(QUERY, text, return_tensors="pt")).logits.item() for text in TEXTS]


save("tiny-nomic", transformers.AutoModel, "nomic_bert", "sentence-transformers/all-MiniLM-L6-v2")
want = embeddings("tiny-nomic")
off = dict.fromkeys(
    ["causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "prenorm", "rotary_emb_interleaved"], False
)
add_keys("tiny-nomic", n_positions=8192, activation_function="swiglu", rotary_emb_fraction=1.0, **off)
add_keys("tiny-nomic", rotary_emb_scale_base=None)
convert("tiny-nomic", want)

gemma = {"use_bidirectional_attention": True, "sliding_window": 16, "head_dim": 16, "query_pre_attn_scalar": 16}
save("tiny-gemma", transformers.AutoModel, "gemma3_text", SMOLLM2, num_key_value_heads=2, **gemma)
dense = [modules.Dense(*sizes, bias=False, activation_function=None) for sizes in [(32, 64), (64, 32)]]
convert("tiny-gemma", embeddings("tiny-gemma", *dense), "--sentence-transformers-dense-modules")

classifier = transformers.AutoModelForSequenceClassification
roberta = {"num_labels": 1, "type_vocab_size": 1, "max_position_embeddings": 514}
want = logits(*save("tiny-xlm-roberta", classifier, "xlm-roberta", "FacebookAI/xlm-roberta-base", **roberta))
shutil.copy(hf_hub_download("FacebookAI/xlm-roberta-base", "sentencepiece.bpe.model"), FOLDER / "tiny-xlm-roberta")
convert("tiny-xlm-roberta", want)

modern = {"num_labels": 1, "local_attention": 16, "classifier_pooling": "mean"}
convert("tiny-modernbert", logits(*save("tiny-modernbert", classifier, "modernbert", MODERNBERT, **modern)))

name = "tiny-qwen3-reranker"
model, tokenizer = save(name, transformers.AutoModelForCausalLM, "qwen3", SMOLLM2, num_key_value_heads=2, head_dim=32)
yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
prompts = [QWEN3_PROMPT.format(instruction=INSTRUCTION, query=QUERY, document=text) for text in TEXTS]
rows = [model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1] for prompt in prompts]
convert(name, [(row[yes] - row[no]).item() for row in rows])
