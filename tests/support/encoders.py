"""Tiny random embedding models, as sentence-transformers saves them and as llama.cpp's converter writes them."""

import json
import string
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from support.families import family, random_tensor
from support.gguf_model import finish
from support.llama import Config, Weights
from support.vocabulary import tiny_tokenizer

FIXTURE = Path(__file__).parents[1] / "fixtures/embeddings.npz"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A lane is one of the threads that a GPU runs in step.",
    "Cats sleep.",
    "",
    "Naïve CAFÉS in 北京 don't charge $3.50 🙂",
    " ".join(f"Step {n} follows step {n - 1}." for n in range(1, 16)),
]
# The tiny vocabulary spells most words by the letter. The last text has the padding token in it.
TEXTS = ["The cat.", "", "A lane is one of the threads that a GPU runs in step, café!", "the end " * 12, "a [PAD] b"]

WIDTH, INNER, CONTEXT = 32, 96, 70
SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
PIECES = [*SPECIAL, "the", "##ing", *string.ascii_lowercase, *(f"##{it}" for it in string.ascii_lowercase), *".,"]
SIZES = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": 2, "num_attention_heads": 4}
COMMON = {"vocab_size": len(PIECES), "pad_token_id": 1, "max_position_embeddings": CONTEXT}
ROBERTA = COMMON | SIZES | {"max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1, "layer_norm_eps": 0.01}
CONFIGS: dict[str, Config] = {
    "bert": COMMON | SIZES | {"model_type": "bert", "layer_norm_eps": 0.02},
    # As the first checkpoints have it: under a head, and with other names for the norms' weights.
    "bert-old": COMMON | SIZES | {"model_type": "bert", "hidden_act": "relu"},
    "roberta": ROBERTA | {"model_type": "roberta", "hidden_act": "gelu_new"},
    "xlm-roberta": ROBERTA | {"model_type": "xlm-roberta"},
    "camembert": ROBERTA | {"model_type": "camembert", "hidden_act": "silu"},
    "distilbert": COMMON | {"model_type": "distilbert", "dim": WIDTH, "hidden_dim": INNER, "n_layers": 2, "n_heads": 4},
}
POOLINGS = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens", "lasttoken": "lasttoken"}
PROMPTED = {"prompts": {"query": "Query: "}, "default_prompt_name": "query"}


def word_piece_tokenizer(lowercase: bool = True) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece({piece: id for id, piece in enumerate(PIECES)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def weights(case: str) -> Weights:
    config, norm, square = CONFIGS[case], [WIDTH], [WIDTH, WIDTH]
    tables = {"word": len(PIECES), "position": config["max_position_embeddings"]}
    if case == "distilbert":
        layer, parts = "transformer.layer", {f"attention.{it}_lin": square for it in ("q", "k", "v", "out")}
        parts |= {"sa_layer_norm": norm, "ffn.lin1": [INNER, WIDTH], "ffn.lin2": [WIDTH, INNER]}
        parts |= {"output_layer_norm": norm}
    else:
        tables["token_type"] = config.get("type_vocab_size", 2)
        layer, parts = "encoder.layer", {f"attention.self.{it}": square for it in ("query", "key", "value")}
        parts |= {"attention.output.dense": square, "attention.output.LayerNorm": norm}
        parts |= {"intermediate.dense": [INNER, WIDTH], "output.dense": [WIDTH, INNER], "output.LayerNorm": norm}
    modules = {f"{layer}.{index}.{name}": shape for index in range(2) for name, shape in parts.items()}
    shapes = {f"embeddings.{name}_embeddings.weight": [rows, WIDTH] for name, rows in tables.items()}
    for name, shape in (modules | {"embeddings.LayerNorm": norm}).items():
        gain, bias = ("gamma", "beta") if case == "bert-old" and shape == norm else ("weight", "bias")
        shapes |= {f"{name}.{gain}": shape, f"{name}.{bias}": shape[:1]}
    root = "bert." if case == "bert-old" else ""
    return {root + name: random_tensor(case, name, shape).astype(np.float32) for name, shape in shapes.items()}


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder: Path, pooling: str, *after: str) -> None:
    paths = {"Transformer": ""} | {kind: f"{index}_{kind}" for index, kind in enumerate(["Pooling", *after], 1)}
    modules = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()
    ]
    write_json(folder / "modules.json", modules)
    flags = {f"pooling_mode_{flag}": mode == pooling for mode, flag in POOLINGS.items()}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": WIDTH} | flags)


def write_checkpoint(folder: Path, config: Config, tensors: Weights, tokenizer: Tokenizer, pad: str) -> None:
    write_json(folder / "config.json", config)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": pad})
    tokenizer.save(str(folder / "tokenizer.json"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_encoder(folder: Path, case: str = "bert", pooling: str = "mean", *after: str) -> Path:
    """`after` are the modules that follow the pooling."""
    write_checkpoint(folder, CONFIGS[case], weights(case), word_piece_tokenizer(), "[PAD]")
    write_modules(folder, pooling, *after)
    return folder


def write_prompted(folder: Path) -> Path:
    """Its settings, and not its tokenizer, put the text in lower case."""
    write_encoder(folder)
    word_piece_tokenizer(lowercase=False).save(str(folder / "tokenizer.json"))
    write_json(folder / "sentence_bert_config.json", {"do_lower_case": True})
    write_json(folder / "config_sentence_transformers.json", PROMPTED)
    return folder


def write_truncated(folder: Path) -> Path:
    write_encoder(folder, "bert", "mean", "Normalize")
    write_json(folder / "config_sentence_transformers.json", {"truncate_dim": 8})
    return folder


def write_qwen3_embedder(folder: Path) -> Path:
    """As Qwen3-Embedding is published: with no output layer or prefix, and an end token after each text."""
    qwen3, tokenizer, end = family("qwen3"), tiny_tokenizer(), "<|im_end|>"
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, 2)])
    tensors = {name.removeprefix("model."): it for name, it in qwen3.weights().items() if "lm_head" not in name}
    write_checkpoint(folder, qwen3.config, tensors, tokenizer, end)
    write_modules(folder, "lasttoken", "Normalize")
    return folder


def add_word_piece_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    special = tokenizer.get_added_tokens_decoder()
    pieces = {id: str(tokenizer.id_to_token(id)) for id in range(tokenizer.get_vocab_size())}
    writer.add_tokenizer_model("bert")
    writer.add_token_list([it if id in special else f"▁{it}".removeprefix("▁##") for id, it in pieces.items()])
    writer.add_token_types([gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in pieces])


def write_encoder_gguf(path: Path, case: str = "bert", pooling: str = "MEAN") -> Path:
    config, writer = CONFIGS[case], gguf.GGUFWriter(path, "bert")
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_block_count(2)
    writer.add_head_count(4)
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType[pooling])
    add_word_piece_vocabulary(writer, word_piece_tokenizer())
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, 2)
    for name, tensor in weights(case).items():
        kept = tensor[-CONTEXT:] if "position" in name else tensor
        writer.add_tensor(str(names.get_name(name, (".weight", ".bias"))), kept)
    finish(writer)
    return path
