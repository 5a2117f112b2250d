"""Models for transformers.js, laid out as its repositories are, and what each pipeline is asked."""

import copy
import json
import shutil
import string
from pathlib import Path
from typing import Any

import onnx
import pytest
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

from support.exports import FIXTURES, torch_export

IMAGES = [{"image": "wide.png"}, {"image": "tall.png"}]
PASSAGE = "Sarah moved to London in May, and her brother stayed in Paris."

# For each pipeline, the arguments of its calls. They differ in length, and some are batches.
CALLS: dict[str, list[list[Any]]] = {
    "text-classification": [["I love this film."], [["A dull, lifeless mess.", "Fine"], {"top_k": 2}]],
    "token-classification": [["My name is Clara."], [[PASSAGE, "Berlin"]]],
    "question-answering": [["Where did Sarah move?", PASSAGE], ["Who stayed in Paris?", PASSAGE]],
    "fill-mask": [["The capital of France is [MASK].", {"top_k": 2}], ["Thank [MASK] very much.", {"top_k": 1}]],
    "text2text-generation": [
        ["translate English to German: The house is wonderful.", {"max_new_tokens": 12, "no_repeat_ngram_size": 1}],
        [["translate English to French: Good morning", "translate English to German: No"], {"max_new_tokens": 4}],
    ],
    "text-generation": [["One, two, three,", {"max_new_tokens": 12}], ["A B C", {"max_new_tokens": 3}]],
    "image-classification": [[image, {"top_k": 1}] for image in IMAGES],
    "object-detection": [[image, {"threshold": 0, "percentage": True}] for image in IMAGES],
}

SPECIAL = {f"{kind}_token": f"[{kind.upper()}]" for kind in ["pad", "unk", "cls", "sep", "mask"]}
PIXELS: dict[str, Any] = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255, "resample": 2}
PIXELS |= {"do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
PROCESSORS: dict[str, dict[str, Any]] = {
    "image-classification": {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}},
    "object-detection": {
        "image_processor_type": "DetrImageProcessor",
        "size": {"shortest_edge": 40, "longest_edge": 64},
    },
}


def write_tokenizer(folder: Path) -> None:
    letters = string.ascii_lowercase + string.digits
    tokens = [*SPECIAL.values(), *letters, *(f"##{letter}" for letter in letters), *",.?"]
    BertWordPieceTokenizer({token: at for at, token in enumerate(tokens)}).save(str(folder / "tokenizer.json"))
    settings = SPECIAL | {"tokenizer_class": "BertTokenizer", "model_max_length": 512}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_compressed(folder: Path) -> None:
    """Adds a decoder's files of the dtypes `q4`, `q4f16` and `fp16`, with their weights beside them."""
    exact = onnx.load(folder / "onnx/model.onnx")
    quantizer = MatMulNBitsQuantizer(copy.deepcopy(exact), block_size=16, is_symmetric=True)
    quantizer.process()
    q4 = quantizer.model.model
    halves = [convert_float_to_float16(copy.deepcopy(model), keep_io_types=["logits"]) for model in [q4, exact]]
    for dtype, model in zip(["q4", "q4f16", "fp16"], [q4, *halves], strict=True):
        name = f"model_{dtype}.onnx"
        OnnxModel(model).topological_sort()
        onnx.save(model, folder / "onnx" / name, save_as_external_data=True, location=f"{name}_data")


def write_tiny(folder: Path, task: str) -> Path:
    """With random weights."""
    (folder / "onnx").mkdir(parents=True)
    shutil.copy(FIXTURES / "pipelines" / task / "config.json", folder)
    for graph in (FIXTURES / "pipelines" / task).glob("*.onnx.xz"):
        model = torch_export(f"pipelines/{task}/{graph.name.removesuffix('.onnx.xz')}")
        onnx.save(model, folder / "onnx" / graph.stem)
    if task in PROCESSORS:
        (folder / "preprocessor_config.json").write_text(json.dumps(PIXELS | PROCESSORS[task]))
    else:
        write_tokenizer(folder)
    return folder


def within(want: Any, error: float) -> Any:
    """Equals a result whose numbers are that close, and that is otherwise the same."""
    if isinstance(want, dict):
        return {key: within(value, error) for key, value in want.items()}
    if isinstance(want, list):
        return [within(value, error) for value in want]
    return pytest.approx(want, abs=error) if isinstance(want, int | float) else want
