"""Tiny random embedding models, as sentence-transformers saves them and as llama.cpp's converter writes them."""

import json
import string
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from support.families import family, has_centred_weight, random_tensor
from support.families_gguf import ARCHITECTURES as GGUF_ARCHITECTURES
from support.gguf_model import finish
from support.llama import Config, Weights
from support.vocabulary import TEMPLATE, tiny_tokenizer

Shapes = dict[str, list[int]]

FIXTURE = Path(__file__).parents[1] / "fixtures/embeddings.npz"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
# The fixture has their vectors of SENTENCES and LONG under these keys.
REAL = {
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "granite": "ibm-granite/granite-embedding-small-english-r2",
    "modernbert": "nomic-ai/modernbert-embed-base",
}
# Longer than a sliding window, than MPNet's last bucket, and than what sentence-transformers gives MiniLM.
LONG = " ".join(f"Step {n} follows step {n - 1}." for n in range(1, 51))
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
MODERNBERT = {"model_type": "modernbert", "num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 8}
MODERNBERT |= {"norm_eps": 0.02} | dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0)
BY_LAYER_TYPE = {
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "default", "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    },
}
# Its published configuration has these beside the keys of transformers, and at first had only these.
NOMIC = {"model_type": "nomic_bert", "n_embd": WIDTH, "n_inner": INNER, "n_layer": 2, "n_head": 4, "n_positions": 8192}
NOMIC |= {
    "max_trained_positions": CONTEXT,
    "layer_norm_epsilon": 0.02,
    "activation_function": "swiglu",
    "causal": False,
}
NOMIC |= {"rotary_emb_base": 100, "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None, "prenorm": False}
GEMMA = {"model_type": "gemma3_text", "use_bidirectional_attention": True, "num_hidden_layers": 3, "sliding_window": 8}
GEMMA |= {"num_key_value_heads": 2, "head_dim": 16, "query_pre_attn_scalar": 16, "rms_norm_eps": 0.02}
CONFIGS: dict[str, Config] = {
    "bert": COMMON | SIZES | {"model_type": "bert", "layer_norm_eps": 0.02},
    # As the first checkpoints have it: under a head, and with other names for the norms' weights.
    "bert-old": COMMON | SIZES | {"model_type": "bert", "hidden_act": "relu"},
    "roberta": ROBERTA | {"model_type": "roberta", "hidden_act": "gelu_new"},
    "xlm-roberta": ROBERTA | {"model_type": "xlm-roberta"},
    "camembert": ROBERTA | {"model_type": "camembert", "hidden_act": "silu"},
    "distilbert": COMMON | {"model_type": "distilbert", "dim": WIDTH, "hidden_dim": INNER, "n_layers": 2, "n_heads": 4},
    "mpnet": ROBERTA | {"model_type": "mpnet"},
    "modernbert": COMMON | SIZES | MODERNBERT | {"global_rope_theta": 500.0, "local_rope_theta": 20.0},
    # As transformers 5 saves it.
    "modernbert-new": COMMON | SIZES | MODERNBERT | {"hidden_activation": "silu", "norm_bias": True} | BY_LAYER_TYPE,
    "nomic": COMMON | SIZES | NOMIC | {"layer_norm_eps": 0.02, "rope_parameters": {"rope_theta": 100.0}},
    "gemma": COMMON | SIZES | GEMMA | BY_LAYER_TYPE,
}
# GGUF's names for those that are not bert.
ARCHITECTURES = {"modernbert": "modern-bert", "nomic": "nomic-bert", "gemma": "gemma-embedding"}
POOLINGS = {"mean": "mean_tokens", "cls": "cls_token", "max": "max_tokens", "lasttoken": "lasttoken"}
PROMPTED = {"prompts": {"query": "Query: "}, "default_prompt_name": "query"}
PROMPTS = {"query": "task: search result | query: ", "document": "title: none | text: ", "other": "and "}
# EmbeddingGemma's two Dense modules, and one as LaBSE has it: the outputs, whether there is a bias, and the activation.
PROJECTIONS = [(64, False, "linear.Identity"), (WIDTH, False, "linear.Identity")]
SQUASHING = [(24, True, "activation.Tanh")]


def word_piece_tokenizer(lowercase: bool = True) -> Tokenizer:
    tokenizer = Tokenizer(models.WordPiece({piece: id for id, piece in enumerate(PIECES)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def bert_shapes(case: str) -> Shapes:
    config, norm, square = CONFIGS[case], [WIDTH], [WIDTH, WIDTH]
    tables = {"word": len(PIECES), "position": config["max_position_embeddings"]}
    layer = "encoder.layer"
    parts = {"intermediate.dense": [INNER, WIDTH], "output.dense": [WIDTH, INNER], "output.LayerNorm": norm}
    shapes = {}
    if case == "distilbert":
        layer, parts = "transformer.layer", {f"attention.{it}_lin": square for it in ("q", "k", "v", "out")}
        parts |= {"sa_layer_norm": norm, "ffn.lin1": [INNER, WIDTH], "ffn.lin2": [WIDTH, INNER]}
        parts |= {"output_layer_norm": norm}
    elif case == "mpnet":
        parts |= {f"attention.attn.{it}": square for it in "qkvo"} | {"attention.LayerNorm": norm}
        shapes["encoder.relative_attention_bias.weight"] = [32, 4]
    else:
        tables["token_type"] = config.get("type_vocab_size", 2)
        parts |= {f"attention.self.{it}": square for it in ("query", "key", "value")}
        parts |= {"attention.output.dense": square, "attention.output.LayerNorm": norm}
    shapes |= {f"embeddings.{name}_embeddings.weight": [rows, WIDTH] for name, rows in tables.items()}
    for name, shape in (in_layers(layer, 2, parts) | {"embeddings.LayerNorm": norm}).items():
        gain, bias = ("gamma", "beta") if case == "bert-old" and shape == norm else ("weight", "bias")
        shapes |= {f"{name}.{gain}": shape, f"{name}.{bias}": shape[:1]}
    return {("bert." if case == "bert-old" else "") + name: shape for name, shape in shapes.items()}


def rotary_shapes(case: str) -> Shapes:
    config, norm, table = CONFIGS[case], [WIDTH], [len(PIECES), WIDTH]
    up, down, qkv = [INNER, WIDTH], [WIDTH, INNER], [3 * WIDTH, WIDTH]
    if case == "nomic":
        parts = {"attn.Wqkv": qkv, "attn.out_proj": [WIDTH, WIDTH], "norm1": norm, "norm2": norm}
        modules = in_layers("encoder.layers", 2, parts | {"mlp.fc11": up, "mlp.fc12": up, "mlp.fc2": down})
        modules |= {"embeddings.word_embeddings": table, "embeddings.token_type_embeddings": [2, WIDTH], "emb_ln": norm}
    elif case == "gemma":
        parts = {f"{it}_layernorm": norm for it in ("input", "post_attention", "pre_feedforward", "post_feedforward")}
        parts |= {"self_attn.q_proj": [64, WIDTH], "self_attn.o_proj": [WIDTH, 64]}
        parts |= {f"self_attn.{it}_proj": [32, WIDTH] for it in "kv"} | {f"self_attn.{it}_norm": [16] for it in "qk"}
        parts |= {"mlp.gate_proj": up, "mlp.up_proj": up, "mlp.down_proj": down}
        modules = in_layers("layers", 3, parts) | {"embed_tokens": table, "norm": norm}
    else:
        parts = {"attn_norm": norm, "attn.Wqkv": qkv, "attn.Wo": [WIDTH, WIDTH], "mlp_norm": norm}
        modules = in_layers("layers", 3, parts | {"mlp.Wi": [2 * INNER, WIDTH], "mlp.Wo": down})
        modules |= {"embeddings.tok_embeddings": table, "embeddings.norm": norm, "final_norm": norm}
        del modules["layers.0.attn_norm"]
    has_biases = case == "nomic" or config.get("norm_bias")
    biases = {f"{name}.bias": norm for name, shape in modules.items() if has_biases and shape == norm}
    return {f"{name}.weight": shape for name, shape in modules.items()} | biases


def in_layers(name: str, count: int, parts: Shapes) -> Shapes:
    return {f"{name}.{index}.{part}": shape for index in range(count) for part, shape in parts.items()}


def drawn(shapes: Shapes, model_type: str = "") -> Weights:
    return {name: random_tensor(model_type, name, shape).astype(np.float32) for name, shape in shapes.items()}


def weights(case: str) -> Weights:
    is_rotary = case.removesuffix("-new") in ARCHITECTURES
    return drawn(rotary_shapes(case) if is_rotary else bert_shapes(case), CONFIGS[case]["model_type"])


def write_json(path: Path, value: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder: Path, pooling: str, *after: str) -> None:
    paths = {"": "Transformer"} | {f"{index}_{kind}": kind for index, kind in enumerate(["Pooling", *after], 1)}
    modules = [
        {"name": path or "0", "path": path, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in paths.items()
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


def dense_weights(layers: list[tuple[int, bool, str]], width: int = WIDTH) -> list[Weights]:
    sizes = [width, *(outputs for outputs, _, _ in layers)]
    return [
        drawn({"linear.weight": [outputs, inputs]} | ({"linear.bias": [outputs]} if has_bias else {}))
        for inputs, (outputs, has_bias, _) in zip(sizes, layers, strict=False)
    ]


def add_dense(folder: Path, pooling: str, layers: list[tuple[int, bool, str]]) -> Path:
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    write_modules(folder, pooling, *["Dense"] * len(layers), "Normalize")
    for index, ((_, has_bias, activation), tensors) in enumerate(
        zip(layers, dense_weights(layers, width), strict=True), 2
    ):
        outputs, inputs = tensors["linear.weight"].shape
        config = {"in_features": inputs, "out_features": outputs, "bias": has_bias}
        write_json(
            folder / f"{index}_Dense/config.json", config | {"activation_function": f"torch.nn.modules.{activation}"}
        )
        save_file(tensors, folder / f"{index}_Dense/model.safetensors")
    return folder


def write_embedding_gemma(folder: Path) -> Path:
    add_dense(write_encoder(folder, "gemma"), "mean", PROJECTIONS)
    write_json(folder / "config_sentence_transformers.json", {"prompts": PROMPTS})
    return folder


def write_limited(folder: Path, **tokenizer_settings: object) -> Path:
    """It takes fewer tokens than its network could. That is its tokenizer's limit, if there are any settings."""
    write_encoder(folder)
    write_json(folder / "config_sentence_transformers.json", {"prompts": PROMPTS})
    if tokenizer_settings:
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        write_json(folder / "tokenizer_config.json", settings | tokenizer_settings)
    else:
        write_json(folder / "sentence_bert_config.json", {"max_seq_length": 12})
    return folder


def write_truncated(folder: Path) -> Path:
    write_encoder(folder, "bert", "mean", "Normalize")
    write_json(folder / "config_sentence_transformers.json", {"truncate_dim": 8})
    return folder


def write_qwen3_embedder(folder: Path) -> Path:
    """As Qwen3-Embedding is published: with no output layer or prefix, an end token, and a template for nothing."""
    qwen3, tokenizer, end = family("qwen3"), tiny_tokenizer(), "<|im_end|>"
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, 2)])
    tensors = {name.removeprefix("model."): it for name, it in qwen3.weights().items() if "lm_head" not in name}
    write_checkpoint(folder, qwen3.config, tensors, tokenizer, end)
    write_modules(folder, "lasttoken", "Normalize")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def write_templated(folder: Path) -> Path:
    """sentence-transformers 6 saves a model that has a chat template so, and makes a message of each text."""
    write_qwen3_embedder(folder)
    text = {"method": "forward", "method_output_name": "last_hidden_state"}
    settings = {"modality_config": {"text": text, "message": text | {"format": "flat"}}, "max_seq_length": 60}
    write_json(folder / "sentence_bert_config.json", settings | {"module_output_name": "token_embeddings"})
    write_json(folder / "config_sentence_transformers.json", PROMPTED)
    return folder


def add_word_piece_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    special = tokenizer.get_added_tokens_decoder()
    pieces = {id: str(tokenizer.id_to_token(id)) for id in range(tokenizer.get_vocab_size())}
    writer.add_tokenizer_model("bert")
    writer.add_token_list([it if id in special else f"▁{it}".removeprefix("▁##") for id, it in pieces.items()])
    writer.add_token_types([gguf.TokenType.CONTROL if id in special else gguf.TokenType.NORMAL for id in pieces])


def encoder_writer(path: Path, case: str, tensors: Weights) -> gguf.GGUFWriter:
    """With all but its pooling and its labels. A tensor that has a name of GGUF's already keeps it."""
    config, architecture = CONFIGS[case], ARCHITECTURES.get(case, "bert")
    layers = config.get("num_hidden_layers", 2)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_block_count(layers)
    writer.add_head_count(4)
    if case == "gemma":
        writer.add_head_count_kv(2)
        writer.add_key_length(16)
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    else:
        writer.add_layer_norm_eps(config.get("norm_eps") or config.get("layer_norm_eps", 1e-12))
        writer.add_causal_attention(False)
    if case in ARCHITECTURES:
        writer.add_rope_freq_base(100 if case == "nomic" else 500)
    if case in ("modernbert", "gemma"):
        writer.add_rope_freq_base_swa(20)
        writer.add_sliding_window(8)
        writer.add_sliding_window_pattern(2)
    add_word_piece_vocabulary(writer, word_piece_tokenizer())
    names = gguf.get_tensor_name_map(GGUF_ARCHITECTURES[architecture], layers)
    for name, tensor in tensors.items():
        kept = tensor[-CONTEXT:] if "position" in name else tensor + has_centred_weight(config["model_type"], name)
        own = f"model.{name}" if case == "gemma" else name
        writer.add_tensor(
            name if name.startswith(("dense_", "cls.")) else str(names.get_name(own, (".weight", ".bias"))), kept
        )
    return writer


def write_encoder_gguf(path: Path, case: str = "bert", pooling: str = "MEAN") -> Path:
    """EmbeddingGemma has its Dense modules."""
    dense = dense_weights(PROJECTIONS) if case == "gemma" else []
    tensors = weights(case) | {f"dense_{index}.weight": it["linear.weight"] for index, it in enumerate(dense, 2)}
    writer = encoder_writer(path, case, tensors)
    writer.add_pooling_type(gguf.PoolingType[pooling])
    finish(writer)
    return path
