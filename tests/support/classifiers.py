"""Tiny random classifiers and rerankers, as transformers saves them and as llama.cpp's converter writes them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
from tokenizers import Tokenizer, processors

from support import encoders
from support.encoders import WIDTH, drawn, write_json
from support.families import family
from support.families_gguf import gguf_tensors, write_family_gguf
from support.gguf_model import finish
from support.llama import Config, Weights
from support.vocabulary import TEMPLATE, tiny_tokenizer

FIXTURE = Path(__file__).parents[1] / "fixtures/classifiers.json"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUESTION = "How many people live in Berlin?"
PASSAGES = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "",
    "Many people live in Paris, and some in Zürich or 北京.",
    "Berlin is a large city with many people.",
]
REVIEWS = ["A gorgeous, witty film.", "It's dull, and far too LONG.", "It is a film.", "Not bad for a café in 北京 🙂"]

QUERY = "the cat"
DOCUMENTS = ["A lane is one of the threads.", "", "the cat sat", "z, y.", "the end " * 6]
# With a limit of 16 tokens, each way to share them: one text is long, or the other, or both, or they tie.
PAIRS = [("a b", "c " * 20), ("a " * 20, "b c"), ("a " * 9, "b " * 20), ("a " * 20, "b " * 9), ("a " * 9, "b " * 9)]
LABELS = ["sad", "glad", "mad"]
PROBLEMS = ["multi_label_classification", "regression"]
# Each with its class, the name of its encoder, and the first layer of its head.
HEADS = {
    "bert": ("Bert", "bert", "bert.pooler.dense"),
    "xlm-roberta": ("XLMRoberta", "roberta", "classifier.dense"),
    "mpnet": ("MPNet", "mpnet", "classifier.dense"),
    "distilbert": ("DistilBert", "distilbert", "pre_classifier"),
    "modernbert": ("ModernBert", "model", "head.dense"),
}

INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
# From the card of Qwen3-Reranker.
QWEN3_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: {instruction}\n'
    "<Query>: {query}\n<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
PAIR_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}! {% endif %}{% endfor %}"
    "<|im_start|>{{ messages | selectattr('role', 'eq', 'query') | map(attribute='content') | first }}? "
    "{{ messages | selectattr('role', 'eq', 'document') | map(attribute='content') | first }}<|im_end|>"
    "{% if add_generation_prompt %}<|im_start|>so{% endif %}"
)
# The tiny vocabulary's last two tokens stand for these words.
YES, NO = 299, 300


def expected() -> dict[str, Any]:
    return dict(json.loads(FIXTURE.read_text()))


def head_weights(case: str, labels: int) -> Weights:
    first = HEADS[case][2]
    last = "classifier.out_proj" if first == "classifier.dense" else "classifier"
    shapes = {f"{first}.weight": [WIDTH, WIDTH], f"{last}.weight": [labels, WIDTH], f"{last}.bias": [labels]}
    return drawn(shapes | {"head.norm.weight" if case == "modernbert" else f"{first}.bias": [WIDTH]})


def write_classifier(folder: Path, case: str = "bert", labels: list[str] = LABELS, **more: object) -> Path:
    name, root, _ = HEADS[case]
    config = encoders.CONFIGS[case] | {"architectures": [f"{name}ForSequenceClassification"]}
    config |= {"id2label": dict(enumerate(labels)), "classifier_pooling": "mean"} | more
    tensors = {f"{root}.{name}": it for name, it in encoders.weights(case).items()} | head_weights(case, len(labels))
    tokenizer = encoders.word_piece_tokenizer()
    if case in ("xlm-roberta", "mpnet"):
        tokenizer.post_processor = processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 0))
    encoders.write_checkpoint(folder, config, tensors, tokenizer, "[PAD]")
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if case == "bert" else [])]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]", "model_max_length": 16}
    write_json(folder / "tokenizer_config.json", settings | {"model_input_names": inputs})
    return folder


def write_reranker(folder: Path, case: str = "bert") -> Path:
    return write_classifier(folder, case, ["LABEL_0"])


def write_classifier_gguf(path: Path, case: str, labels: list[str] = LABELS, has_pooler: bool = True) -> Path:
    first = HEADS[case][2]
    head = {}
    for name, tensor in head_weights(case, len(labels)).items():
        module, kind = name.rsplit(".", 1)
        if has_pooler or module != first:
            head[{first: "cls", "head.norm": "cls.norm"}.get(module, "cls.output") + f".{kind}"] = tensor
    writer = encoders.encoder_writer(path, case, encoders.weights(case) | head)
    writer.add_classifier_output_labels(labels)
    finish(writer)
    return path


def answering_tokenizer() -> Tokenizer:
    file = json.loads(tiny_tokenizer().to_str())
    model = file["model"]
    dropped = [piece for piece, id in model["vocab"].items() if id >= YES]
    model["vocab"] = {piece: id for piece, id in model["vocab"].items() if id < YES} | {"yes": YES, "no": NO}
    model["merges"] = [merge for merge in model["merges"] if "".join(merge) not in dropped]
    return Tokenizer.from_str(json.dumps(file))


def qwen3_answers() -> Any:
    """The rows of its output layer for "yes" and "no"."""
    tensors = family("qwen3").weights()
    return tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])[[YES, NO]]


def write_qwen3(folder: Path, config: Config, tensors: Weights, template: str) -> Path:
    config = family("qwen3").config | {"max_position_embeddings": 512, "pad_token_id": 0} | config
    encoders.write_checkpoint(folder, config, tensors, answering_tokenizer(), "<|endoftext|>")
    (folder / "chat_template.jinja").write_text(template)
    return folder


def write_first_qwen3_reranker(parent: Path) -> Path:
    """As it was first published: a chat model in all but its name. Qwen3's template knows no other roles."""
    template = TEMPLATE.replace("in messages", "in messages if m.role in ['system', 'user', 'assistant']")
    return write_qwen3(parent / "Qwen3-Reranker", {}, family("qwen3").weights(), template)


def write_logit_scorer(folder: Path, false_token: int | None = 17) -> Path:
    """As sentence-transformers saves a decoder that reranks."""
    write_qwen3(folder, {"architectures": ["Qwen3ForCausalLM"]}, family("qwen3").weights(), PAIR_TEMPLATE)
    kinds = {"": "base.modules.transformer.Transformer", "1_LogitScore": "cross_encoder.modules.logit_score.LogitScore"}
    modules = [{"name": path or "0", "path": path, "type": f"sentence_transformers.{it}"} for path, it in kinds.items()]
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_LogitScore/config.json", {"true_token_id": 40, "false_token_id": false_token})
    logits = {"method": "forward", "method_output_name": "logits"}
    network = {"transformer_task": "text-generation", "module_output_name": "causal_logits", "max_seq_length": 40}
    network |= {"modality_config": {"text": logits, "message": logits | {"format": "flat"}}}
    network |= {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    write_json(folder / "sentence_bert_config.json", network)
    prompted = {"model_type": "CrossEncoder", "prompts": {"query": "Find"}, "default_prompt_name": "query"}
    write_json(folder / "config_sentence_transformers.json", prompted)
    return folder


def write_qwen3_with_head(folder: Path) -> Path:
    """Qwen3-Reranker, converted to a classifier that gives the same scores."""
    yes, no = qwen3_answers()
    tensors = {name: it for name, it in family("qwen3").weights().items() if "lm_head" not in name}
    config = {"architectures": ["Qwen3ForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    return write_qwen3(folder, config, tensors | {"score.weight": (yes - no)[None]}, "{{ messages[0].role }}")


def write_decoder_classifier(folder: Path) -> Path:
    """As if tuned from Qwen3-Embedding, whose tokenizer ends each text with its padding token."""
    tensors = family("qwen3").weights() | drawn({"score.weight": [len(LABELS), 64]})
    config = {"architectures": ["Qwen3ForSequenceClassification"], "id2label": dict(enumerate(LABELS))}
    tokenizer, end = tiny_tokenizer(), "<|endoftext|>"
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, 0)])
    encoders.write_checkpoint(folder, family("qwen3").config | config, tensors, tokenizer, end)
    return folder


def write_qwen3_reranker_gguf(path: Path) -> Path:
    qwen3 = family("qwen3")
    more = {
        "qwen3.context_length": ["UINT32", 512],
        "qwen3.pooling_type": ["UINT32", int(gguf.PoolingType.RANK)],
        "qwen3.classifier.output_labels": ["STRING", ["yes", "no"]],
        "tokenizer.chat_template.rerank": ["STRING", QWEN3_PROMPT.replace("{instruction}", INSTRUCTION)],
    }
    tensors = {name: it for name, it in gguf_tensors(qwen3).items() if name != "output.weight"}
    changed = replace(qwen3, gguf_metadata=qwen3.gguf_metadata | more)
    return write_family_gguf(path, changed, tensors | {"cls.output.weight": qwen3_answers()}, answering_tokenizer())
