"""Writes the audio encoders of fixtures/audio/, with transformers, llama.cpp's converter and libmtmd.

Run from tests/, with full/requirements.txt installed: python -m full.make_audio LLAMA_CPP [CASE...]
LLAMA_CPP is as for make_vision.py.
"""

import json
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from transformers.models.nemotron_h_omni import modeling_nemotron_h_omni as nemotron

from full import audio_shapes as shapes
from full import vision_configs
from full.audio_shapes import biased, numbered, plain
from full.converter import convert, recorded
from full.libmtmd import Pair
from full.recording import continued
from full.vision_configs import FIRST_MARK, GEMMA4_ROLES, TEXT
from support.audio import Case
from support.llama import Config
from support.recorded import digest
from support.safetensors_model import write_safetensors
from support.sound import RATE, babble

TOWER = {"d_model": 32, "encoder_layers": 3, "encoder_attention_heads": 2, "encoder_ffn_dim": 64, "num_mel_bins": 128}
VOXTRAL = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 128}
PARAKEET = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
PARAKEET |= {"subsampling_conv_channels": 8, "num_mel_bins": 80, "conv_kernel_size": 9, "subsampling_factor": 8}
GEMMA4 = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 48}
GEMMA4 |= {"subsampling_conv_channels": [128, 4]}  # type: ignore[dict-item]
QWEN3_TEXT = TEXT | {"model_type": "qwen3", "head_dim": 16, "rope_theta": 100.0}
QWEN2_MARKS = {"audio_token": "<|AUDIO|>", "audio_bos_token": "<|audio_bos|>", "audio_eos_token": "<|audio_eos|>"}
QWEN3_MARKS = dict(zip(QWEN2_MARKS, ["<|audio_pad|>", "<|audio_start|>", "<|audio_end|>"], strict=True))


def chat_config(model_type: str, text: Config, audio: Config) -> Config:
    ids = {"audio_token_id": FIRST_MARK, "audio_token_index": FIRST_MARK, "tie_word_embeddings": False}
    return {"model_type": model_type, "text_config": text, "audio_config": audio} | ids


# A class, a config, the marks by their roles, what a prompt has for a recording, and two lengths.
CHAT: dict[str, tuple[str, Config, dict[str, str], str, list[int]]] = {
    "qwen2a": (
        "Qwen2Audio",
        chat_config("qwen2_audio", TEXT | {"model_type": "qwen2"}, TOWER),
        QWEN2_MARKS,
        "<|audio_bos|><|AUDIO|><|audio_eos|>",
        [9001, 70000],
    ),
    "voxtral": (
        "Voxtral",
        chat_config("voxtral", TEXT | {"model_type": "llama", "head_dim": 16}, VOXTRAL | {"num_mel_bins": 128}),
        {"audio_token": "[AUDIO]", "audio_bos_token": "[BEGIN_AUDIO]"},
        "[BEGIN_AUDIO][AUDIO]",
        [20000, 500000],
    ),
    "qwen3a": (
        "Qwen3ASR",
        chat_config(
            "qwen3_asr", QWEN3_TEXT, TOWER | {"downsample_hidden_size": 6, "output_dim": 64, "encoder_layers": 4}
        ),
        QWEN3_MARKS,
        "<|audio_start|><|audio_pad|><|audio_end|>",
        [5000, 150123],
    ),
    "gemma4a": (
        "Gemma4",
        vision_configs.RECIPES["gemma4v"].config | {"audio_config": GEMMA4, "image_token_id": FIRST_MARK},
        GEMMA4_ROLES,
        "<|audio|>",
        [4100, 50001],
    ),
    "gemma4ua": (
        "Gemma4Unified",
        vision_configs.RECIPES["gemma4uv"].config | {"audio_config": {}, "image_token_id": FIRST_MARK},
        GEMMA4_ROLES,
        "<|audio|>",
        [700, 30001],
    ),
}


def checkpoint(name: str, kind: Any, config: Config, marks: list[str], given: Any, folder: Path) -> tuple[Case, Any]:
    """With the tensors that `save_pretrained` writes, and the model that has them."""
    config = {"architectures": [kind.__name__]} | config
    (folder / "config.json").write_text(json.dumps(config))
    kind(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    images = vision_configs.GEMMA4_IMAGES if "vision_config" in config else {}
    saved = sorted(load_file(folder / "model.safetensors").items())
    case = Case(name, config, images, marks, {key: list(it.shape) for key, it in saved}, {}, given, None)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = kind.from_pretrained(case.write(folder / "source"), **options)
    assert not any(report.values()), report
    return case, model


def voxtral_inputs(tokenizer: Any, text: str, sounds: list[Any]) -> Any:
    """Its processor needs mistral-common. It pads to whole windows, of 375 tokens each."""
    options = {"sampling_rate": RATE, "padding": True, "truncation": False, "pad_to_multiple_of": 480000}
    features = [transformers.WhisperFeatureExtractor(128)(it, **options).input_features[0] for it in sounds]
    windows = [np.split(it, it.shape[1] // 3000, 1) for it in features]
    for own in windows:
        text = text.replace("[AUDIO]", "@" * 375 * len(own), 1)
    tokens = tokenizer([text.replace("@", "[AUDIO]")], return_tensors="pt")
    return {"input_ids": tokens.input_ids, "input_features": torch.tensor(np.concatenate(windows))}


def make_processor(case: Case, family: str, roles: dict[str, str]) -> Any:
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=case.tokenizer(), pad_token="<|endoftext|>", extra_special_tokens=roles
    )
    if family == "Voxtral":
        return lambda text, sounds: voxtral_inputs(tokenizer, text, sounds)
    parts = {"tokenizer": tokenizer}
    if family == "Qwen2Audio":
        parts["feature_extractor"] = transformers.WhisperFeatureExtractor(128)
    elif family == "Qwen3ASR":
        parts["feature_extractor"] = transformers.Qwen3ASRFeatureExtractor()
    else:
        kinds = {"feature_extractor": "AudioFeatureExtractor", "image_processor": "ImageProcessor"}
        kinds |= {"video_processor": "VideoProcessor"}
        parts |= {part: getattr(transformers, family + kind)() for part, kind in kinds.items()}
    processor = getattr(transformers, f"{family}Processor")(**parts)

    def process(text: str, sounds: list[Any]) -> Any:
        # A batch is padded, which changes the features at a recording's end.
        assert len(sounds) == 1
        return processor(text=[text], audio=sounds, sampling_rate=RATE, return_tensors="pt")

    return process


def as_published(case: Case, folder: Path) -> Path:
    """The converter takes Qwen3-ASR as Qwen published it."""
    config = case.config
    rope = {"rope_type": "default", "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    thinker = {"audio_config": config["audio_config"], "text_config": config["text_config"] | {"rope_scaling": rope}}
    renames = {r"(model\.)?multi_modal_projector.linear_": "audio_tower.proj", r"^model\.audio_": "audio_"}
    renames |= {r"(model\.)?language_model\.(model\.)?": "model.", "^(thinker.)?": "thinker."}
    weights = {}
    for name, weight in case.weights().items():
        for old, new in renames.items():
            name = re.sub(old, new, name, count=1)
        weights[name] = weight
    return write_safetensors(folder, {"architectures": config["architectures"], "thinker_config": thinker}, weights)


def make_chat(name: str, folder: Path) -> None:
    family, config, roles, marked, lengths = CHAT[name]
    kind = getattr(transformers, f"{family}ForConditionalGeneration")
    given = {"lengths": lengths, "prompt": f"the user {marked} asks what is the"}
    marks = list(roles.values()) + ["<|video|>"] * (roles is GEMMA4_ROLES)
    case, model = checkpoint(name, kind, config, marks, given, folder)
    process, arrays, seen = make_processor(case, family, roles), {}, {}
    model.get_decoder().register_forward_pre_hook(lambda _, __, inputs: seen.update(inputs), with_kwargs=True)
    for index, length in enumerate(lengths):
        inputs = process(given["prompt"], [babble(length)])
        continuation, logits = continued(model, inputs)
        is_sound = inputs["input_ids"][0] == model.config.audio_token_id
        arrays[str(index)] = digest(seen["inputs_embeds"][0, : len(is_sound)][is_sound].numpy())
    source = as_published(case, folder / "published") if name == "qwen3a" else folder / "source"
    # The converter makes up a table of sinusoids, which lanecast computes.
    without = "a.position_embd.weight" if name == "qwen3a" else ""
    files = {file: recorded(convert(source, file == "mmproj"), case.weights(), without) for file in ["model", "mmproj"]}
    made = {"tokens": inputs["input_ids"][0].tolist(), "continuation": continuation}
    shapes.save(replace(case, files=files, made=made), logits=digest(logits), **arrays)


def parakeet_rows(encoder: Any, length: int) -> Any:
    features = transformers.ParakeetFeatureExtractor()(babble(length), sampling_rate=RATE, return_tensors="pt")
    output = encoder(features.input_features, features.attention_mask)
    return output.last_hidden_state[output.attention_mask.bool()]


def make_parakeet(name: str, folder: Path) -> None:
    """As a checkpoint it has no projector. Nemotron's mmproj has one, and neither biases nor a scaled input."""
    is_bare, lengths = name == "parakeet", [4100, 51200]
    own = dict.fromkeys(["scale_input", "attention_bias", "convolution_bias"], is_bare)
    config = {"model_type": "parakeet_ctc", "vocab_size": 8, "pad_token_id": 0, "encoder_config": PARAKEET | own}
    case, model = checkpoint(name, transformers.ParakeetForCTC, config, [], {"lengths": lengths}, folder)
    rows = [parakeet_rows(getattr(model, "model", None) or model.encoder, length) for length in lengths]
    if not is_bare:
        parts = {"layer_norm": "norm", "linear_1": "linear1", "linear_2": "linear2"}
        projector = nemotron.NemotronH_Omni_Reasoning_V3MultiModalProjector(32, 48, 64)
        added = {f"sound_projection.{it}.weight": list(getattr(projector, of).weight.shape) for of, it in parts.items()}
        case = replace(case, shapes=case.shapes | added)
        weights = case.weights()
        state = {f"{of}.weight": torch.tensor(weights[f"sound_projection.{it}.weight"]) for of, it in parts.items()}
        projector.load_state_dict(state)
        rows = [projector(it) for it in rows]
        config = {"architectures": ["NemotronH_Nano_VL_V2"], "sound_config": PARAKEET, "hidden_size": 64}
        config |= {"vision_config": {"patch_size": 16}}
        renamed = {re.sub("^encoder", "sound_encoder.encoder", key): it for key, it in weights.items()}
        mmproj = convert(write_safetensors(folder / "nemotron", config, renamed), mmproj=True)
        case = replace(case, files={"mmproj": recorded(mmproj, weights)})
    shapes.save(case, **{str(index): digest(it.numpy()) for index, it in enumerate(rows)})


def ultravox() -> tuple[dict[str, Any], list[int]]:
    """libmtmd fails unless the width is as uneven as the real one."""
    layer = biased("ln1", 40) | biased("ln2", 40) | biased("ffn_up", 64, 40) | biased("ffn_down", 40, 64)
    layer |= biased("attn_q", 40, 40) | plain("attn_k", 40, 40) | biased("attn_v", 40, 40) | biased("attn_out", 40, 40)
    own = numbered("a.blk", 2, layer) | plain("a.position_embd", 1500, 40) | biased("a.post_ln", 40)
    own |= plain("a.conv1d.1", 40, 80, 3) | plain("a.conv1d.2", 40, 40, 3)
    own |= {"a.conv1d.1.bias": [40, 1], "a.conv1d.2.bias": [40, 1]}
    own |= plain("mm.a.norm_pre", 320) | plain("mm.a.mlp.1", 96, 320) | plain("mm.a.norm_mid", 48)
    own |= plain("mm.a.mlp.2", 64, 48)
    metadata = shapes.clip_metadata("audio", "ultravox", (40, 64), 2, 2) | {"clip.audio.feed_forward_length": 64}
    metadata |= {"clip.audio.num_mel_bins": 80, "clip.audio.projector.stack_factor": 8}
    return shapes.file(metadata, own, lambda name: re.search("conv.*weight", name)), [20000, 500000]


def lfm2a() -> tuple[dict[str, Any], list[int]]:
    """libmtmd takes its width to be 512."""
    layer = plain("linear_pos", 512, 512) | {"pos_bias_u": [8, 64], "pos_bias_v": [8, 64]}
    for name in ["ln1", "ln2", "ffn_norm", "ffn_norm_1", "norm_conv", "conv_norm"]:
        layer |= biased(name, 512)
    for name in ["attn_q", "attn_k", "attn_v", "attn_out", "conv_pw2"]:
        layer |= biased(name, 512, 512)
    for half in ["", "_1"]:
        layer |= biased(f"ffn_up{half}", 32, 512) | biased(f"ffn_down{half}", 512, 32)
    own = numbered("a.blk", 2, layer | biased("conv_pw1", 1024, 512) | biased("conv_dw", 512, 9))
    for index in [0, 2, 3, 5, 6]:
        own |= plain(f"a.conv1d.{index}", *([8, 8, 1, 1] if index in (3, 6) else [8, 1, 3, 3]))
        own[f"a.conv1d.{index}.bias"] = [8, 1, 1]
    own |= biased("a.pre_encode.out", 512, 128) | biased("mm.a.mlp.0", 512) | biased("mm.a.mlp.1", 48, 512)
    own |= biased("mm.a.mlp.3", 64, 48) | plain("a.position_embd", 2000, 64)
    metadata = shapes.clip_metadata("audio", "lfm2a", (512, 64), 8, 2) | {"clip.audio.num_mel_bins": 128}
    return shapes.file(metadata, own), [4100, 51200]


def make_with_libmtmd(name: str, folder: Path) -> None:
    mmproj, lengths = {"ultravox": ultravox, "lfm2a": lfm2a}[name]()
    hold_to_libmtmd(name, mmproj, {"lengths": lengths}, folder)


def hold_to_libmtmd(name: str, mmproj: dict[str, Any], given: Any, folder: Path) -> None:
    text = numbered("blk", 1, shapes.gated_layer(64, 64, 64, "attn_output attn_norm ffn_norm"))
    text |= plain("token_embd", 320, 64) | plain("output_norm", 64)
    metadata = shapes.decoder_metadata("llama", 64, 4, 1) | {"llama.attention.layer_norm_rms_epsilon": 1e-5}
    case = shapes.gguf_case(name, {"model": shapes.file(metadata, text), "mmproj": mmproj}, [], given)
    pair, lengths = Pair(case.write_gguf(folder)), given["lengths"]
    shapes.save(case, **{str(index): digest(pair.encode(babble(length))) for index, length in enumerate(lengths)})


MAKERS = dict.fromkeys(CHAT, make_chat) | dict.fromkeys(["parakeet", "nemotron"], make_parakeet)
MAKERS |= dict.fromkeys(["ultravox", "lfm2a"], make_with_libmtmd)

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[2:] or MAKERS:
        print(name)
        with tempfile.TemporaryDirectory() as folder:
            MAKERS[name](name, Path(folder))
