"""Writes the rarer audio encoders of fixtures/audio/. It runs as make_audio.py does."""

import json
import re
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.numpy import load_file
from torch.nn.functional import layer_norm, linear, silu
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from full import audio_shapes as shapes
from full import vision_configs
from full.audio_shapes import biased, numbered, plain
from full.converter import convert, recorded
from full.make_audio import QWEN2_MARKS, TOWER, VOXTRAL, chat_config, checkpoint, hold_to_libmtmd
from full.make_families import load
from full.recording import continued
from full.vision_configs import FIRST_MARK, TEXT
from support.audio import Case
from support.derivations import DERIVATIONS
from support.families import family
from support.llama import Config, Weights
from support.recorded import digest
from support.safetensors_model import write_safetensors
from support.sound import RATE, babble
from support.vision import picture
from support.vocabulary import tiny_tokenizer

QWEN2 = TEXT | {"model_type": "qwen2"}
FLAMINGO = VOXTRAL | {"model_type": "audioflamingo3_encoder", "num_mel_bins": 128}
SOUND = {"audio_token": "<sound>", "audio_bos_token": "<|sound_bos|>", "audio_eos_token": "<|sound_eos|>"}
GLM_MARKS = dict(zip(SOUND, ["<|pad|>", "<|begin_of_audio|>", "<|end_of_audio|>"], strict=True))
CONFORMER = {"hidden_dim": 32, "num_heads": 2, "dim_head": 16, "num_layers": 4, "output_dim": 12, "input_dim": 160}
CONFORMER |= {"feedforward_mult": 2, "context_size": 50, "max_pos_emb": 64, "conv_kernel_size": 15}
QFORMER = {"hidden_size": 48, "encoder_hidden_size": 32, "num_attention_heads": 3, "intermediate_size": 64}
QFORMER |= {"num_hidden_layers": 2, "cross_attention_frequency": 1}
GRANITE_CLASS = {"architectures": ["GraniteForCausalLM"]}
GRANITE = chat_config(
    "granite_speech", TEXT | {"model_type": "granite", "attention_multiplier": 0.25} | GRANITE_CLASS, {}
)
GRANITE |= {"encoder_config": CONFORMER, "projector_config": QFORMER | {"model_type": "blip_2_qformer"}}
GRANITE |= {"has_lora_adapter": False, "window_size": 15, "downsample_rate": 5}
del GRANITE["audio_config"]

# As in make_audio.py.
CHAT: dict[str, tuple[str, Config, dict[str, str], str, list[int]]] = {
    "audioflamingo": (
        "AudioFlamingo3",
        chat_config("audioflamingo3", QWEN2, FLAMINGO),
        SOUND,
        "<sound>",
        [9001, 490000],
    ),
    "musicflamingo": ("MusicFlamingo", chat_config("musicflamingo", QWEN2, FLAMINGO), SOUND, "<sound>", [9001, 490000]),
    "glma": (
        "GlmAsr",
        chat_config("glmasr", TEXT | {"model_type": "llama"}, FLAMINGO | {"model_type": "glmasr_encoder"}),
        GLM_MARKS,
        "".join(GLM_MARKS[f"audio_{it}token"] for it in ["bos_", "", "eos_"]),
        [9001, 490000],
    ),
    "granite_speech": ("GraniteSpeech", GRANITE, {"audio_token": "<|audio|>"}, "<|audio|>", [4100, 70123]),
}


def tokenizer(case: Case, roles: dict[str, str]) -> Any:
    options = {"pad_token": "<|endoftext|>", "extra_special_tokens": roles}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=case.tokenizer(), **options)


def listen(case: Case, model: Any, process: Any) -> tuple[Case, dict[str, Any]]:
    arrays, seen = {}, {}
    model.get_decoder().register_forward_pre_hook(lambda _, __, inputs: seen.update(inputs), with_kwargs=True)
    for index, length in enumerate(case.given["lengths"]):
        inputs = process(text=[case.given["prompt"]], audio=[babble(length)], return_tensors="pt")
        continuation, logits = continued(model, inputs)
        is_sound = inputs["input_ids"][0] == model.config.audio_token_id
        arrays[str(index)] = digest(seen["inputs_embeds"][0, : len(is_sound)][is_sound].numpy())
    made = {"tokens": inputs["input_ids"][0].tolist(), "continuation": continuation}
    return replace(case, made=made), arrays | {"logits": digest(logits)}


def original_glm(case: Case, folder: Path) -> Path:
    """The converter takes GLM-ASR as it was first published, where RoPE's pairs are neighbours."""
    renames = {
        r"^(model\.)?audio_tower.norm": "audio_encoder.layer_norm",
        r"^(model\.)?audio_tower": "audio_encoder.whisper",
    }
    renames |= {
        r".*projector.linear_1": "audio_encoder.adapting.0",
        r".*projector.linear_2": "audio_encoder.adapting.2",
    }
    renames |= {"(whisper.*)input_layernorm": r"\1self_attn_layer_norm", "(whisper.*)mlp.": r"\1"}
    renames |= {"(whisper.*)post_attention_layernorm": r"\1final_layer_norm", "(whisper.*)o_proj": r"\1out_proj"}
    renames |= {r"(model\.)?language_model\.(model\.)?": "model.", "model.lm_head": "lm_head"}
    weights = {}
    for name, weight in case.weights().items():
        for old, new in renames.items():
            name = re.sub(old, new, name, count=1)
        is_rotated = re.search("whisper.*[qk]_proj", name)
        weights[name] = DERIVATIONS["pairs in half of heads of 16"](weight) if is_rotated else weight
    text = case.config["text_config"] | {"architectures": ["LlamaForCausalLM"]}
    config = {"architectures": ["GlmasrModel"], "lm_config": text, "whisper_config": TOWER, "merge_factor": 4}
    return write_safetensors(folder, config | {"auto_map": {}}, weights)


def make_chat(name: str, folder: Path) -> None:
    model_name, config, roles, marked, lengths = CHAT[name]
    kind = getattr(transformers, f"{model_name}ForConditionalGeneration")
    given = {"lengths": lengths, "prompt": f"the user {marked} asks what is the"}
    case, model = checkpoint(name, kind, config, list(roles.values()), given, folder)
    is_granite = name == "granite_speech"
    extractor = (
        transformers.GraniteSpeechFeatureExtractor() if is_granite else transformers.WhisperFeatureExtractor(128)
    )
    case, arrays = listen(
        case, model, getattr(transformers, f"{model_name}Processor")(extractor, tokenizer(case, roles))
    )
    # The converter does not know Music Flamingo.
    if name != "musicflamingo":
        source = original_glm(case, folder / "original") if name == "glma" else folder / "source"
        files = {file: recorded(convert(source, file == "mmproj"), case.weights()) for file in ["model", "mmproj"]}
        case = replace(case, files=files)
    shapes.save(case, **arrays)


def make_omni(name: str, folder: Path) -> None:
    """Its prompt's image is held here too, since make_vision.py has no sound."""
    roles = QWEN2_MARKS | {"image_token": "<|IMAGE|>", "video_token": "<|VIDEO|>"}
    roles |= {"vision_bos_token": "<|vision_bos|>", "vision_eos_token": "<|vision_eos|>"}
    ids = ["audio_token_index", "audio_start_token_id", "audio_end_token_id", "image_token_index", "video_token_index"]
    seeing = vision_configs.RECIPES["qwen25vl"]
    text = vision_configs.QWEN2_TEXT | {"model_type": "qwen2_5_omni_text"}
    text["rope_scaling"] = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    thinker: Config = {key: FIRST_MARK + at for at, key in enumerate([*ids, "vision_start_token_id"])}
    thinker |= {"text_config": text, "audio_config": TOWER | {"output_dim": 64}, "tie_word_embeddings": False}
    thinker |= {"vision_config": seeing.config["vision_config"], "model_type": "qwen2_5_omni_thinker"}
    kind = transformers.Qwen2_5OmniThinkerForConditionalGeneration
    kind(transformers.Qwen2_5OmniThinkerConfig(**json.loads(json.dumps(thinker)))).save_pretrained(folder)
    saved = sorted(load_file(folder / "model.safetensors").items())
    config = {"model_type": "qwen2_5_omni", "architectures": ["Qwen2_5OmniModel"], "thinker_config": thinker}
    given = {"lengths": [9001, 170123], "prompt": "the user <|audio_bos|><|AUDIO|><|audio_eos|> asks what is the"}
    given |= {"image": [130, 171], "both": f"<|vision_bos|><|IMAGE|><|vision_eos|>{given['prompt']}"}
    published = {"thinker." + key.removeprefix("thinker."): list(it.shape) for key, it in saved}
    case = Case(name, config, seeing.images, list(roles.values()), published, {}, given, None)
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, report = kind.from_pretrained(case.write(folder / "source"), **options)
    assert not any(report.values()), report
    processor = transformers.Qwen2_5OmniProcessor(
        transformers.Qwen2VLImageProcessorPil(**seeing.images),
        transformers.Qwen2VLVideoProcessor(),
        transformers.WhisperFeatureExtractor(128, chunk_length=300),
        tokenizer(case, roles),
    )
    case, arrays = listen(case, model, processor)
    both = processor(text=[given["both"]], audio=[babble(9001)], images=[picture(130, 171)], return_tensors="pt")
    # The converter makes up a table of sinusoids, which lanecast computes.
    files = {
        it: recorded(convert(folder / "source", it == "mmproj"), case.weights(), "a.position_embd.weight")
        for it in ["model", "mmproj"]
    }
    shapes.save(replace(case, files=files), both=digest(continued(model, both)[1]), **arrays)


def meralion_rows(encoder: Any, weights: Weights, length: int) -> Any:
    """The original's own code is not in transformers. libmtmd has its norm after the stacking, and not before."""

    def pair(name: str) -> list[Any]:
        return [torch.tensor(weights[f"{name}.{part}"]) for part in ["weight", "bias"]]

    def adapt(name: str, x: Any) -> Any:
        return linear(x, *pair(f"speech_audio_adapter.{name}"))

    features = transformers.WhisperFeatureExtractor(128)(babble(length), sampling_rate=RATE, return_tensors="pt")
    x = layer_norm(encoder(features.input_features).last_hidden_state[0], [32], *pair("ln_speech"))
    x = silu(adapt("mlp_adapter.0", x.reshape(-1, 15 * 32)))
    return adapt("out_proj", silu(adapt("gate_proj", x)) * adapt("pool_proj", x)).numpy()


def make_meralion(name: str, folder: Path) -> None:
    encoder: Any = WhisperEncoder(transformers.WhisperConfig(**TOWER))
    encoder.eval()
    own = {f"speech_encoder.{key}": list(it.shape) for key, it in encoder.state_dict().items()} | biased(
        "ln_speech", 32
    )
    for part, shape in {
        "mlp_adapter.0": [48, 480],
        "gate_proj": [48, 48],
        "pool_proj": [48, 48],
        "out_proj": [64, 48],
    }.items():
        own |= biased(f"speech_audio_adapter.{part}", *shape)
    config = {"architectures": ["MERaLiON2ForConditionalGeneration"], "speech_config": TOWER, "auto_map": {}}
    case = Case(name, config | {"text_config": {"hidden_size": 64}}, {}, [], own, {}, {"lengths": [20000]}, None)
    weights = case.weights()
    encoder.load_state_dict({key: torch.tensor(weights[f"speech_encoder.{key}"]) for key in encoder.state_dict()})
    files = {"mmproj": recorded(convert(case.write(folder), mmproj=True), weights)}
    rows, text = meralion_rows(encoder, weights, 20000), family("gemma2")
    # Its Gemma 2 scaled all of its inputs. Today's scales only the tokens' own embeddings.
    decoder = load(text, folder / "decoder")
    words = decoder.get_input_embeddings()(torch.tensor(tiny_tokenizer().encode(" is").ids))
    logits = decoder(inputs_embeds=torch.cat([torch.tensor(rows) * 64**0.5, words])[None]).logits[0, -1:].numpy()
    shapes.save(replace(case, files=files), logits=digest(logits), **{"0": digest(rows)})


def make_mimo(name: str, folder: Path) -> None:
    layer = biased("ln1", 32) | biased("ln2", 32) | biased("ffn_up", 64, 32) | biased("ffn_down", 32, 64)
    layer |= biased("attn_q", 32, 32) | plain("attn_k", 32, 32) | biased("attn_v", 32, 32) | biased("attn_out", 32, 32)
    own = numbered("a.blk", 4, layer) | biased("a.post_ln", 32) | biased("a.downsample.norm", 32)
    own |= plain("a.conv1d.1", 32, 128, 3) | plain("a.conv1d.2", 32, 32, 3) | plain("a.downsample.conv", 32, 32, 2)
    own |= {"a.conv1d.1.bias": [32, 1], "a.conv1d.2.bias": [32, 1]}
    own |= plain("a.rvq.codebook", 3, 24, 32) | plain("mm.a.code_embd", 3, 28, 32) | plain("mm.a.local_norm", 32)
    local = shapes.gated_layer(32, 32, 32, "attn_out ln1 ln2") | {f"attn_{it}.bias": [32] for it in "qkv"}
    own |= numbered("mm.a.local_blk", 2, local) | plain("mm.a.mlp.1", 48, 128) | plain("mm.a.mlp.2", 64, 48)
    keys = {"num_mel_bins": 128, "feed_forward_length": 64, "window_size": 6, "wa_pattern_mode": [0, -1, 0, -1]}
    keys |= {"rvq.num_quantizers": 3, "rvq.codebook_size": [24, 16, 8], "local_block_count": 2, "local_group_size": 4}
    metadata = shapes.clip_metadata("audio", "mimo_audio", (32, 64), 2, 4)
    metadata |= {f"clip.audio.{key}": it for key, it in keys.items()}
    mmproj = shapes.file(metadata, own, lambda it: re.search("conv.*weight", it))
    # libmtmd takes the long skip before this block, and the original after it.
    for part in ["weight", "bias"]:
        mmproj["tensors"][f"a.blk.2.ffn_down.{part}"][2:] = [[0.0]]
    # At these lengths no code is so near a tie that libmtmd's rounding to f16 decides it.
    hold_to_libmtmd(name, mmproj, {"lengths": [4400, 43340], "rate": 24000}, folder)


MAKERS = dict.fromkeys(CHAT, make_chat) | {"qwen25o": make_omni, "meralion": make_meralion, "mimo_audio": make_mimo}

if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[2:] or MAKERS:
        print(name)
        with tempfile.TemporaryDirectory() as folder:
            MAKERS[name](name, Path(folder))
