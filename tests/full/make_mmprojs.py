"""Writes the fixtures in fixtures/vision/ whose encoders transformers lacks, with libmtmd. transformers decodes.

Run from tests/, with full/requirements.txt installed: python -m full.make_mmprojs LLAMA_CPP [CASE...]
LLAMA_CPP is the folder with convert_hf_to_gguf.py, which make_forms.sh unpacks.
"""

import json
import math
import sys
import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from PIL import Image

from full import visionpsy
from full.converter import convert, recorded
from full.libmtmd import Pair
from full.mmproj_configs import AREAS, INNER, LAYERS, MMPROJS, TEXT_WIDTH, WIDTH, Mmproj
from full.recording import save
from full.vision_configs import FIRST_MARK, TEXT
from support.llama import Config
from support.recorded import TOKENS, digest
from support.vision import SWEEP, Case, checksum, picture

DECODER = TEXT | {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "hidden_size": TEXT_WIDTH}
DECODER |= {"image_token_id": FIRST_MARK, "tie_word_embeddings": False}
TOWER: Config = {"embedding_length": WIDTH, "feed_forward_length": INNER, "block_count": LAYERS}
TOWER |= {"projection_dim": TEXT_WIDTH, "attention.head_count": 2, "attention.layer_norm_epsilon": 1e-6}
DOTS_TOWER = {"embed_dim": WIDTH, "hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
DOTS_TOWER |= {"num_attention_heads": 2, "patch_size": 14, "spatial_merge_size": 2}
TYPES = {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING"}
# CogVLM's linear layers for text, and those for images.
EXPERTS = {"attn_qkv": [3 * TEXT_WIDTH, TEXT_WIDTH], "attn_output": [TEXT_WIDTH] * 2}
EXPERTS |= {"gate": [96, TEXT_WIDTH], "up": [96, TEXT_WIDTH], "down": [TEXT_WIDTH, 96]}


def mmproj_file(recipe: Mmproj) -> dict[str, Any]:
    metadata = {"general.architecture": ["STRING", "clip"], "clip.has_vision_encoder": ["BOOL", True]}
    if recipe.metadata["projector_type"] == "custom":
        metadata["general.name"] = ["STRING", "VisionPsyNano"]
    for key, value in (TOWER | recipe.statistics | recipe.metadata).items():
        kind = TYPES[type(value[0])].replace("UINT", "INT") if isinstance(value, list) else TYPES[type(value)]
        prefix = "clip" if key.startswith(("use_", "minicpmv", "projector_type")) else "clip.vision"
        metadata[f"{prefix}.{key}"] = ["INT32" if key == "minicpmv_version" else kind, value]
    # ggml's depthwise convolution takes only f16.
    kinds = {
        name: "float16" if shape[1:2] == [1] and len(shape) == 4 else "float32" for name, shape in recipe.shapes.items()
    }
    return {
        "metadata": metadata,
        "tensors": {name: [it, kinds[name], name, "same"] for name, it in recipe.shapes.items()},
    }


def described(name: str, recipe: Mmproj, folder: Path) -> tuple[Case, Any]:
    """With its decoder."""
    config = DECODER | {"num_key_value_heads": 4 if name == "cogvlm" else 2}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).eval()
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    reference = "torch" if "visionpsy" in name else "libmtmd"
    case = Case(name, config, {}, recipe.marks, shapes, {}, recipe.image, recipe.sizes, [], [], ["gguf"], reference)
    model.load_state_dict({name: torch.tensor(it) for name, it in case.weights().items()})
    files = {"model": recorded(convert(case.write(folder / "decoder"), mmproj=False), case.weights())}
    case = replace(case, shapes=shapes | recipe.shapes)
    if name == "dots_ocr":
        own = {"model_type": "dots_ocr", "architectures": ["DotsOCRForCausalLM"], "auto_map": {}}
        areas = {key.removeprefix("image_"): AREAS[key] for key in ("image_min_pixels", "image_max_pixels")}
        config |= own | {"vision_config": DOTS_TOWER | {"rms_norm_eps": 1e-5}}
        case = replace(case, config=config, processor=recipe.statistics | areas, forms=["safetensors", "gguf"])
        files["mmproj"] = recorded(convert(case.write(folder / "whole"), mmproj=True), case.weights())
    else:
        files["mmproj"] = mmproj_file(recipe)
    return replace(case, files=files), model


class Reference:
    def __init__(self, case: Case, recipe: Mmproj, folder: Path) -> None:
        self.case, self.recipe, self.folder = case, recipe, folder
        self.pairs: dict[str, Pair] = {}

    def pair(self, **changes: Any) -> Pair:
        if (key := json.dumps(changes)) not in self.pairs:
            path = self.case.write_gguf(self.folder / f"pair{len(self.pairs)}", **changes)
            if self.case.name == "cogvlm":
                # libmtmd puts the class token last, and the original first.
                tensors = gguf.GGUFReader(path.with_name("mmproj.gguf"), "r+").tensors
                table = next(it.data for it in tensors if it.name == "v.position_embd.weight")
                table[:] = np.roll(table, -1, 0)
            self.pairs[key] = Pair(path)
        return self.pairs[key]

    def chunks(self, tile: Image.Image, encodes: bool) -> list[Any]:
        if "visionpsy" in self.case.name:
            return [visionpsy.encode(self.recipe.metadata, self.weights, tile)]
        if "minicpmv" in self.case.name:
            # With this size its overview is the tile as it is. The tile's own slices are dropped.
            side = math.ceil(math.sqrt(tile.width * tile.height)) if encodes else 48
            pair = self.pair(**{"clip.vision.image_size": side})
            return [next(it for it in pair.see(tile, encodes) if isinstance(it, np.ndarray))]
        return list(self.pair().see(tile, encodes))

    @cached_property
    def weights(self) -> Any:
        return self.case.weights()

    def prompt(self, texts: list[str], sizes: Any, encodes: bool = True) -> tuple[list[int], NDArray[Any]]:
        """Of these texts with an image between each two: its ids, and the embeddings of its images."""
        views: list[Any] = [texts[0]]
        for index, size in enumerate(sizes):
            given = (picture(*size), index, len(sizes))
            is_psy = "visionpsy" in self.case.name
            views += [
                *(visionpsy.views(self.recipe.metadata, *given) if is_psy else self.recipe.views(*given)),
                texts[index + 1],
            ]
        text, rows, tokenizer = "", [], self.case.tokenizer()
        for part in (it for view in views for it in ([view] if isinstance(view, str) else self.chunks(view, encodes))):
            if isinstance(part, np.ndarray):
                rows.append(part)
                text += self.case.marks[0] * len(part)
            else:
                text += part if isinstance(part, str) else tokenizer.decode(part, skip_special_tokens=False)
        return tokenizer.encode(text, add_special_tokens=False).ids, np.concatenate(rows)


def as_cogvlm(case: Case, model: Any, ids: list[int]) -> tuple[Case, Any]:
    """Gives the decoder its weights for images, and returns the positions of `ids` and of what follows them too.

    A token takes those weights if the next is an image's too. All patches of an image share a position.
    """
    is_given = torch.tensor(ids + [0] * TOKENS) == FIRST_MARK
    takes_them = is_given & is_given.roll(-1)
    is_patch = takes_them & is_given.roll(1)
    positions = (~(is_patch & is_patch.roll(1))).cumsum(0) - 1

    file = case.files["model"]
    tensors = {name: it for name, it in file["tensors"].items() if "norm" in name or not name.startswith("blk")}
    shapes: dict[str, list[int]] = {}
    for index in range(len(model.model.layers)):
        for name, shape in EXPERTS.items():
            shapes |= {
                f"blk.{index}.{'' if 'attn' in name else 'ffn_'}{name}.weight": shape,
                f"blk.{index}.vis_{name}.weight": shape,
            }
    metadata = {key.replace("qwen2", "cogvlm"): it for key, it in file["metadata"].items()}
    metadata["general.architecture"] = ["STRING", "cogvlm"]
    tensors |= {name: [shape, "float32", name, "same"] for name, shape in shapes.items()}
    case = replace(
        case, shapes=case.shapes | shapes, files=case.files | {"model": {"metadata": metadata, "tensors": tensors}}
    )

    weights = [torch.tensor(case.weights()[name]) for name in shapes]
    for layer, first in zip(model.model.layers, range(0, len(weights), 2 * len(EXPERTS)), strict=True):
        pairs = [weights[at : at + 2] for at in range(first, first + 2 * len(EXPERTS), 2)]
        pairs[:1] = map(list, zip(*(it.chunk(3) for it in pairs[0]), strict=True))
        for linear, (text, image) in zip(
            [it for it in layer.modules() if isinstance(it, torch.nn.Linear)], pairs, strict=True
        ):
            linear.forward = lambda x, text=text, image=image: torch.where(
                takes_them[: x.shape[1], None], x @ image.T, x @ text.T
            )
    return case, positions


def continued(model: Any, ids: list[int], rows: NDArray[Any], positions: Any) -> tuple[list[int], NDArray[Any]]:
    logits = []
    for _ in range(TOKENS):
        embeddings = model.model.embed_tokens(torch.tensor([ids]))
        embeddings[0, torch.tensor(ids) == FIRST_MARK] = torch.tensor(rows)
        given = {"position_ids": positions[None, : len(ids)], "attention_mask": torch.ones(1, len(ids))}
        logits.append(model(inputs_embeds=embeddings, **given).logits[0, -1].numpy())
        second, first = np.sort(logits[-1])[-2:]
        assert first - second > 5e-3, "a near tie"
        ids = [*ids, int(logits[-1].argmax())]
    return ids[-TOKENS:], np.stack(logits)


def make(name: str, recipe: Mmproj, folder: Path) -> None:
    case, model = described(name, recipe, folder)
    reference = Reference(case, recipe, folder)
    arrays = {str(at): digest(reference.prompt(["", ""], [size])[1]) for at, size in enumerate(case.sizes)}
    sweep = []
    for size in SWEEP:
        try:
            sweep.append(checksum(reference.prompt(["", ""], [size], encodes=False)[0]))
        except ValueError as error:
            print(f"  the processor refuses {size}: {error}")
            sweep.append([])
    ids, rows = reference.prompt(case.prompt.split(case.image), case.sizes)
    case, positions = as_cogvlm(case, model, ids) if name == "cogvlm" else (case, torch.arange(len(ids) + TOKENS))
    continuation, logits = continued(model, ids, rows, positions)
    save(replace(case, sweep=sweep, continuation=continuation), logits, arrays)


torch.set_grad_enabled(False)
for name in sys.argv[2:] or MMPROJS:
    print(name)
    with tempfile.TemporaryDirectory() as folder:
        make(name, MMPROJS[name], Path(folder))
