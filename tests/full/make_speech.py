"""Writes the speech synthesizers of fixtures/audio/: Qwen3-TTS with libmtmd, and Pocket TTS with transformers.

Run from tests/, with full/requirements.txt installed: python -m full.make_speech LLAMA_CPP [CASE...]
LLAMA_CPP is as for make_vision.py.
"""

import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers

from full import audio_shapes as shapes
from full.audio_shapes import Shapes, biased, gated_layer, numbered, plain
from full.libmtmd import Pair
from support.audio import Case, sound_digest
from support.gguf_model import swap_rows
from support.recorded import digest, whole_error
from support.sound import babble

ENTRIES, CODES = 24, 16
TEXT_MARKS = ["<tts_pad>", "<tts_text_bos>", "<tts_text_eod>"]
CODEC_MARKS = ["pad", "bos", "eos_token", "think", "think_bos", "think_eos", "language_english", "language_german"]
FIRST_CODE = 302 + len(TEXT_MARKS)


def ecapa() -> Shapes:
    block = biased("conv_pw1", 16, 16, 1) | biased("conv_pw2", 16, 16, 1)
    block |= biased("se_conv1", 4, 16, 1) | biased("se_conv2", 16, 4, 1)
    block |= {f"res2.{name}": shape for at in range(7) for name, shape in biased(str(at), 2, 2, 3).items()}
    own = biased("a.conv1d.0", 16, 128, 5) | numbered("a.blk", 3, block, first=1) | biased("a.conv_out", 48, 48, 1)
    return own | biased("a.asp_tdnn", 8, 144, 1) | biased("a.asp_attn", 48, 8, 1) | biased("mm.a.fc", 64, 96, 1)


def snake(name: str, channels: int) -> Shapes:
    return {f"{name}.alpha": [channels], f"{name}.beta": [channels]}


def upsampling(name: str, inputs: int, outputs: int, taps: int) -> Shapes:
    return {f"{name}.weight": [inputs, outputs, taps], f"{name}.bias": [outputs]}


def qwen_vocoder() -> Shapes:
    own = plain("quant.first.codebook", ENTRIES, 8) | plain("quant.rest.codebook", CODES - 1, ENTRIES, 8)
    for part in ["first", "rest"]:
        own |= plain(f"quant.{part}.in_proj", 8, 12) | plain(f"quant.{part}.out_proj", 12, 8)
    own |= biased("pre_conv", 16, 12, 3) | biased("tfm.in_proj", 32, 16) | biased("tfm.out_proj", 16, 32)
    layer = gated_layer(32, 64, 64, "attn_out ln1 ln2") | plain("ls1", 32) | plain("ls2", 32)
    own |= numbered("tfm.blk", 8, layer) | plain("tfm.output_norm", 32)
    block = upsampling("conv", 16, 16, 2) | biased("dwconv", 16, 1, 7) | biased("norm", 16) | {"gamma": [16]}
    own |= numbered("up.blk", 2, block | biased("pw1", 32, 16) | biased("pw2", 16, 32)) | biased("dac.entry", 12, 16, 7)
    for at, (inputs, outputs, stride) in enumerate([(12, 10, 4), (10, 8, 3), (8, 6, 2), (6, 4, 2)]):
        unit = snake("act1", outputs) | snake("act2", outputs)
        unit |= biased("conv1", outputs, outputs, 7) | biased("conv2", outputs, outputs, 1)
        block = snake("snake", inputs) | upsampling("conv", inputs, outputs, 2 * stride) | numbered("res", 3, unit)
        own |= numbered("dac.blk", 1, block, first=at)
    own |= snake("dac.post_snake", 4) | biased("dac.post_conv", 1, 4, 7)
    return {f"a.gen.wav.{name}": shape for name, shape in own.items()}


def describe(frames: int, sound: Any) -> None:
    print(f"  {frames} frames, with a deviation of {sound.std():.2} and {np.mean(abs(sound) == 1):.1%} clipped")


def make_qwen(folder: Path) -> None:
    """llama.cpp takes the codec's vocabulary to be 3,072, and the word "assistant" to be one token."""
    codec = [f"<|codec_{it}|>" for it in [*range(ENTRIES), *CODEC_MARKS, *range(ENTRIES + len(CODEC_MARKS), 3072)]]
    head_norms = plain("attn_q_norm", 16) | plain("attn_k_norm", 16)
    text = numbered("blk", 2, gated_layer(64, 64, 32, "attn_output attn_norm ffn_norm") | head_norms)
    text |= plain("token_embd", FIRST_CODE + 3072, 64) | plain("output_norm", 64) | plain("output", 3072, 64)
    keys = {"attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 500.0}
    keys |= {"rope.dimension_sections": [4, 2, 2, 0]}  # type: ignore[dict-item]
    model = shapes.decoder_metadata("qwen3tts", 64, 4, 2) | {f"qwen3tts.{key}": it for key, it in keys.items()}

    code = numbered("blk", 2, gated_layer(48, 64, 32, "attn_out ln1 ln2") | head_norms) | biased("proj_in", 48, 64)
    code |= plain("embd", CODES - 1, ENTRIES, 64) | plain("head", CODES - 1, ENTRIES, 48)
    code |= plain("out_embd", 3072, 64) | plain("output_norm", 48)
    sound = ecapa() | {f"a.gen.code.{name}": shape for name, shape in code.items()} | qwen_vocoder()
    clip = shapes.clip_metadata("audio", "qwen3tts_spkenc", (48, 64), 1, 3) | {"clip.audio.num_mel_bins": 128}
    clip |= shapes.clip_metadata("gen.audio", "qwen3tts_gen", (48, 64), 4, 2)
    clip |= {"clip.gen.audio.attention.head_count_kv": 2}
    halves = re.compile(r"wav.*(pre_conv|entry|post_conv|dwconv|conv[12])\.weight").search
    files = {"model": shapes.file(model, text), "mmproj": shapes.file(clip, sound, halves)}

    end = FIRST_CODE + ENTRIES + CODEC_MARKS.index("eos_token")
    given: list[Any] = [
        {"text": "the user asks what is the capital", "voice": 30000, "language": "de", "max_frames": 90},
        {"text": "France answers", "voice": None, "language": "en", "max_frames": 200},
    ]
    case = shapes.gguf_case("qwen3tts", files, TEXT_MARKS + codec[: ENTRIES + len(CODEC_MARKS)], given, end=end)
    case = replace(case, config=case.config | {"vocabulary": FIRST_CODE + 3072, "words": ["assistant"]})
    pair, arrays, frames = Pair(case.write_gguf(folder)), {}, []
    for index, it in enumerate(given):
        voice, allowed = it["voice"] and babble(it["voice"]), [*range(FIRST_CODE, FIRST_CODE + ENTRIES), end]
        samples = pair.speak(it["text"], voice, it["language"], it["max_frames"], allowed)
        arrays[str(index)] = sound_digest(samples)
        frames.append(len(samples) // 192)
        describe(frames[-1], samples)
    arrays |= {f"voice{length}": digest(pair.encode(babble(length))) for length in [4000, 30000]}
    shapes.save(replace(case, made=frames), **arrays)


MIMI_LAYER = {"input_layernorm": "ln1", "post_attention_layernorm": "ln2", "self_attn.o_proj": "attn_out"}
TALKER_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
}

# From transformers' names to those that the converter gives, in order.
POCKET_NAMES: dict[str, Any] = {
    rf"^(model\.layers.*){old}": rf"\1{new}" for old, new in TALKER_LAYER.items()
} | MIMI_LAYER
POCKET_NAMES |= {
    r"self_attn\.(.)_proj": r"attn_\1",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "self_attn_layer_scale.scale": "ls1.weight",
    "mlp_layer_scale.scale": "ls2.weight",
    "model.layers": "blk",
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.audio_prompt_proj": "a.speaker_proj",
    "model.audio_latent_proj": "a.gen.input_linear",
    "^latent_(mean|std)": r"a.gen.emb_\1",
    "eos_head": "a.gen.out_eos",
    r"timestep_embeddings\.(.)\.norm\.weight": r"time.\1.norm",
    "timestep_embeddings": "time",
    "flow_head.layers": "flow_head.blk",
    "flow_head": "a.gen.flow",
    "cond_proj": "cond_embd",
    "final_layer": "final",
    "adaln_proj": "ada",
    "fc1": "up",
    "fc2": "down",
    "encoder.encoder_transformer.layers": "a.blk",
    "decoder.decoder_transformer.layers": "a.gen.wav.tfm.blk",
    "encoder.downsample": "a.downsample",
    "decoder.upsample.conv": "a.gen.wav.upsample",
    "^latent_proj": "a.gen.wav.quant_out",
    "encoder.encoder_seanet": "a.seanet",
    "decoder.decoder_seanet": "a.gen.wav.seanet",
    r"seanet.layers.0.conv": "seanet.conv_in",
    r"seanet.layers.11.conv": "seanet.conv_out",
    r"layers.(\d).block.(\d).conv": lambda it: f"blk.{(int(it[1]) - 1) // 3}.res_conv{(int(it[2]) + 1) // 2}",
    r"layers.(\d).conv": lambda it: f"blk.{(int(it[1]) - 1) // 3}.scale_conv",
}


def gguf_name(name: str) -> str:
    for old, new in POCKET_NAMES.items():
        name = re.sub(old, new, name)
    return name


def noise(seed: int) -> Iterator[float]:
    """What lanecast draws for a seed: wyrand, through Box and Muller's transform."""
    units = []
    while True:
        seed = (seed + 0x2D358DCCAA6C78A5) % 2**64
        high, low = divmod(seed * (seed ^ 0x8BB84B93962EACC9), 2**64)
        units.append((((high ^ low) >> 41) + 0.5) / 2**23)
        if len(units) == 2:
            yield (-2 * np.log(units.pop(0))) ** 0.5 * np.cos(2 * np.pi * units.pop())


def pocket_models() -> tuple[Any, Any]:
    layers: Any = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    layers |= {"latent_dim": 8, "attn_implementation": "eager"}
    flow = {"condition_dim": 64, "hidden_size": 24, "num_hidden_layers": 2, "latent_dim": 8}
    ids = {"audio_prompt_bos_token_id": 301, "audio_bos_token_id": 302, "audio_prompt_token_id": 303}
    ids |= {"audio_latent_token_id": 304}
    talker = transformers.PocketTTSConfig(vocab_size=320, flow_head_config=flow, **layers, **ids)
    codec = transformers.PocketTTSAudioTokenizerConfig(
        upsample_groups=64, num_filters=4, num_key_value_heads=2, **layers
    )
    return transformers.PocketTTSForConditionalGeneration(talker), transformers.PocketTTSAudioTokenizerModel(codec)


def pocket_case(models: tuple[Any, Any], given: Any) -> Case:
    """Gives `models` its weights."""
    unused = re.compile("loss_weighting|num_updates|bos_latent").search
    state = {name: it for model in models for name, it in model.state_dict().items() if not unused(name)}
    every = {
        gguf_name(name): list(it.shape)[: 2 if "quant_out" in gguf_name(name) else 3] for name, it in state.items()
    }
    sound = {name: shape for name, shape in every.items() if name.startswith("a.")}
    model = shapes.decoder_metadata("pockettts", 64, 2, 2) | {"pockettts.attention.layer_norm_epsilon": 1e-5}
    clip = shapes.clip_metadata("audio", "pockettts_spkenc", (64, 64), 2, 2) | {"clip.audio.num_mel_bins": 1}
    clip |= shapes.clip_metadata("gen.audio", "pockettts_gen", (64, 64), 2, 2)
    files = {"model": shapes.file(model, {name: shape for name, shape in every.items() if name not in sound})}
    files["mmproj"] = shapes.file(clip, sound, re.compile(r"(seanet|sample).*weight").search)
    case = shapes.gguf_case("pockettts", files, ["<|bos_before_voice|>", "<|audio_bos|>"], given)
    weights = case.weights()
    for name, tensor in state.items():
        weight = weights[gguf_name(name)]
        # transformers turns halves, and the original model neighbours.
        weight = swap_rows(weight, (16, 2)) if re.search("[qk]_proj", name) else weight
        tensor.copy_(torch.tensor(weight).reshape(tensor.shape))
    return case


def make_pocket(folder: Path) -> None:
    # The texts are as the model's own preparation would leave them.
    given = [
        {"text": "The user asks what is the capital.", "voice": 40000, "seed": 5, "temperature": 0.7},
        {"text": "France answers.", "voice": 5000, "seed": 1, "temperature": 0.3},
    ]
    talker, codec = models = pocket_models()
    arrays: dict[str, Any] = {}
    case, frames = pocket_case(models, given), []
    talker.eval(), codec.eval()
    # The converter has folded the first latent into the table.
    project, start = talker.model.embed_audio_latents, talker.model.embed_tokens.weight[302]
    talker.model.embed_audio_latents = lambda latents: start if latents.ndim == 1 else project(latents)
    pair = Pair(case.write_gguf(folder))
    for index, it in enumerate(given):
        samples, text, draws = babble(it["voice"]), str(it["text"]), noise(it["seed"])  # type: ignore[arg-type]
        latents = codec.encode(torch.tensor(np.pad(samples, (0, -len(samples) % 1920)))[None, None]).latents
        rows = talker.model.audio_prompt_proj(latents[0]).numpy()
        assert whole_error(pair.encode(samples), rows) < 5e-3, "libmtmd reads the file in another way"
        ids = torch.tensor([[301, *[303] * len(rows), *case.tokenizer().encode(text).ids, 302]])
        options = {"frames_after_eos": 4 if len(text.split()) < 5 else 2, "temperature": it["temperature"]}
        with patch("torch.randn", lambda *_, own=draws, **__: torch.tensor([[next(own) for _ in range(8)]]).float()):
            [made] = talker.generate(ids, audio_prompt_latents=latents, do_sample=True, **options)
        sound = codec.decode(made[None]).audio_values.ravel().clamp(-1, 1).numpy()
        arrays |= {str(index): sound_digest(sound), f"voice{it['voice']}": rows}
        frames.append(len(made))
        describe(frames[-1], sound)
    shapes.save(replace(case, made=frames), **{key: digest(it) if it.ndim == 2 else it for key, it in arrays.items()})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    MAKERS = {"qwen3tts": make_qwen, "pockettts": make_pocket}
    for name in sys.argv[2:] or MAKERS:
        print(name)
        with tempfile.TemporaryDirectory() as folder:
            MAKERS[name](Path(folder))
