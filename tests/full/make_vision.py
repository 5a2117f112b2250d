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
from dataclasses import replace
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

from full.converter import conversion, convert, recorded
from full.more_vision_configs import MORE_RECIPES
from full.recording import continued, save
from full.vision_configs import FIRST_MARK, MOBILENET, RECIPES, Recipe
from support.recorded import digest
from support.safetensors_model import write_safetensors
from support.vision import SWEEP, Case, checksum, picture


def classes(recipe: Recipe) -> list[Any]:
    return [getattr(transformers, name) for name in recipe.classes.split()]


def described(name: str, recipe: Recipe, folder: Path) -> Case:
    """With the tensors that `save_pretrained` writes."""
    config = {"architectures": recipe.classes.split()[:1], "image_token_id": FIRST_MARK} | recipe.config
    (folder / "config.json").write_text(json.dumps(config))
    classes(recipe)[0](transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    shapes = {name: list(tensor.shape) for name, tensor in sorted(load_file(folder / "model.safetensors").items())}
    if name in ("gemma3", "lfm2", "granite4_vision", "llava_layers"):
        # As published, and as the converter needs them.
        shapes = {
            re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", k): v for k, v in shapes.items()
        }
    if name == "qwen3vlmoe":
        # Its experts' matrices were published turned.
        shapes = {key: [it[0], it[2], it[1]] if ".experts." in key else it for key, it in shapes.items()}
    if name.startswith("kimi"):
        renamed = {"^model.": "", "encoder.patch_embed": "patch_embed", "model.blocks": "model.layers"}
        for old, new in renamed.items():
            shapes = {re.sub(old, new, key): shape for key, shape in shapes.items()}
    if name == "internvl":
        shapes = {re.sub("^(?=vision_tower|multi_modal)", "model.", key): shape for key, shape in shapes.items()}
    return Case(
        name, config, recipe.images, recipe.marks, shapes, {}, recipe.image, recipe.sizes, [], [], list(recipe.forms)
    )


def resize_with_pillow(_: Any, image: Any, size: Any, resample: Any = None, **__: Any) -> Any:
    """For the processors that exist only on torchvision, which resizes a level or two away from Pillow."""
    planes = [Image.fromarray(plane) for plane in image.reshape(-1, *image.shape[-2:]).to(torch.uint8).numpy()]
    resized = np.stack([np.asarray(plane.resize((size.width, size.height), int(resample))) for plane in planes])
    return torch.from_numpy(resized).reshape(*image.shape[:-2], size.height, size.width).to(image.dtype)


def make_processor(case: Case, recipe: Recipe) -> Any:
    _, processor, images = classes(recipe)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=case.tokenizer(), pad_token="<|endoftext|>", extra_special_tokens=recipe.roles
    )
    parts = {"image_processor": images(**recipe.images), "tokenizer": tokenizer}
    for part, kinds in [("video_processor", ["VideoProcessor"]), ("feature_extractor", ["AudioFeatureExtractor"])]:
        if part in inspect.signature(processor.__init__).parameters:
            own = re.sub("Qwen2_5_VL|Exaone4_5_", "Qwen2VL", processor.__name__).replace("Processor", kinds[0])
            parts[part] = getattr(transformers, own, transformers.ParakeetFeatureExtractor)()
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


def convert_llava(model: Any, case: Case, source: Path) -> gguf.GGUFReader:
    """Only the legacy script writes this one. It takes the tower and the projector apart."""
    (tower := source / "tower").mkdir()
    model.model.vision_tower.save_pretrained(tower)
    parts = model.model.multi_modal_projector.state_dict().items()
    names = {f"model.mm_projector.{name.replace('linear_1', '0').replace('linear_', '')}": it for name, it in parts}
    if pinpoints := case.config.get("image_grid_pinpoints"):
        names["model.image_newline"] = model.model.image_newline
        # LLaVA's own checkpoints have the width first.
        own = {"image_grid_pinpoints": [size[::-1] for size in pinpoints], "image_crop_resolution": 0}
        own |= {"vision_feature_layer": layers} if (layers := case.config.get("vision_feature_layer")) else {}
        own |= json.loads((tower / "config.json").read_text())
        (tower / "config.json").write_text(json.dumps(own | {"vision_config": own, "text_config": {}}))
    torch.save(names, tower / "projector")
    kind = type(model.model.vision_tower)
    script = f"{sys.argv[1]}/tools/mtmd/legacy-models/convert_image_encoder_to_gguf.py"
    options = ["--llava-projector", str(tower / "projector"), "--use-f32", "--clip-model-is-vision"]
    if "Siglip" in kind.__name__:
        options[-1:] = ["--clip-model-is-siglip", "--image-mean", *["0.5"] * 3, "--image-std", *["0.5"] * 3]
    conversion()

    def old_names(self: Any) -> Any:
        return {f"vision_model.{name}": it for name, it in torch.nn.Module.state_dict(self).items()}

    # It was written for transformers 4, where the tower had one more wrapper.
    wrapper: dict[str, Any] = {"vision_model": property(lambda self: self), "state_dict": old_names}
    with (
        patch.multiple(kind, create=True, **wrapper),
        patch("sys.argv", [script, "-m", str(tower), *options]),
        patch.object(kind, "from_pretrained", lambda _: model.model.vision_tower),
        redirect_stdout(None),
    ):
        runpy.run_path(script)
    return gguf.GGUFReader(tower / "mmproj-model-f32.gguf")


def converted(case: Case, recipe: Recipe, model: Any, folder: Path) -> dict[str, Any]:
    config = {key: it for key, it in (case.config | recipe.converter).items() if it is not None}
    weights = case.weights()
    for old, new in recipe.renames.items():
        weights = {re.sub(old, new, name): it for name, it in weights.items()}
    source = write_safetensors(case.write(folder / "known"), config, weights)
    mmproj = (
        convert_llava(model, case, source) if "llava" in case.name else convert(source, mmproj=True, without="audio")
    )
    files = {"model": convert(source, mmproj=False, without="audio|image_newline"), "mmproj": mmproj}
    return {name: recorded(file, case.weights()) for name, file in files.items()}


def make(name: str, recipe: Recipe, folder: Path) -> None:
    case = described(name, recipe, folder)
    source, processor = case.write(folder / "source"), make_processor(case, recipe)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = classes(recipe)[0].from_pretrained(source, **options)
    assert not any(report.values()), report

    def process(text: str, sizes: Any) -> Any:
        # Gemma 3's processor overrules its own settings for crops.
        crops = {key: it for key, it in recipe.images.items() if "pan_and_scan" in key}
        inputs = processor(text=[text], images=[[picture(*size) for size in sizes]], return_tensors="pt", **crops)
        return {key: it.float() if key == "pixel_values" else it for key, it in inputs.items()}

    arrays = {str(at): digest(embeddings(model, process(case.image, [it]), case)) for at, it in enumerate(case.sizes)}
    continuation, logits = continued(model, process(case.prompt, case.sizes))
    sweep = []
    for size in SWEEP:
        try:
            sweep.append(checksum(process(case.image, [size])["input_ids"][0].tolist()))
        except (ValueError, ZeroDivisionError, RuntimeError) as error:
            print(f"  the processor refuses {size}: {error}")
            sweep.append([])
    files = converted(case, recipe, model, folder) if "gguf" in recipe.forms else {}
    save(replace(case, sweep=sweep, continuation=continuation, files=files), logits, arrays)


torch.set_grad_enabled(False)
timm.models.mobilenetv5.decode_arch_def = lambda *_, **__: decode_arch_def(MOBILENET)
patch.object(TorchvisionBackend, "resize", resize_with_pillow).start()
for name in sys.argv[2:] or RECIPES | MORE_RECIPES:
    print(name)
    with tempfile.TemporaryDirectory() as folder:
        make(name, (RECIPES | MORE_RECIPES)[name], Path(folder))
