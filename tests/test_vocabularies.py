"""Tokenizers that are built from GGUF metadata, against the tokenizers and sentencepiece packages."""

import io
import json
import re
import subprocess
import unicodedata

import gguf
import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from support.cli import ROOT
from support.encoders import MINILM, add_word_piece_vocabulary
from support.gguf_model import add_byte_level_vocabulary, finish

KIND = gguf.TokenType
TEXT = (
    "Hello, world! It's 2026; we'LL pay $1234567.50 for HTTPServer's camelCase/\n/path ...\r\n\r\n"
    "🙂 👩‍👧 naïve CAFÉ e\u0301!\u0301 Привет 你好，世界 हिन्दी ½²٣ ﬁ a  b     c\t\t\n\n  \n end"
)

# As the models' own tokenizer.json files have them.
TAIL = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LLAMA3 = ENDING + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + TAIL
QWEN2 = ENDING + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + TAIL
QWEN35 = ENDING + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + TAIL
SMALL = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
CAPITAL = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
TEKKEN = SMALL + "|" + CAPITAL + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + TAIL
GPT4O = SMALL + ENDING + "?|" + CAPITAL + ENDING + r"?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + TAIL
PATTERNS = dict.fromkeys(["llama-bpe", "lfm2", "pixtral", "smaug-bpe", "dbrx"], LLAMA3)
PATTERNS |= {"qwen2": QWEN2, "deepseek-r1-qwen": QWEN2, "qwen35": QWEN35, "tekken": TEKKEN, "gpt-4o": GPT4O}
PATTERNS["falcon3"] = LLAMA3
CUTS = {name: [pattern] for name, pattern in PATTERNS.items()}
CUTS["minicpm5"] = [r"\p{N}{1,3}", LLAMA3.replace("{1,3}", "+")]
CUTS["tiny_aya"] = [r"\d{1,3}(?=(?:\d{3})*\b)", GPT4O]
CUTS["deepseek-coder"] = [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+", r"\p{N}"]
WHOLE_WORDS = ["falcon3", "minicpm5", "llama-bpe", "lfm2", "pixtral", "smaug-bpe", "tekken"]


@pytest.fixture
def writer(lanecast):
    return gguf.GGUFWriter(lanecast.folder / "vocabulary.gguf", "llama")


def tokenize(lanecast, text, model="vocabulary.gguf"):
    (lanecast.folder / "text").write_bytes(text.encode())
    return lanecast.json("tokenize", model, "--file", "text")


def trained(**options):
    model, text = io.BytesIO(), [ROOT / "LICENSE-APACHE"]
    sentencepiece.SentencePieceTrainer.train(input=text, model_writer=model, minloglevel=2, **options)
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def add_pieces(writer, model, reference):
    """As the converter has them: a user's symbol is a whole token, with plain spaces."""
    pieces = sentencepiece_model_pb2.ModelProto.FromString(reference.serialized_model_proto()).pieces
    writer.add_tokenizer_model(model)
    writer.add_token_list([it.piece.replace("▁", " ") if it.type == KIND.USER_DEFINED else it.piece for it in pieces])
    writer.add_token_scores([it.score for it in pieces])
    writer.add_token_types([it.type for it in pieces])


def uncut_tokenizer(text=TEXT):
    """It has a merge across nearly every place in `text`, so a cut in another place gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([text[at : at + 2] for at in range(len(text))], trainer)
    description = json.loads(tokenizer.to_str())
    # No merge leads to this piece.
    description["model"]["vocab"]["Hello"] = tokenizer.get_vocab_size()
    return Tokenizer.from_str(json.dumps(description))


def cutting_as(name):
    tokenizer = uncut_tokenizer()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in CUTS[name]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, tokenizer.pre_tokenizer])
    tokenizer.model.ignore_merges = name in WHOLE_WORDS
    if "qwen" in name:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


@pytest.mark.parametrize("name", CUTS)
def test_pre_tokenizers(lanecast, writer, name):
    add_byte_level_vocabulary(writer, reference := cutting_as(name), name)
    finish(writer)
    assert tokenize(lanecast, TEXT) == reference.encode(TEXT).ids


def test_the_text_tells_the_pre_tokenizers_apart():
    names = ["llama-bpe", "dbrx", "qwen2", "qwen35", "tekken", "gpt-4o", "deepseek-coder", "tiny_aya"]
    assert len({tuple(cutting_as(name).encode(TEXT).tokens) for name in names}) == len(names)


@pytest.mark.parametrize("lowercase", [True, False])
def test_word_piece(lanecast, writer, lowercase):
    reference = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    reference.no_padding()
    reference.no_truncation()
    add_word_piece_vocabulary(writer, reference)
    if not lowercase:
        reference.normalizer = normalizers.BertNormalizer(lowercase=False)
        writer.add_bool("tokenizer.ggml.normalizer.lowercase", False)
    finish(writer)
    text = f"{TEXT} unaffable[SEP][unused1] ##ing \x07\u200b {'x' * 101}"
    assert tokenize(lanecast, text) == reference.encode(text, add_special_tokens=False).ids


def test_gemma_3_has_no_space_before_a_text_and_tokens_for_runs_of_them(lanecast, writer):
    symbols = ["<start_of_turn>", "\n", "\n\n", "▁▁", "▁▁▁"]
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "add_dummy_prefix": False}
    reference = trained(model_type="bpe", vocab_size=900, byte_fallback=True, user_defined_symbols=symbols, **plain)
    add_pieces(writer, "llama", reference)
    writer.add_add_space_prefix(False)
    finish(writer)
    text = f"the<start_of_turn>the work\n{TEXT}"
    assert tokenize(lanecast, text) == reference.encode(text)


def test_phi_3_drops_the_white_space_after_the_mark_of_a_turn(lanecast):
    pieces = ["<unk>", "<s>", "<|user|>", "▁", "a", "\n"]
    reference = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    reference.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    reference.add_special_tokens([AddedToken(it, rstrip=it == "<|user|>", normalized=False) for it in pieces[:3]])
    writer = gguf.GGUFWriter(lanecast.folder / "vocabulary.gguf", "phi3")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces)
    writer.add_token_types([KIND.CONTROL] * 3 + [KIND.NORMAL] * 3)
    finish(writer)
    text = "<s>\na <|user|>\n a"
    assert tokenize(lanecast, text) == reference.encode(text).ids


def test_gemma_4(lanecast, writer):
    reference, text = Tokenizer(models.BPE()), (ROOT / "LICENSE-MIT").read_text()
    reference.normalizer = normalizers.Replace(" ", "▁")
    whole = ["<|turn>", *(f"<0x{byte:02X}>" for byte in range(256))]
    reference.train_from_iterator(
        [text], trainers.BpeTrainer(vocab_size=600, special_tokens=whole, show_progress=False)
    )
    description = json.loads(reference.to_str())
    description["added_tokens"][1:], description["model"]["byte_fallback"] = [], True
    reference = Tokenizer.from_str(json.dumps(description))
    writer.add_tokenizer_model("gemma4")
    writer.add_token_list([reference.id_to_token(id) for id in range(600)])
    writer.add_token_types([KIND.CONTROL] + [KIND.BYTE] * 256 + [KIND.NORMAL] * 343)
    writer.add_token_merges([" ".join(pair) for pair in description["model"]["merges"]])
    finish(writer)
    text = f"{text}<|turn>{TEXT}"
    assert tokenize(lanecast, text) == reference.encode(text).ids


def add_unigram(writer, damage=lambda table: table):
    reference = trained(model_type="unigram", vocab_size=500)
    rules = sentencepiece_model_pb2.ModelProto.FromString(reference.serialized_model_proto()).normalizer_spec
    add_pieces(writer, "t5", reference)
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(True)
    writer.add_precompiled_charsmap(damage(rules.precompiled_charsmap))
    finish(writer)
    return reference


def test_unigram(lanecast, writer):
    reference = add_unigram(writer)
    for text in [TEXT, "", "  ｔｈｅ  ﬁle ", (ROOT / "LICENSE-MIT").read_text()]:
        assert tokenize(lanecast, text) == reference.encode(text)


@pytest.mark.parametrize(
    "damage",
    [
        lambda it: it[:1000],
        lambda it: it[:4] + b"\0\xfc\xff\x7f" + it[8:],
        lambda it: it[: 4 + int.from_bytes(it[:4], "little")],
    ],
    ids=["cut", "stray root", "no texts"],
)
def test_a_damaged_table_of_replacements(lanecast, writer, damage):
    add_unigram(writer, damage)
    lanecast.fails("TOKENIZER", "precompiled_charsmap", "tokenize", "vocabulary.gguf", "--text", "")


@pytest.mark.parametrize(
    ("model", "pre", "cause"),
    [("rwkv", "default", "kind rwkv"), ("gpt2", "later", "pre-tokenizer later"), ("gpt2", "gpt-2", "merge 0")],
)
def test_unknown_and_damaged_vocabularies(lanecast, writer, model, pre, cause):
    writer.add_tokenizer_model(model)
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(["a", "b"])
    writer.add_token_merges(["a b"])
    finish(writer)
    lanecast.fails("TOKENIZER", cause, "tokenize", "vocabulary.gguf", "--text", "a")


REAL = ["llama-spm", "phi-3", "llama-bpe", "gpt-2", "qwen2", "qwen35", "starcoder", "refact", "command-r"]


@pytest.mark.full
@pytest.mark.parametrize("name", [*REAL, "gemma-4", "bert-bge", "deepseek-coder", "deepseek-llm", "falcon", "mpt"])
def test_real_vocabularies(lanecast, forms, name):
    """llama.cpp ships these with texts, and with the ids that Hugging Face's tokenizers gave them."""
    vocabulary = forms / f"vocabularies/ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    texts = vocabulary.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    for text, ids in zip(texts, vocabulary.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        # The ids of qwen35 are llama.cpp's own, and that does not compose characters as Qwen's tokenizer does.
        if name != "qwen35" or unicodedata.is_normalized("NFC", text):
            assert tokenize(lanecast, text, vocabulary) == list(map(int, ids.split())), text


def as_llama_cpp(forms, vocabulary, file):
    """`None` if it does not know the pre-tokenizer."""
    command = [forms / "llama/bin/llama-tokenize", "-m", vocabulary, "-f", file, "--ids", "--no-bos", "--no-escape"]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return None if "unknown pre-tokenizer" in result.stderr else json.loads(result.stdout)


@pytest.mark.full
def test_every_pre_tokenizer_that_llama_cpp_knows(lanecast, forms):
    """The names are those of its source, which is newer than its binary."""
    source = ((forms / "vocabularies").resolve().parent / "src/llama-vocab.cpp").read_text()
    names = sorted(set(re.findall(r'tokenizer_pre == "(.+?)"', source)))
    # llama.cpp composes no characters, and only approximates the case of letters beyond ASCII.
    text = unicodedata.normalize("NFC", TEXT.replace("\u0301", "")).replace("Привет", "привет").replace("É", "E")
    text, compared, differing = text.replace("हिन्दी", "カタかな 한글"), 0, []
    tokenizer, path = uncut_tokenizer(text), lanecast.folder / "vocabulary.gguf"
    for name in names:
        add_byte_level_vocabulary(writer := gguf.GGUFWriter(path, "llama"), tokenizer, name)
        finish(writer)
        got, want = tokenize(lanecast, text), as_llama_cpp(forms, path, lanecast.folder / "text")
        compared += want is not None
        differing += [name] * (want not in (None, got))
    print("compared", compared, "of", len(names))
    # These two are as their own tokenizers are, to which `test_pre_tokenizers` holds them.
    assert (differing, compared > 70) == (["smaug-bpe", "tiny_aya"], True)


@pytest.mark.full
@pytest.mark.parametrize("name", ["aquila", "baichuan", "gpt-neox"])
def test_real_vocabularies_without_saved_ids(lanecast, forms, name):
    """Two are older than the names of pre-tokenizers, so the text is one that all cut alike."""
    vocabulary, text = forms / f"vocabularies/ggml-vocab-{name}.gguf", "Hello naïve world\n你好世界 Привет 🙂"
    assert tokenize(lanecast, text, vocabulary) == as_llama_cpp(forms, vocabulary, lanecast.folder / "text")


@pytest.mark.full
def test_xlm_robertas_real_vocabulary(lanecast, forms):
    reference = Tokenizer.from_file(hf_hub_download("FacebookAI/xlm-roberta-base", "tokenizer.json"))
    text = f"{TEXT} {(ROOT / 'LICENSE-MIT').read_text()}".strip()
    got = tokenize(lanecast, text, forms / "vocabularies/ggml-vocab-nomic-bert-moe.gguf")
    assert got == reference.encode(text, add_special_tokens=False).ids
