"""Exports pretrained models with Optimum into the folder given, as the repositories for transformers.js have them.

Run from tests/, with full/optimum.txt installed: python -m full.export_pipelines FOLDER
"""

import shutil
import sys
from pathlib import Path

from optimum.exporters.onnx import main_export

from support.q8 import quantize

MODELS = {
    "text-classification": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text-classification"),
    "token-classification": ("dslim/bert-base-NER", "token-classification"),
    "question-answering": ("distilbert/distilbert-base-cased-distilled-squad", "question-answering"),
    "fill-mask": ("distilbert/distilbert-base-uncased", "fill-mask"),
    "text2text-generation": ("google-t5/t5-small", "text2text-generation-with-past"),
    "text-generation": ("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    "image-classification": ("google/vit-base-patch16-224", "image-classification"),
    "object-detection": ("facebook/detr-resnet-50", "object-detection"),
}
GRAPHS = ["model", "encoder_model", "decoder_model_merged"]


def export(model: str | Path, task: str, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    main_export(str(model), folder, task=task, opset=14, do_validation=False)
    (folder / "onnx").mkdir()
    for graph in folder.glob("*.onnx"):
        if graph.stem in GRAPHS:
            graph.rename(folder / "onnx" / graph.name)
        else:
            graph.unlink()


if __name__ == "__main__":
    for pipeline, (repository, task) in MODELS.items():
        if not (folder := Path(sys.argv[1], pipeline)).exists():
            export(repository, task, unfinished := folder.with_suffix(".part"))
            quantize(unfinished)
            unfinished.rename(folder)
