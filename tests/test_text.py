"""Tokenizers, chat, sampling and stopping, through the command line."""

import io
import json
import random

import gguf
import numpy as np
import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, processors

from support import llama
from support.cli import ROOT
from support.gguf_model import add_byte_level_vocabulary, finish
from support.llama import TINY, random_weights
from support.vocabulary import chat_text, tiny_tokenizer

TEXTS = [
    "",
    "Hello, world! It's 2026; we'LL pay $1234.50.",
    "🙂 👩‍👩‍👧‍👦 🇫🇷❤️ x🙂y",
    "naïve café e\u0301 Привет 你好，世界 こんにちは مرحبا हिन्दी ½²٣",
    " a  b   c" + " " * 37 + "d\t\t\n\n  \r\n e ",
    "<|im_start|>user\nHi<|im_end|> <|endoftext|><|im_start <|im_end|",
    "-" + "".join(random.Random(0).choices("abcdefgh", k=128 << 10)),
    " " * (128 << 10) + "x",
]
GREEDY = ["--temperature", 0, "--kv-cache", "f32"]


def tokenize(lanecast, model, text):
    (lanecast.folder / "text").write_bytes(text.encode())
    return lanecast.json("tokenize", model, "--file", "text")


def greedy(tokens, count):
    return llama.greedy(TINY, random_weights(TINY), tokens, count)


@pytest.mark.parametrize("form", ["json", "gguf"])
def test_byte_level_ids_equal_hugging_face(lanecast, smollm2, form):
    reference, model = Tokenizer.from_file(str(smollm2 / "tokenizer.json")), smollm2
    if form == "gguf":
        writer = gguf.GGUFWriter(model := lanecast.folder / "vocabulary.gguf", "llama")
        add_byte_level_vocabulary(writer, reference, "smollm")
        finish(writer)
    for text in TEXTS:
        assert tokenize(lanecast, model, text) == reference.encode(text, add_special_tokens=False).ids, text[:50]


def test_sentencepiece_ids_equal_sentencepiece(lanecast):
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=[ROOT / "LICENSE-APACHE"],
        model_writer=trained,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    reference = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    writer = gguf.GGUFWriter(model := lanecast.folder / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("llama")
    writer.add_token_list([reference.id_to_piece(token) for token in range(900)])
    writer.add_token_scores([reference.get_score(token) for token in range(900)])
    kind = gguf.TokenType
    writer.add_token_types([kind.UNKNOWN] + [kind.CONTROL] * 2 + [kind.BYTE] * 256 + [kind.NORMAL] * 641)
    finish(writer)
    for text in [*TEXTS, (ROOT / "LICENSE-MIT").read_text()]:
        assert tokenize(lanecast, model, text) == reference.encode(text), text[:50]
    assert tokenize(lanecast, model, "<s>the</s> work") == [1, *reference.encode("the"), 2, *reference.encode(" work")]


def test_a_sentencepiece_reply_reads_as_hugging_face_decodes_it(lanecast, tiny):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(128)), *(f"▁é{n}" for n in range(170))]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(tiny / "tokenizer.json"))
    arguments = [tiny, "--prompt", "hi", "--max-tokens", 20, "--temperature", 5, "--ignore-eos"]
    replies = [lanecast.json("chat", *arguments, "--seed", seed) for seed in range(4)]
    assert [reply["text"] for reply in replies] == [tokenizer.decode(reply["tokens"]) for reply in replies]
    assert any(pieces[reply["tokens"][0]].startswith("▁") for reply in replies)


def test_white_space_is_tokenized_rightly_or_refused(lanecast, smollm2):
    longest = " " * (1 << 19) + "x 12"
    assert (
        tokenize(lanecast, smollm2, longest) == Tokenizer.from_file(str(smollm2 / "tokenizer.json")).encode(longest).ids
    )
    (lanecast.folder / "text").write_text("\n" + longest)
    lanecast.fails("TOKENIZER", "white space", "tokenize", smollm2, "--file", "text")


def test_a_tokenizer_needs_no_weights_and_may_have_a_byte_order_mark(lanecast, tiny):
    (tiny / "model.safetensors").unlink()
    (tiny / "tokenizer.json").write_text((tiny / "tokenizer.json").read_text(), "utf-8-sig", newline="\r\n")
    for model in (tiny, tiny / "tokenizer.json"):
        assert lanecast.json("tokenize", model, "--text", "- the") == tiny_tokenizer().encode("- the").ids


def test_only_a_raw_prompt_gets_the_tokenizers_bos(lanecast, tiny):
    tokenizer = tiny_tokenizer()
    ids = tokenizer.encode("the user").ids
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer.save(str(tiny / "tokenizer.json"))
    assert lanecast.json("tokenize", tiny, "--text", "the user") == ids
    reply = lanecast.json("complete", tiny, "--prompt", "the user", "--max-tokens", 4, *GREEDY)
    assert (reply["tokens"], reply["usage"]["prompt_tokens"]) == (greedy([0, *ids], 4), len(ids) + 1)


@pytest.mark.parametrize("model", ["tiny", "tiny_gguf"])
def test_chat_applies_the_template(lanecast, request, model):
    arguments = ["chat", request.getfixturevalue(model), "--system", "Be brief", "--prompt", "{{ hi }} é"]
    prompt = tiny_tokenizer().encode(chat_text(("system", "Be brief"), ("user", "{{ hi }} é"))).ids
    tokens = greedy(prompt, 20)
    text = tiny_tokenizer().decode(tokens)
    assert lanecast.json(*arguments, "--max-tokens", 20, *GREEDY) == {
        "text": text,
        "tokens": tokens,
        "finish_reason": "length",
        "usage": {"prompt_tokens": len(prompt), "completion_tokens": 20},
    }
    assert lanecast.output(*arguments, "--max-tokens", 20, *GREEDY) == text + "\n"


@pytest.mark.parametrize("options", [[], ["--backend", "cpu"], ["--disable-pass", "all"]], ids=str)
def test_an_interactive_chat_remembers_its_turns(lanecast, tiny, options):
    # The first reply ends at a stop, so that steps in flight have run past it when the second begins.
    opening = greedy(tiny_tokenizer().encode(chat_text(("user", "one"))).ids, 12)
    stop = next(text for token in opening[2:] if (text := tiny_tokenizer().decode([token])).isalpha())
    arguments = ["chat", tiny, "--json", "--max-tokens", 12, "--stop", stop, *GREEDY, *options]
    first, second = map(json.loads, lanecast.output(*arguments, stdin="one\n\ntwo\r\n").strip().split("\n"))
    assert first["finish_reason"] == "stop"
    assert first["text"] == tiny_tokenizer().decode(opening).split(stop)[0]
    prompt = tiny_tokenizer().encode(chat_text(("user", "one"), ("assistant", first["text"]), ("user", "two"))).ids
    assert second["usage"]["prompt_tokens"] == len(prompt)
    assert second["tokens"] == greedy(prompt, max(1, len(second["tokens"])))


def test_generation_ends_at_an_end_token_or_with_the_context(lanecast, tiny):
    tokens = greedy([5, 6], 10)
    (tiny / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, tokens[4]], "do_sample": False}))
    arguments = ["complete", tiny, "--tokens", "5,6", "--context", 12, "--logits", "out.npy"]
    ended = lanecast.json(*arguments)
    assert (ended["tokens"], ended["finish_reason"]) == (tokens[: tokens.index(tokens[4])], "stop")
    assert np.load(lanecast.folder / "out.npy").shape == (len(ended["tokens"]), TINY["vocab_size"])
    ignoring = lanecast.json(*arguments, "--ignore-eos")
    assert (ignoring["tokens"], ignoring["finish_reason"]) == (tokens, "length")
    assert lanecast.json(*arguments, "--max-tokens", 0)["tokens"] == []


@pytest.mark.parametrize(("option", "value"), [("--top-k", 3), ("--top-p", 0.2), ("--min-p", 0.5)])
def test_samples_stay_within_the_filter(lanecast, tiny, option, value):
    others = [] if option == "--top-p" else ["--top-p", 1]
    tokens, logits = lanecast.logits(tiny, [5], 150, "--temperature", 1, option, value, *others)
    p = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    own = p[range(150), tokens][:, None]
    ranks = (p > own).sum(-1)
    within = {"--top-k": ranks < 3, "--top-p": (p * (p > own)).sum(-1) < 0.2, "--min-p": own[:, 0] >= 0.5 * p.max(-1)}
    assert within[option].all()
    assert {0, 1, 2} <= set(ranks)


def test_a_seed_repeats_a_reply_on_every_backend(lanecast, tiny):
    def sample(*options):
        return lanecast.json("complete", tiny, "--tokens", 5, "--max-tokens", 30, "--kv-cache", "f32", *options)

    assert sample("--seed", 7) == sample("--seed", 7, "--backend", "cpu") != sample("--seed", 8)
    assert sample() != sample()
