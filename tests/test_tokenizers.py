"""Each kind of step that a tokenizer.json may have, and real tokenizers, against Hugging Face's package."""

import json
import random
import time

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, models, processors, trainers
from tokenizers import normalizers as n
from tokenizers import pre_tokenizers as p

from support.browser import run
from support.llama import TINY, random_weights
from support.marks import only_full
from support.safetensors_model import write_safetensors
from test_vocabularies import GPT4O, LLAMA3, TEXT, tokenize

FRAGMENTS = [*TEXT.split(" "), *" " * 20, *"\n\t\r\x07\x85\xa0\u200b\u200d\u3000\ufeff\ufffd▁_-$^`|.ΣİßKｅ\u0301あア"]
FRAGMENTS += ["'S", "'ſ", "'Ve", "<a>", "<a>b", "<l>", "<r>", "<w>", "NAÏVE", "<s>", "<mask>", "[SEP]"]
MIXED = "".join(random.Random(0).choices(FRAGMENTS, k=1500))
TEXTS = [f"{TEXT}{MIXED}", f" {TEXT} ", "<a>the <r> end", ""]

# As DeepSeek's, BLOOM's and tiktoken's patterns have them.
ESCAPES = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[一-龥぀-ゟ゠-ヿ]+|\<|\x{1F642}|\u00e9"""
NESTED = r" ?[^(\s|[.,!?…。，、।۔،])]+"
POSSESSIVE = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++l?| ?[^\s\p{L}\p{N}]++|(?:\d|\.)*+\d|\s+$"
PATTERNS = [LLAMA3, GPT4O, ESCAPES, NESTED, POSSESSIVE, r"^.|\p{Han}|\w\D|(?<=a)\S", r"(?=\p{Lu})"]
PATTERNS += [r"\b\p{L}{2,}?|(?>\s+|\d)\S|(?<![a-m]e|\d{2})[^a]{,2}", r"(?:\p{L}\p{M}*){2,3}|(?:\s|\d+?)+?\d|x*"]
PATTERNS += [r"(?:\s*\d?)+\p{Lu}|(?:e?l*)*o"]
BEHAVIOURS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]

WITH_PATTERNS = {
    **{f"pattern {index}": p.Split(Regex(it), "isolated") for index, it in enumerate(PATTERNS)},
    "bert": n.BertNormalizer(),
    "cased bert": n.BertNormalizer(lowercase=False, handle_chinese_chars=False),
    "bert's words": p.BertPreTokenizer(),
    "whitespace": p.Whitespace(),
    "accents": n.Sequence([n.NFKD(), n.StripAccents()]),
    "nmt": n.Sequence([n.Nmt(), n.NFKC(), n.Replace(Regex(" {2,}"), "$0")]),
    "nfc": n.NFC(),
}
STEPS = WITH_PATTERNS | {
    **{it: p.Split(Regex(r"[\s.]"), it) for it in BEHAVIOURS},
    **{f"inverted {it}": p.Split(Regex(r"\p{L}{1,2}"), it, invert=True) for it in BEHAVIOURS},
    **{f"metaspace {it}": p.Metaspace(prepend_scheme=it, split=it != "never") for it in ["always", "first", "never"]},
    "metaspace after words": p.Sequence([p.WhitespaceSplit(), p.Metaspace(prepend_scheme="first")]),
    "bytes": p.Sequence([p.Digits(individual_digits=True), p.ByteLevel(add_prefix_space=True)]),
    "numbers": p.Sequence([p.Digits(), p.CharDelimiterSplit("-"), p.Punctuation("contiguous")]),
    "strip": n.Sequence([n.Strip(left=False), n.Lowercase(), n.Prepend("_"), n.Replace(" ", "▁")]),
}


def with_step(step):
    """It has a merge across nearly every place in the texts, so a cut in another place gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = as_bytes = p.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(initial_alphabet=p.ByteLevel.alphabet(), vocab_size=1500, show_progress=False)
    tokenizer.train_from_iterator([TEXTS[0][at : at + 2] for at in range(len(TEXTS[0]))], trainer)
    if isinstance(step, n.Normalizer):
        tokenizer.normalizer = step
    else:
        tokenizer.pre_tokenizer = p.Sequence([step, as_bytes])
    tokenizer.add_special_tokens(["<a>", "<a>b", AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True)])
    tokenizer.add_tokens([AddedToken("<w>", single_word=True), AddedToken("naïve", normalized=True)])
    return tokenizer


def check(lanecast, folder, reference):
    reference.no_padding()
    reference.no_truncation()
    for text in TEXTS:
        assert tokenize(lanecast, text, folder) == reference.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("name", STEPS)
def test_steps(lanecast, tiny, name):
    (reference := with_step(STEPS[name])).save(str(tiny / "tokenizer.json"))
    check(lanecast, tiny, reference)


def test_steps_on_the_browsers_own_engine(page, site):
    """A page shows no ids, but the same logprobs to the last bit follow only from the same ids."""
    config, cases = TINY | {"vocab_size": 1510, "num_hidden_layers": 1}, {}
    for index, step in enumerate(WITH_PATTERNS.values()):
        folder = write_safetensors(site / f"m/{index}", config, random_weights(config))
        (reference := with_step(step)).save(str(folder / "tokenizer.json"))
        cases[f"/m/{index}/model.safetensors"] = [text := TEXTS[0][:900], ids := reference.encode(text).ids]
        cases[f"/m/{index}/model.safetensors"].append([*ids[:5], ids[5] + 1, *ids[6:]])
    script = """
    const outcomes = [];
    for (const [url, prompts] of Object.entries(cases)) {
      const model = await load(url, { backend: 'cpu' });
      const seen = [];
      for (const prompt of prompts) {
        // As another client each time, so that the whole prompt is computed.
        const request = { prompt, max_tokens: 1, temperature: 0, logprobs: 1, user: `${seen.length}` };
        const reply = await model.completions.create(request);
        seen.push(reply.choices[0].logprobs.token_logprobs[0]);
      }
      outcomes.push([seen[0] === seen[1], seen[0] === seen[2]]);
      await model.dispose();
    }
    return outcomes;
    """
    outcomes = dict(zip(WITH_PATTERNS, run(page, script, cases=cases), strict=True))
    assert outcomes == dict.fromkeys(WITH_PATTERNS, [True, False])


UNKNOWN = {"unk_token": "<unk>"}
MARKS = {"continuing_subword_prefix": "##", "end_of_word_suffix": "</w>"}
TRAINING = {"vocab_size": 200, "special_tokens": ["<unk>"], "show_progress": False}
MODELS = {
    "bpe": lambda: (models.BPE(), trainers.BpeTrainer(**TRAINING), {}),
    "marks": lambda: (models.BPE(**UNKNOWN, **MARKS), trainers.BpeTrainer(**TRAINING, **MARKS), {}),
    "fused": lambda: (models.BPE(**UNKNOWN, fuse_unk=True), trainers.BpeTrainer(**TRAINING), {}),
    "unigram": lambda: (models.Unigram(), trainers.UnigramTrainer(**TRAINING, **UNKNOWN), {}),
    "bytes": lambda: (models.Unigram(), trainers.UnigramTrainer(**TRAINING, **UNKNOWN), {"byte_fallback": True}),
    "pieces": lambda: (
        models.WordPiece(**UNKNOWN, max_input_chars_per_word=9),
        trainers.WordPieceTrainer(**TRAINING),
        {},
    ),
    "words": lambda: (models.WordLevel(**UNKNOWN), trainers.WordLevelTrainer(**TRAINING), {}),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_on_characters_that_they_lack(lanecast, tiny, name):
    model, trainer, changes = MODELS[name]()
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = p.WhitespaceSplit()
    tokenizer.train_from_iterator([TEXT], trainer)
    description = json.loads(tokenizer.to_str())
    description["model"] |= changes
    if changes:
        description["model"]["vocab"] += [[f"<0x{byte:02X}>", -50] for byte in range(0xE0)]
    (tiny / "tokenizer.json").write_text(json.dumps(description))
    check(lanecast, tiny, Tokenizer.from_file(str(tiny / "tokenizer.json")))


LARGE = ["FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base", "google-bert/bert-base-multilingual-cased"]


@pytest.mark.parametrize(
    "repository",
    ["openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased", *map(only_full, LARGE)],
)
def test_real_tokenizers(lanecast, tiny, repository):
    (tiny / "tokenizer.json").unlink()
    (tiny / "tokenizer.json").symlink_to(path := hf_hub_download(repository, "tokenizer.json"))
    check(lanecast, tiny, Tokenizer.from_file(path))


def test_a_prompt_starts_as_nested_post_processors_have_it(lanecast, tiny):
    reference = Tokenizer.from_file(str(tiny / "tokenizer.json"))
    template = processors.TemplateProcessing("x y $A", special_tokens=[("x", 7), ("y", 9)])
    reference.post_processor = processors.Sequence([processors.ByteLevel(), template])
    reference.save(str(tiny / "tokenizer.json"))
    options = ["--backend", "cpu", "--temperature", 0, "--max-tokens", 6]
    tokens = ",".join(map(str, reference.encode("the user").ids))
    want = lanecast.json("complete", tiny, "--tokens", tokens, *options)
    assert lanecast.json("complete", tiny, "--prompt", "the user", *options) == want


def split(pattern):
    return {"pre_tokenizer": {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre_tokenizer": {"type": "UnicodeScripts"}}, "UnicodeScripts"),
        ({"normalizer": {"type": "Later"}}, "Later"),
        ({"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAA"}}, "damaged"),
        ({"model": {"type": "BPE", "vocab": {"a": 0}, "merges": [["a", "a"]]}}, "merge 0"),
        ({"model": {"type": "BPE", "vocab": {"a": 2**32 - 1}, "merges": []}}, "ids end"),
        ({"model": {"type": "Unigram", "vocab": [["b", 0]]}}, "cannot spell"),
        ({"model": None}, "model"),
        *((split(it), "pattern .* is not supported") for it in [r"[\w&&a]", r"\1", "(?i)a", "(a", "[a", "a)", "++"]),
        (split("(" * 33 + ")" * 33), "over 32 groups"),
        (split("(?:(?:ab){999}){999}"), "over 4,096 parts"),
    ],
    ids=str,
)
def test_what_is_not_built_is_refused(lanecast, tiny, changes, cause):
    file = tiny / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    lanecast.fails("TOKENIZER", cause, "tokenize", tiny, "--text", "a")


# They take time that is exponential in the length of the text, or its ninth power, or they never advance.
RUNAWAYS = ["(a+)+b", "(a|a)*b", "a*" * 9 + "b", "(?=(a|aa)+b)", "(b?)*?c"]


def write_pattern(folder, pattern):
    file = folder / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | split(pattern)))


@pytest.mark.parametrize("pattern", RUNAWAYS)
def test_a_pattern_that_runs_away_is_stopped(lanecast, tiny, pattern):
    write_pattern(tiny, pattern)
    start = time.monotonic()
    for length in [40, 4000]:
        lanecast.fails("TOKENIZER", "1000 steps a byte", "tokenize", tiny, "--text", "a" * length)
    assert time.monotonic() - start < 30


@pytest.mark.parametrize(("pattern", "run_of"), [(r"\s+$", " "), (r"\d{1,3}(?=(?:\d{3})*\b)", "1")])
def test_published_patterns_that_are_quadratic_take_a_long_run(lanecast, tiny, pattern, run_of):
    write_pattern(tiny, pattern)
    text, reference = run_of * 3000 + ".", Tokenizer.from_file(str(tiny / "tokenizer.json"))
    assert lanecast.json("tokenize", tiny, "--text", text) == reference.encode(text).ids


def test_no_line_starts_at_the_end_of_a_text(lanecast, tiny):
    reference, text = Tokenizer.from_file(str(tiny / "tokenizer.json")), "a\nb\n"
    reference.normalizer = n.Replace(Regex(r"\n^"), "c")
    reference.save(str(tiny / "tokenizer.json"))
    assert lanecast.json("tokenize", tiny, "--text", text) == reference.encode(text).ids


def test_a_pattern_that_runs_away_is_stopped_in_a_page(page, tiny):
    write_pattern(tiny, RUNAWAYS[0])
    script = """
    const model = await load('/owner/tiny/model.safetensors', { backend: 'cpu' });
    const complete = (prompt) => model.completions.create({ prompt, max_tokens: 1 });
    const late = new Promise((resolve) => setTimeout(resolve, 30_000, {}));
    const { code, message } = await Promise.race([complete('a'.repeat(40)).catch((error) => error), late]);
    return code ? [code, message, (await complete('aab')).usage.prompt_tokens] : [];
    """
    code, message, tokens = run(page, script)
    assert (code, "1000 steps a byte" in message, tokens) == ("TOKENIZER", True, 3)
