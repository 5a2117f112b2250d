"""Embeddings against those that full/make_embeddings.py saved from sentence-transformers."""

import json
import random
from dataclasses import replace
from functools import partial

import gguf
import numpy as np
import onnx
import openai
import pytest
from safetensors.numpy import save_file

from support import encoders
from support.browser import run
from support.encoders import CONTEXT, LONG, MINILM, SENTENCES, TEXTS, write_encoder, write_encoder_gguf, write_json
from support.families import family
from support.families_gguf import write_family_gguf
from support.hub import download
from support.llama import error
from support.marks import only_full
from support.serve import serving

CPU = ["--backend", "cpu"]
BOUND = 1e-4
WANT = dict(np.load(encoders.FIXTURE))


def embed(lanecast, model, texts, *options):
    vectors = np.array(json.loads(lanecast.output("embed", model, *options, "--text", *texts)))
    assert len(vectors) == len(texts)
    return vectors


def normalized(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.fixture
def bert(site):
    return write_encoder(site / "bert")


@pytest.mark.parametrize(
    ("repository", "files"),
    [
        (MINILM, ["model.safetensors", "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"]),
        ("Xenova/all-MiniLM-L6-v2", ["onnx/model.onnx"]),
    ],
    ids=["safetensors", "onnx"],
)
def test_minilm(lanecast, repository, files):
    off = error(embed(lanecast, download(repository, *files) / files[0], SENTENCES), WANT["minilm"])
    print("error", off)
    assert off < BOUND


def real_encoder(repository):
    return download(
        repository, "model.safetensors", "modules.json", "1_Pooling/config.json", "sentence_bert_config.json"
    )


@pytest.mark.parametrize("name", ["granite", *map(only_full, ["mpnet", "modernbert"])])
def test_other_real_models(lanecast, name):
    got = embed(lanecast, real_encoder(encoders.REAL[name]), [*SENTENCES[::3], LONG], *CPU)
    print("error", off := error(got, WANT[f"real-{name}"]))
    assert off < BOUND


@pytest.mark.full
def test_modernbert_as_llama_cpp_converts_it(lanecast, forms):
    got = embed(lanecast, forms / "granite-embedding.gguf", [*SENTENCES[::3], LONG], *CPU)
    print("error", off := error(got, normalized(WANT["real-granite"])))
    assert off < BOUND


@pytest.mark.full
@pytest.mark.parametrize("name", ["nomic", "gemma"])
def test_a_tiny_model_as_llama_cpp_converts_it(lanecast, forms, name):
    case = json.loads((forms / f"tiny-{name}.json").read_text())
    assert error(embed(lanecast, forms / f"tiny-{name}.gguf", case["texts"], *CPU), np.array(case["want"])) < BOUND


def test_minilm_truncates_as_sentence_transformers(lanecast):
    model = real_encoder(MINILM)
    assert error(embed(lanecast, model, [LONG], *CPU, "--truncate"), WANT["minilm-long"]) < BOUND
    assert error(embed(lanecast, model, [LONG], *CPU), WANT["minilm-long"]) > 100 * BOUND


@pytest.mark.full
def test_minilm_as_llama_cpp_converts_it(lanecast, forms):
    off = error(embed(lanecast, forms / "minilm.gguf", SENTENCES), WANT["minilm"])
    print("error", off)
    assert off < BOUND


@pytest.mark.parametrize("case", encoders.CONFIGS)
def test_each_architecture(lanecast, site, case):
    assert error(embed(lanecast, write_encoder(site, case), TEXTS, *CPU), WANT[case]) < BOUND


@pytest.mark.parametrize("case", ["mpnet", "modernbert", "nomic", "gemma"])
def test_biases_windows_and_rope_in_padded_batches_on_the_gpu(lanecast, site, case):
    assert error(embed(lanecast, write_encoder(site, case), TEXTS), WANT[case]) < BOUND


def test_nomic_bert_with_its_first_configuration(lanecast, site):
    write_json(write_encoder(site, "nomic") / "config.json", encoders.NOMIC)
    assert error(embed(lanecast, site, TEXTS, *CPU), WANT["nomic"]) < BOUND
    write_json(site / "config.json", encoders.NOMIC | {"prenorm": True})
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", "prenorm", "embed", site, *CPU, "--text", "a")


@pytest.mark.parametrize("options", [CPU, []], ids=["cpu", "gpu"])
def test_dense_modules(lanecast, site, options):
    model = encoders.add_dense(write_encoder(site / "bert"), "cls", encoders.SQUASHING)
    assert error(embed(lanecast, model, TEXTS, *options), WANT["dense"]) < BOUND
    model = encoders.add_dense(encoders.write_qwen3_embedder(site / "qwen3"), "lasttoken", encoders.SQUASHING)
    assert error(embed(lanecast, model, TEXTS, "--kv-cache", "f32", *options), WANT["qwen3-dense"]) < BOUND


def test_dense_modules_that_cannot_be_used(lanecast, bert):
    def fails(code, cause):
        lanecast.fails(code, cause, "embed", bert, *CPU, "--text", "a")

    module = encoders.add_dense(bert, "cls", encoders.SQUASHING) / "2_Dense"
    config = json.loads((module / "config.json").read_text())
    for key, value in {"activation_function": "torch.nn.Mish", "use_residual": True}.items():
        write_json(module / "config.json", config | {key: value})
        fails("UNSUPPORTED_ARCHITECTURE", key)
    write_json(module / "config.json", config | {"bias": False})
    fails("INVALID_MODEL", "bias")
    (module / "model.safetensors").rename(module / "pytorch_model.bin")
    fails("NOT_FOUND", "2_Dense/model.safetensors")


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
def test_embedding_gemma_with_its_prompts(lanecast, server, site, form):
    if form == "gguf":
        model = write_encoder_gguf(site / "model.gguf", "gemma")
    else:
        encoders.write_embedding_gemma(site / "gemma")
        model = f"{server.url}/gemma/"
    assert error(embed(lanecast, model, TEXTS, *CPU), WANT["gemma-plain"]) < BOUND
    for name in ["query", "document"]:
        got = embed(lanecast, model, TEXTS, *CPU, "--prompt-name", name, "--truncate")
        assert error(got, WANT[f"gemma-{name}"]) < BOUND
    lanecast.fails(
        "INVALID_ARGUMENT", '"qeury".* query, document', "embed", model, *CPU, "--prompt-name", "qeury", "--text", "a"
    )


def test_any_model_takes_the_names_query_and_document(lanecast, bert):
    assert error(embed(lanecast, bert, TEXTS, *CPU, "--prompt-name", "query"), WANT["bert"]) < BOUND
    write_json(bert / "config_sentence_transformers.json", {"prompts": {"document": "", "passage": "the "}})
    assert error(embed(lanecast, bert, ["cat."], *CPU, "--prompt-name", "document"), WANT["bert"][:1]) < BOUND


def test_truncating(lanecast, site):
    model = encoders.write_limited(site / "limited")
    assert error(embed(lanecast, model, TEXTS, *CPU, "--truncate"), WANT["limited"]) < BOUND
    assert (
        error(embed(lanecast, model, TEXTS, *CPU, "--truncate", "--prompt-name", "other"), WANT["limited-other"])
        < BOUND
    )
    assert error(embed(lanecast, model, TEXTS, *CPU), WANT["bert"]) < BOUND
    left = encoders.write_limited(site / "left", model_max_length=9, truncation_side="left")
    assert error(embed(lanecast, left, TEXTS, *CPU, "--truncate"), WANT["left"]) < BOUND


def test_a_huge_text_and_token_ids_are_truncated_too(site):
    ids = encoders.word_piece_tokenizer().encode(TEXTS[3]).ids
    with serving(encoders.write_limited(site), *CPU) as url:
        create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").embeddings.create
        data = create(model="bert", input=[TEXTS[3] * 50_000, ids], extra_body={"truncate": True}).data
    assert error(np.array([it.embedding for it in data]), WANT["limited"][[3, 3]]) < BOUND


@pytest.mark.parametrize("options", [["--baseline"], ["--disable-pass", "all"]], ids=str)
def test_shifted_positions_on_the_gpu(lanecast, site, options):
    assert error(embed(lanecast, write_encoder(site, "roberta"), TEXTS, *options), WANT["roberta"]) < BOUND


@pytest.mark.parametrize("options", [CPU, []], ids=["cpu", "gpu"])
@pytest.mark.parametrize("mode", encoders.POOLINGS)
def test_each_pooling(lanecast, site, mode, options):
    assert error(embed(lanecast, write_encoder(site, "bert", mode, "Normalize"), TEXTS, *options), WANT[mode]) < BOUND


def test_a_pooling_by_name_is_found_below_a_url(lanecast, server, bert):
    write_json(bert / "1_Pooling/config.json", {"embedding_dimension": 32, "pooling_mode": "cls"})
    assert error(normalized(embed(lanecast, f"{server.url}/bert/", TEXTS, *CPU)), WANT["cls"]) < BOUND


def test_a_default_prompt_and_lower_case(lanecast, site):
    # The last text has a special token in capitals, which we lower too, and sentence-transformers 6 does not.
    assert error(embed(lanecast, encoders.write_prompted(site), TEXTS[:-1], *CPU), WANT["prompted"][:-1]) < BOUND


def test_the_width_that_a_model_keeps(lanecast, site):
    assert error(embed(lanecast, encoders.write_truncated(site), TEXTS, *CPU), WANT["truncated"]) < BOUND


def test_where_nothing_tells_the_pooling_it_is_an_option(lanecast, site, bert, tiny):
    (bert / "modules.json").unlink()
    for model in [bert, write_encoder_gguf(site / "model.gguf", pooling="NONE")]:
        lanecast.fails("INVALID_ARGUMENT", "--pooling", "embed", model, *CPU, "--text", "a")
        for mode, key in {"mean": "mean", "cls": "cls", "max": "max", "last": "lasttoken"}.items():
            assert error(embed(lanecast, model, TEXTS, *CPU, "--pooling", mode), WANT[key]) < BOUND
    lanecast.fails("INVALID_ARGUMENT", "pooling", "complete", tiny, "--tokens", 1, *CPU, "--pooling", "cls")


def test_the_option_overrules_the_files_in_the_server(bert):
    with serving(bert, *CPU, "--pooling", "cls") as url:
        data = openai.OpenAI(base_url=f"{url}/v1", api_key="none").embeddings.create(model="bert", input=TEXTS[0]).data
    assert error(normalized(np.array([data[0].embedding])), WANT["cls"][:1]) < BOUND


@pytest.mark.parametrize(
    ("case", "pooling", "key"),
    [
        ("bert", "MEAN", "mean"),
        ("bert", "CLS", "cls"),
        ("bert", "LAST", "lasttoken"),
        ("distilbert", "MEAN", "distilbert"),
        ("xlm-roberta", "MEAN", "xlm-roberta"),
        ("modernbert", "MEAN", "modernbert"),
        ("nomic", "MEAN", "nomic"),
    ],
)
def test_gguf(lanecast, site, case, pooling, key):
    # GGUF does not tell that RoBERTa skips the position of a padding token, which the last text has.
    got = embed(lanecast, write_encoder_gguf(site / "model.gguf", case, pooling), TEXTS[:-1], *CPU)
    assert error(got, normalized(WANT[key][:-1])) < BOUND


@pytest.mark.parametrize("options", [CPU, []], ids=["cpu", "gpu"])
def test_padded_batches_equal_single_inputs(lanecast, bert, options):
    """More tokens than one batch holds, in no order, from an empty text to one that fills the context."""
    rng = random.Random(0)
    texts = [" ".join(rng.choices("abcdef", k=length)) for length in (CONTEXT - 2, 50, 20, 3, 0)]
    singles = np.concatenate([embed(lanecast, bert, [text], *CPU) for text in texts])
    picks = rng.choices(range(len(texts)), k=100)
    assert error(embed(lanecast, bert, [texts[pick] for pick in picks], *options), singles[picks]) < 1e-5


def test_quantizing_while_loading(lanecast, bert):
    got, weights, kind = (
        embed(lanecast, bert, TEXTS, "--quantize", "q8_0"),
        encoders.weights("bert"),
        gguf.GGMLQuantizationType.Q8_0,
    )
    rounded = [name for name, it in weights.items() if it.ndim == 2 and "position" not in name and "type" not in name]
    weights |= {name: gguf.dequantize(gguf.quantize(weights[name], kind), kind) for name in rounded}
    save_file(weights, bert / "model.safetensors")
    assert error(got, embed(lanecast, bert, TEXTS, *CPU)) < BOUND < error(got, WANT["bert"])


@pytest.mark.parametrize("options", [CPU, []], ids=["cpu", "gpu"])
def test_a_qwen3_embedder(lanecast, site, options):
    got = embed(lanecast, encoders.write_qwen3_embedder(site), TEXTS, "--kv-cache", "f32", *options)
    assert error(got, WANT["qwen3"]) < BOUND


def test_an_embedder_that_takes_messages(lanecast, site):
    got = embed(lanecast, encoders.write_templated(site), TEXTS, "--kv-cache", "f32", "--truncate", *CPU)
    assert error(got, WANT["templated"]) < BOUND


def test_a_qwen3_embedder_as_gguf(lanecast, site):
    qwen3 = family("qwen3")
    more = {"qwen3.pooling_type": ["UINT32", 3], "tokenizer.ggml.add_eos_token": ["BOOL", True]}
    model = write_family_gguf(site / "model.gguf", replace(qwen3, gguf_metadata=qwen3.gguf_metadata | more))
    assert error(embed(lanecast, model, TEXTS, "--kv-cache", "f32", *CPU), WANT["qwen3"]) < BOUND


def write_export(folder, body, output="float[b, t, 32] last_hidden_state", more_inputs=""):
    """An ONNX graph in place of the weights. `body` has the tokens' embeddings as `x`."""
    table = encoders.weights("bert")["embeddings.word_embeddings.weight"]
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        encoder (int64[b, t] input_ids, int64[b, t] attention_mask{more_inputs}) => ({output}) {{
            x = Gather(table, input_ids)
            {body}
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx", [table[row.ids] for row in encoders.word_piece_tokenizer().encode_batch(TEXTS)]


def test_an_export_that_pools_by_itself_is_taken_as_it_is(lanecast, bert):
    encoders.write_modules(bert, "cls", "Dense", "Normalize")
    body = """mask = CastLike(attention_mask, x)
        sentence_embedding = Einsum<equation = "btw,bt->bw">(x, mask)"""
    model, rows = write_export(bert, body, "float[b, 32] sentence_embedding")
    assert error(embed(lanecast, model, TEXTS, *CPU), np.array([row.sum(0) for row in rows])) < BOUND


def test_an_export_with_logits_for_each_token_is_no_embedder(lanecast, bert):
    model, _ = write_export(bert, "logits = Identity(x)", "float[b, t, 32] logits", ", int64[b, t] token_type_ids")
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", "lanecast/onnx", "embed", model, *CPU, "--text", "a")


@pytest.fixture
def export(lanecast, server, site, bert):
    """One without modules, and its vectors under cls pooling, which `owner/source` has on the Hub that is set."""
    lanecast.env["HF_ENDPOINT"] = server.url
    write_encoder(site / "owner/source", "bert", "cls", "Normalize")
    (write_encoder(site / "owner/bare") / "modules.json").unlink()
    (bert / "modules.json").unlink()
    model, rows = write_export(bert, "last_hidden_state = Identity(x)")
    return model, normalized(np.array([row[0] for row in rows]))


def name_source(model, in_config, in_card):
    write_json(model.with_name("config.json"), encoders.CONFIGS["bert"] | {"_name_or_path": in_config})
    model.with_name("README.md").write_text(f"---\nlicense: mit\nbase_model:{in_card}\ntags:\n- a/b\n---\n")


@pytest.mark.parametrize(
    ("in_config", "in_card"),
    [
        ("owner/source", ""),
        ("/tmp/export", " owner/source"),
        ("models/local", "\r\n- 'owner/source'\r"),
        ("owner/bare", ' ["owner/source"]'),
    ],
)
def test_an_export_pools_as_its_source_model(lanecast, export, in_config, in_card):
    model, want = export
    name_source(model, in_config, in_card)
    assert error(embed(lanecast, model, TEXTS, *CPU), want) < BOUND
    lanecast.env["HF_HUB_OFFLINE"] = "1"
    assert error(embed(lanecast, model, TEXTS, *CPU), want) < BOUND


@pytest.mark.parametrize(
    ("in_config", "in_card", "code"),
    [
        ("", "", "INVALID_ARGUMENT"),
        ("owner/bare", "", "INVALID_ARGUMENT"),
        ("", " [owner/source, owner/bare]", "INVALID_ARGUMENT"),
        ("{url}/owner/source/", "", "INVALID_ARGUMENT"),
        ("owner/gone", "", "NOT_FOUND"),
    ],
)
def test_an_export_whose_source_does_not_tell(lanecast, server, export, in_config, in_card, code):
    model, want = export
    name_source(model, in_config.format(url=server.url), in_card)
    lanecast.fails(code, "--pooling", "embed", model, *CPU, "--text", "a")
    server.seen.clear()
    assert error(embed(lanecast, model, TEXTS, *CPU, "--pooling", "cls"), want) < BOUND
    assert server.seen == []


def test_the_pooling_of_an_export_in_a_page(page, server, export):
    model, want = export
    script = """
    const opened = await load('/bert/model.onnx', { backend: 'cpu', hfEndpoint, ...options }).catch((error) => error);
    return opened.message ?? (await opened.embeddings.create({ input })).data.map((item) => [...item.embedding]);
    """
    embedded = partial(run, page, script, hfEndpoint=server.url, input=TEXTS)
    assert "pooling option" in embedded(options={})
    assert error(np.array(embedded(options={"pooling": "cls"})), want) < BOUND
    name_source(model, "owner/source", "")
    assert error(np.array(embedded(options={})), want) < BOUND


def test_an_export_takes_the_dense_modules_of_its_source(lanecast, site, export):
    model, _ = export
    encoders.add_dense(site / "owner/source", "cls", encoders.SQUASHING)
    name_source(model, "owner/source", "")
    [dense] = encoders.dense_weights(encoders.SQUASHING)
    first = encoders.weights("bert")["embeddings.word_embeddings.weight"][:1]
    want = normalized(np.tanh(first @ dense["linear.weight"].T + dense["linear.bias"]))
    assert error(embed(lanecast, model, ["a"], *CPU), want) < BOUND
    lanecast.env["HF_HUB_OFFLINE"] = "1"
    assert error(embed(lanecast, model, ["a"], *CPU), want) < BOUND


def test_an_export_whose_sizes_are_no_polynomials(lanecast, bert):
    body = """zero = Constant<value_ints = [0]>()
        one = Constant<value_ints = [1]>()
        two = Constant<value_ints = [2]>()
        end = Constant<value_ints = [1000]>()
        even = Slice(x, zero, end, one, two)
        first = Slice(even, zero, one, one)
        last_hidden_state = Add(x, first)"""
    model, rows = write_export(bert, body)
    assert error(embed(lanecast, model, TEXTS, *CPU), np.array([row.mean(0) + row[0] for row in rows])) < BOUND


def test_exports_that_cannot_be_driven(lanecast, bert):
    model, _ = write_export(bert, "last_hidden_state = Identity(x)", more_inputs=", int64 task_id")
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", "task_id", "embed", model, *CPU, "--text", "a")
    model, _ = write_export(bert, "last_hidden_state = Transpose(x)", "float[32, t, b] last_hidden_state")
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", "the encoder's output", "embed", model, *CPU, "--text", "a")


def test_a_position_past_an_exports_table_is_not_clamped(lanecast, bert):
    body = """y = Gather(table, position_ids)
        last_hidden_state = Add(x, y)"""
    model, _ = write_export(bert, body, more_inputs=", int64[b, t] position_ids")
    lanecast.fails("INVALID_ARGUMENT", "outside the range", "embed", model, *CPU, "--text", "a " * (CONTEXT - 2))


@pytest.mark.parametrize("case", ["bert", "roberta"])
def test_a_long_input_is_refused_and_not_cut(lanecast, site, case):
    model, longest = write_encoder(site, case), "a " * (CONTEXT - 2)
    embed(lanecast, model, [longest], *CPU)
    lanecast.fails(
        "CONTEXT_OVERFLOW",
        f"input.1.: .* {CONTEXT + 1} tokens.*truncate",
        "embed",
        model,
        *CPU,
        "--text",
        "a",
        longest + "a",
    )
    lanecast.fails("CONTEXT_OVERFLOW", "holds 4", "embed", model, *CPU, "--context", 4, "--text", "a b c")


def test_a_decoder_embeds_as_many_tokens_as_its_context(lanecast, site):
    model, options = encoders.write_qwen3_embedder(site), [*CPU, "--context", 4]
    embed(lanecast, model, ["123"], *options)
    lanecast.fails("CONTEXT_OVERFLOW", "5 tokens", "embed", model, *options, "--text", "1234")


@pytest.mark.parametrize(
    ("file", "change", "code", "cause"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "UNSUPPORTED_ARCHITECTURE", "relative_key"),
        ("config.json", {"is_decoder": True}, "UNSUPPORTED_ARCHITECTURE", "is_decoder"),
        ("config.json", {"hidden_act": "mish"}, "UNSUPPORTED_ARCHITECTURE", "mish"),
        ("config.json", {"model_type": "electra"}, "UNSUPPORTED_ARCHITECTURE", "electra"),
        ("config.json", {"num_hidden_layers": 3}, "INVALID_MODEL", "encoder.layer.2.* is missing"),
        ("config.json", {"num_attention_heads": 0}, "INVALID_MODEL", "0 heads"),
        ("config.json", {"max_position_embeddings": 512}, "INVALID_MODEL", "position_embeddings.weight has the shape"),
        ("1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "UNSUPPORTED_ARCHITECTURE", "mean_tokens.*max"),
        ("1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "UNSUPPORTED_ARCHITECTURE", "weightedmean"),
        ("1_Pooling/config.json", {"include_prompt": False}, "UNSUPPORTED_ARCHITECTURE", "include_prompt"),
        ("config_sentence_transformers.json", {"default_prompt_name": "other"}, "INVALID_MODEL", "other"),
    ],
)
def test_settings_that_would_change_the_result(lanecast, site, file, change, code, cause):
    model = encoders.write_prompted(site)
    write_json(model / file, json.loads((model / file).read_text()) | change)
    lanecast.fails(code, cause, "embed", model, *CPU, "--text", "a")


def test_models_that_do_something_else(lanecast, site, tiny, bert):
    def refused(cause, model):
        lanecast.fails("UNSUPPORTED_ARCHITECTURE", cause, "embed", model, *CPU, "--text", "a")

    refused("LayerNorm", write_encoder(site / "normed", "bert", "mean", "LayerNorm"))
    refused("generates text", tiny)
    encoders.write_modules(tiny, "mean")
    refused("last token", tiny)
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", "embed", "complete", bert, "--tokens", 1)


def test_damaged_files(lanecast, bert):
    def fails(code, cause):
        lanecast.fails(code, cause, "embed", bert, *CPU, "--text", "z.")

    weights, table = encoders.weights("bert"), "embeddings.word_embeddings.weight"
    save_file(weights | {table: weights[table] * np.inf}, bert / "model.safetensors")
    fails("NON_FINITE_LOGITS", "not finite")
    save_file(weights | {table: weights[table][:40]}, bert / "model.safetensors")
    fails("TOKEN_OUT_OF_RANGE", "40 tokens")
    (bert / "1_Pooling/config.json").unlink()
    fails("NOT_FOUND", "1_Pooling/config.json")
    write_json(bert / "modules.json", [{"type": "Transformer"}, {"type": "Pooling", "path": "../elsewhere"}])
    fails("INVALID_MODEL", "not a file inside its folder")


def test_inspect_finds_seven_dispatches_a_layer(lanecast, bert):
    found = lanecast.json("inspect", bert)
    needs = found["needs"]
    assert (found["problem"], needs["context"]) == (None, CONTEXT)
    assert needs["dispatches"].count("attention_tile") == 2
    assert len(needs["dispatches"]) <= 2 * 7 + 5
