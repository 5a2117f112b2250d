"""Writes fixtures/classifiers.json with transformers and sentence-transformers.

Run from tests/, with full/requirements.txt installed: python -m full.make_classifiers
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from sentence_transformers import CrossEncoder
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from support import classifiers
from support.classifiers import DOCUMENTS, INSTRUCTION, PAIRS, QUERY, QWEN3_PROMPT


def labels(model: object, inputs: list[Any]) -> Any:
    classify = pipeline("text-classification", str(model), top_k=None)
    return [classify([it])[0] for it in inputs]


def logits(model: object, pairs: list[tuple[str, str]], truncation: bool = False) -> list[float]:
    tokenizer = AutoTokenizer.from_pretrained(str(model))
    network, info = AutoModelForSequenceClassification.from_pretrained(str(model), output_loading_info=True)
    assert not info["missing_keys"], info
    encoded = [tokenizer([query], [text], truncation=truncation, return_tensors="pt") for query, text in pairs]
    return [network(**it).logits.item() for it in encoded]


def odds_of_yes(folder: Path, instruction: str) -> list[float]:
    """As the card of Qwen3-Reranker has it."""
    tokenizer, network = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompts = [QWEN3_PROMPT.format(instruction=instruction, query=QUERY, document=it) for it in DOCUMENTS]
    rows = [network(**tokenizer(it, return_tensors="pt")).logits[0, -1] for it in prompts]
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    return [(row[yes] - row[no]).item() for row in rows]


def cross_encoded(folder: Path, **settings: Any) -> Any:
    pairs = [(QUERY, it) for it in DOCUMENTS]
    return (
        CrossEncoder(str(folder)).predict(pairs, batch_size=1, activation_fn=torch.nn.Identity(), **settings).tolist()
    )


want = {}
pairs = [(QUERY, it) for it in DOCUMENTS]
with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
    root = Path(temporary)
    for case in classifiers.HEADS:
        want[f"{case} labels"] = labels(classifiers.write_classifier(root / case, case), DOCUMENTS)
        want[f"{case} ranks"] = logits(classifiers.write_reranker(root / f"{case}-ranks", case), pairs)
    for problem in classifiers.PROBLEMS:
        want[problem] = labels(classifiers.write_classifier(root / problem, problem_type=problem), DOCUMENTS)
    want["pair labels"] = labels(root / "bert", [{"text": QUERY, "text_pair": it} for it in DOCUMENTS if it])
    want["truncated"] = logits(root / "bert-ranks", PAIRS, truncation=True)
    want["decoder labels"] = labels(classifiers.write_decoder_classifier(root / "decoder"), DOCUMENTS)
    first = classifiers.write_first_qwen3_reranker(root)
    want["qwen3"] = odds_of_yes(first, INSTRUCTION)
    want["qwen3 instructed"] = odds_of_yes(first, "Find cats")
    want["logit score"] = cross_encoded(classifiers.write_logit_scorer(root / "scorer"))
    want["logit score instructed"] = cross_encoded(root / "scorer", prompt="Find cats")
    want["one logit"] = cross_encoded(classifiers.write_logit_scorer(root / "one", None))
    want["ms-marco"] = logits(classifiers.MS_MARCO, [(classifiers.QUESTION, it) for it in classifiers.PASSAGES])
    want["sst-2"] = labels(classifiers.SST2, classifiers.REVIEWS)
lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in want.items()]
classifiers.FIXTURE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
