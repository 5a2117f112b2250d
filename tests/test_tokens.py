"""`tokenize`, `detokenize`, `countTokens` and `split`, against Hugging Face's tokenizers."""

import json
import random
import re
from base64 import b64encode
from io import BytesIO
from itertools import pairwise
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from support import encoders, vision
from support.browser import run
from support.classifiers import SST2
from support.cli import ROOT
from support.hub import download
from support.vocabulary import chat_text, tiny_tokenizer

TEXTS = [
    "",
    "Hello,  world!\n\tIt's $3.50 — isn't it?",
    " Naïve CAFÉS in 北京 🙂 ",
    "unbelievably [SEP] <s> <|im_end|>",
]
# WordPiece, byte-level BPE and Unigram.
VOCABULARIES = [encoders.MINILM, "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"]


def with_vocabulary(folder, repository):
    """No network runs here, so the tiny one will do."""
    (encoders.write_encoder(folder) / "tokenizer.json").write_bytes(
        (download(repository) / "tokenizer.json").read_bytes()
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids, tokenizer


@pytest.mark.parametrize("repository", VOCABULARIES)
def test_a_text_there_and_back(page, site, repository):
    encode, tokenizer = with_vocabulary(site / "model", repository)
    script = """
    const model = await load('/model/', { backend: 'cpu' });
    const ids = await Promise.all(texts.map((text) => model.tokenize(text)));
    const back = await Promise.all(ids.map((it) => model.detokenize(Uint32Array.from(it))));
    const count = await model.countTokens(texts[1]);
    const wrong = [model.detokenize([1e6]), model.detokenize([-1]), model.tokenize(1), model.countTokens(ask('a'))];
    return [ids, back, count, await Promise.all(wrong.map(failure))];
    """
    ids, back, count, wrong = run(page, script, texts=TEXTS)
    assert ids == [encode(text) for text in TEXTS]
    assert back == [tokenizer.decode(it, skip_special_tokens=False) for it in ids]
    assert count == len(ids[1])
    assert [it.split(":")[0] for it in wrong] == ["TOKEN_OUT_OF_RANGE", *["INVALID_ARGUMENT"] * 3]


def test_a_chat_is_counted_as_it_is_prompted(page, site, tiny):
    (tiny / "generation_config.json").write_text("{}")
    vision.case("idefics3").write(site / "seeing")
    vision.picture(30, 40).save(image := BytesIO(), "png")
    script = """
    const model = await load('/owner/tiny/', { backend: 'cpu', context: 400 });
    const seeing = await load('/seeing/', { backend: 'cpu' });
    const both = async (model, request) => [
      await model.countTokens({ ...request, stream: true }),
      (await model.chat.completions.create({ ...request, max_tokens: 1 })).usage.prompt_tokens,
    ];
    const format = { type: 'json_schema', json_schema: { schema, description: 'A day.' } };
    return [
      await both(model, ask('hi')),
      await both(model, ask('hi', { response_format: format })),
      await both(model, ask('hi', { response_format: format, show_schema: false })),
      await both(seeing, ask([{ type: 'image_url', image_url: { url } }, { type: 'text', text: 'hi' }])),
      await model.countTokens(ask('z'.repeat(1000))),
    ];
    """
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "enum": [1, 2]}
    url = f"data:image/png;base64,{b64encode(image.getvalue()).decode()}"
    plain, shown, hidden, seen, long = run(page, script, schema=schema, url=url)

    def count(text):
        return len(tiny_tokenizer().encode(chat_text(("user", text))))

    assert plain == hidden == [count("hi")] * 2
    request = 'Give your answer as JSON that matches this JSON schema:\n{"enum":[1,2],"description":"A day."}'
    assert shown == [count(f"hi\n\n{request}")] * 2
    assert seen[0] == seen[1] > count("hi")
    assert long == count("z" * 1000)


def test_a_bert_with_only_a_vocab_txt(lanecast, site):
    vocabulary = Path(hf_hub_download(SST2, "vocab.txt")).read_text()
    (encoders.write_encoder(site) / "tokenizer.json").unlink()
    added = {"30522": {"content": "<new>", "special": True, "normalized": False}}
    for ending, settings in [("\n", {}), ("\r\n", {"do_lower_case": False, "added_tokens_decoder": added})]:
        (site / "vocab.txt").write_text(vocabulary)
        encoders.write_json(site / "tokenizer_config.json", settings)
        text = " ".join([*TEXTS, "a<new>b"])
        want = AutoTokenizer.from_pretrained(site).encode(text, add_special_tokens=False)
        (site / "vocab.txt").write_text(vocabulary, newline=ending)
        assert lanecast.json("tokenize", site, "--text", text) == want
    encoders.write_json(site / "tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"})
    lanecast.fails("TOKENIZER", "BertJapaneseTokenizer needs its tokenizer.json", "tokenize", site, "--text", "a")


SPLIT = """
const model = await load('/model/', { backend: 'cpu' });
const all = [];
for (const [text, options] of jobs) {
  const chunks = await model.split(text, options);
  if (chunks.some(({ start, end, text: own }) => own !== text.slice(start, end))) throw new Error('wrong offsets');
  all.push(chunks);
}
return all;
"""


def test_chunks_are_whole_sentences(page, site):
    with_vocabulary(site / "model", encoders.MINILM)
    text = "One two three. Four five\nsix!\r\n\r\n  Seven? Eight nine ten. 北京。北京。"
    jobs = [
        (text, {"maxTokens": 6}),
        (text, {"maxTokens": 8, "overlap": 4}),
        (" \n", {}),
        ("a b\nc d e\nf g", {"maxTokens": 4}),
    ]
    plain, overlapping, empty, lines = ([it["text"] for it in chunks] for chunks in run(page, SPLIT, jobs=jobs))
    assert plain == ["One two three.", "Four five\nsix!\r\n\r\n  Seven?", "Eight nine ten.", "北京。北京。"]
    assert overlapping == [
        "One two three. Four five\nsix!",
        "Four five\nsix!\r\n\r\n  Seven?",
        "Seven? Eight nine ten.",
        "Eight nine ten. 北京。",
        "北京。北京。",
    ]
    assert empty == []
    assert lines == ["a b", "c d e", "f g"]


SENTENCES = [
    "Mrs. Jones teaches maths.|Dr. J. K. Smith of the U.S. Navy agrees, e.g. On Mondays.|So am I.|It ends.",
    "Steps:\n|1. Boil the water.\n|2. Add the rice\n|10.2. Wait\n|- a bullet\n|3) serve it.",
    "1. Buy milk.|2. Call Bob.",
    "The quick brown fox jumps\nover the lazy\r\n  dog.\n|it sleeps.",
    "On the last day of summer they all went to see\nMrs. Jones, who was born in the spring of\n1999.|Yes.",
    "You may copy it,\n  provided that:\n\n|(a) you give\n  credit; and",
    "apples\n|ripe bananas\n|Mrs. Jones teaches maths.",
    "buy milk and some eggs for the cake that we bake on Sunday\n|call the teacher tomorrow",
    "# A heading that is as long as a whole line of prose\n|and its text.\n\n|Title\n|The text.",
    "这是第一\n句话。|第二句。",
]


def test_abbreviations_numbers_and_wrapped_lines_end_no_sentence(page, site):
    with_vocabulary(site / "model", encoders.MINILM)
    jobs = [(it.replace("\n|", "\n").replace("|", " "), {"maxSentences": 1}) for it in SENTENCES]
    jobs += [("A b. C d. E f.", {"maxSentences": 2}), ("a b c d e. F.", {"maxSentences": 1, "maxTokens": 4})]
    *got, pairs, long = ([it["text"] for it in chunks] for chunks in run(page, SPLIT, jobs=jobs))
    assert got == [[sentence.strip() for sentence in it.split("|")] for it in SENTENCES]
    assert (pairs, long) == (["A b. C d.", "E f."], ["a b c d", "e.", "F."])


@pytest.mark.parametrize("repository", VOCABULARIES[:2])
def test_no_text_is_lost_and_no_chunk_is_too_long(page, site, repository):
    encode, _ = with_vocabulary(site / "model", repository)
    rng = random.Random(0)
    bits = ["word ", "A b. ", "\n", "\r\n\r\n", "🙂", "é", "北京。", "x" * 90, "?! ", "\u00a0", "1,5 "]
    texts = [(ROOT / "LICENSE-APACHE").read_text(), "".join(rng.choices(bits, k=1500)), "word " * 1500, "🙂" * 1100]
    jobs = [(text, {"maxTokens": most, "overlap": overlap}) for text in texts for most, overlap in [(30, 0), (100, 20)]]
    for (text, options), chunks in zip(jobs, run(page, SPLIT, jobs=jobs), strict=True):
        assert all(it["tokens"] == len(encode(it["text"])) <= options["maxTokens"] for it in chunks)
        assert all(a["start"] < b["start"] and a["end"] < b["end"] for a, b in pairwise(chunks))
        units, kept, end = text.encode("utf-16-le"), "", 0
        for chunk in chunks:
            repeated = units[2 * chunk["start"] : 2 * end].decode("utf-16-le")
            assert len(encode(repeated)) <= options["overlap"]
            kept, end = kept + chunk["text"][len(repeated) :], chunk["end"]
        assert re.sub(r"\s", "", kept) == re.sub(r"\s", "", text)
        assert len(chunks) <= 1 + 3 * len(encode(text)) / options["maxTokens"], json.dumps(text[:40])


def test_splits_that_cannot_be_made(page, site):
    with_vocabulary(site / "model", VOCABULARIES[1])
    script = """
    const model = await load('/model/', { backend: 'cpu' });
    const options = [{ maxTokens: 0 }, { maxTokens: 4, overlap: 4 }, { maxTokens: 1 }, { signal: AbortSignal.abort() }];
    options.push({ maxSentences: 0 });
    return Promise.all([model.split(), ...options.map((it) => model.split('a 👩‍👩‍👧', it))].map(failure));
    """
    causes = ["must be a string", "maxTokens", "overlap", "character at 2", "ABORTED", "maxSentences"]
    assert all(cause in refusal for cause, refusal in zip(causes, run(page, script), strict=True))
