"""Saves a real reranker and a real classifier into the folder given, each with an export to ONNX."""

import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MODELS = {
    "ms-marco": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sst-2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}

for name, repository in MODELS.items():
    folder = Path(sys.argv[1]) / name
    model = AutoModelForSequenceClassification.from_pretrained(repository).eval()
    tokenizer = AutoTokenizer.from_pretrained(repository)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    inputs = dict(tokenizer(["a", "b c"], ["d", "e"], padding=True, return_tensors="pt"))
    if name == "sst-2":
        inputs.pop("token_type_ids", None)
    axes = {name: dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC) for name in inputs}
    torch.onnx.export(model, (), folder / "model.onnx", kwargs=inputs, dynamic_shapes=axes, output_names=["logits"])
    if name == "ms-marco":
        # llama.cpp's converter drops BERT's pooler, but keeps RoBERTa's layer in the same place.
        whole = folder.with_name("ms-marco-whole")
        model.config.save_pretrained(whole)
        tokenizer.save_pretrained(whole)
        tensors = {name.replace("bert.pooler", "classifier"): it for name, it in model.state_dict().items()}
        save_file(tensors, whole / "model.safetensors")
