"""Writes fixtures/vision/ with transformers and llama.cpp's converters.

Run from tests/, with full/requirements.txt installed: python -m full.make_vision LLAMA_CPP [CASE...]
LLAMA_CPP is the folder with convert_hf_to_gguf.py, which make_forms.sh unpacks.
"""

import inspect
import json
import re
import runpy
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gguf
import numpy as np
import timm
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image
from safetensors.numpy import load_file
from timm.models._efficientnet_builder import decode_arch_def
from transformers.image_processing_backends import TorchvisionBackend

from full.make_families import as_json, conversion
from full.recording import continued, convert, recorded
from full.vision_configs import FIRST_MARK, MOBILENET, RECIPES, Recipe
from support.recorded import digest, with_stacks
from support.vision import FIXTURES, SWEEP, Case, checksum, picture


def classes(recipe: Recipe) -> list[Any]:
    return [getattr(transformers, name) for name in recipe.classes.split()]


def described(name: str, recipe: Recipe, folder: Path) -> Case:
    """With the tensors that `save_pretrained` writes."""
    config = {"architectures": recipe.classes.split()[:1], "image_token_id": FIRST_MARK} | recipe.config
    (folder / "config.json").write_text(json.dumps(config))
    classes(recipe)[0](transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    shapes = {name: list(tensor.shape) for name, tensor in sorted(load_file(folder / "model.safetensors").items())}
    if name in ("gemma3", "lfm2", "granite4_vision"):
        # As published, and as the converter needs them.
        shapes = {
            re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", k): v for k, v in shapes.items()
        }
    if name == "internvl":
        shapes = {re.sub("^(?=vision_tower|multi_modal)", "model.", key): shape for key, shape in shapes.items()}
    return Case(name, config, recipe.images, recipe.marks, shapes, {}, recipe.image, recipe.sizes, [], [])


def resize_with_pillow(_: Any, image: Any, size: Any, resample: Any = None, **__: Any) -> Any:
    """For the processors that exist only on torchvision, which resizes a level or two away from Pillow."""
    planes = [Image.fromarray(plane) for plane in image.reshape(-1, *image.shape[-2:]).numpy()]
    resized = np.stack([np.asarray(plane.resize((size.width, size.height), int(resample))) for plane in planes])
    return torch.from_numpy(resized).reshape(*image.shape[:-2], size.height, size.width)


def make_processor(case: Case, recipe: Recipe) -> Any:
    _, processor, images = classes(recipe)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=case.tokenizer(), pad_token="<|endoftext|>", extra_special_tokens=recipe.roles
    )
    parts = {"image_processor": images(**recipe.images), "tokenizer": tokenizer}
    for part, kinds in [("video_processor", ["VideoProcessor"]), ("feature_extractor", ["AudioFeatureExtractor"])]:
        if part in inspect.signature(processor.__init__).parameters:
            own = processor.__name__.replace("Qwen2_5_VL", "Qwen2VL").replace("Processor", kinds[0])
            parts[part] = getattr(transformers, own)()
    if "Unified" in processor.__name__:
        torchvision = sys.modules[images.__module__].tvF
        torchvision.resize = lambda image, size, **_: resize_with_pillow(
            None, image, transformers.image_utils.SizeDict(height=size[0], width=size[1]), Image.Resampling.BICUBIC
        )
    return processor(**parts, **recipe.options)


def embeddings(model: Any, inputs: Any, case: Case) -> NDArray[Any]:
    """What the decoder gets for the image's tokens: at its input, and then before each later layer that takes some."""
    decoder, seen = model.get_decoder(), {}
    hook = decoder.register_forward_pre_hook(lambda _, __, given: seen.update(given), with_kwargs=True)
    model(**inputs)
    hook.remove()
    if features := seen.get("deepstack_features"):
        return np.concatenate([features[layer] for layer in sorted(features)], -1)
    # Gemma 3n's encoder also embeds the mark that ends an image.
    given = [model.config.image_token_id, model.config.eoi_token_id] if case.name == "mobilenetv5" else [FIRST_MARK]
    first = seen["inputs_embeds"][np.isin(inputs["input_ids"], given)]
    return np.concatenate([first, *(seen.get("deepstack_visual_embeds") or [])], -1)


def convert_llava(model: Any, source: Path) -> gguf.GGUFReader:
    """Only the legacy script writes this one. It takes the tower and the projector apart."""
    (tower := source / "tower").mkdir()
    model.model.vision_tower.save_pretrained(tower)
    parts = model.model.multi_modal_projector.state_dict().items()
    names = {f"model.mm_projector.{name.replace('linear_1', '0').replace('linear_', '')}": it for name, it in parts}
    torch.save(names, tower / "projector")
    script = f"{sys.argv[1]}/tools/mtmd/legacy-models/convert_image_encoder_to_gguf.py"
    options = ["--llava-projector", str(tower / "projector"), "--clip-model-is-vision", "--use-f32"]
    conversion()

    def old_names(self: Any) -> Any:
        return {f"vision_model.{name}": it for name, it in torch.nn.Module.state_dict(self).items()}

    # It was written for transformers 4, where the tower had one more wrapper.
    wrapper: dict[str, Any] = {"vision_model": property(lambda self: self), "state_dict": old_names}
    with (
        patch.multiple(transformers.CLIPVisionModel, create=True, **wrapper),
        patch("sys.argv", [script, "-m", str(tower), *options]),
        patch.object(transformers.CLIPVisionModel, "from_pretrained", lambda _: model.model.vision_tower),
        redirect_stdout(None),
    ):
        runpy.run_path(script)
    return gguf.GGUFReader(tower / "mmproj-model-f32.gguf")


def make(name: str, recipe: Recipe, folder: Path) -> None:
    case = described(name, recipe, folder)
    source, processor = case.write(folder / "source"), make_processor(case, recipe)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = classes(recipe)[0].from_pretrained(source, **options)
    assert not any(report.values()), report

    def process(text: str, sizes: Any) -> Any:
        return processor(text=[text], images=[[picture(*size) for size in sizes]], return_tensors="pt")

    arrays = {str(at): digest(embeddings(model, process(case.image, [it]), case)) for at, it in enumerate(case.sizes)}
    continuation, logits = continued(model, process(case.prompt, case.sizes))
    sweep = []
    for size in SWEEP:
        try:
            sweep.append(checksum(process(case.image, [size])["input_ids"][0].tolist()))
        except (ValueError, ZeroDivisionError, RuntimeError) as error:
            print(f"  the processor refuses {size}: {error}")
            sweep.append([])
    mmproj = convert_llava(model, source) if name == "llava" else convert(source, mmproj=True, without="audio")
    converted = {"model": convert(source, mmproj=False, without="audio"), "mmproj": mmproj}
    files = {name: recorded(file, with_stacks(case.weights())) for name, file in converted.items()}
    fields = asdict(replace(case, sweep=sweep, continuation=continuation, files=files))
    (FIXTURES / f"{name}.json").write_text(as_json({key: fields[key] for key in list(fields)[1:]}, 4) + "\n")
    np.savez(FIXTURES / f"{name}.npz", allow_pickle=False, logits=digest(logits), **arrays)


torch.set_grad_enabled(False)
timm.models.mobilenetv5.decode_arch_def = lambda *_, **__: decode_arch_def(MOBILENET)
patch.object(TorchvisionBackend, "resize", resize_with_pillow).start()
for name in sys.argv[2:] or RECIPES:
    print(name)
    with tempfile.TemporaryDirectory() as folder:
        make(name, RECIPES[name], Path(folder))
