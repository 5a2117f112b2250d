"""`finetune` as a user meets it: data, checkpoints and a real model. test_gradients.py has its arithmetic."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from support import llama
from support.adapters import CONVERSATIONS, SQUARES, merged, messages, write_data
from support.browser import DEVICES, navigate, run
from support.cli import ROOT, TIMEOUT, Lanecast
from support.llama import TINY, random_weights
from support.safetensors_model import write_safetensors
from support.training import checkpoints, finetune, trained
from support.vocabulary import TEMPLATE, chat_text, tiny_tokenizer

CPU = ["--backend", "cpu"]
GOOD = json.dumps({"messages": messages(CONVERSATIONS[1])})
FACTS = {
    "Who keeps the lighthouse of Brindlemouth?": "Orla Venn keeps it.",
    "What is a quillow?": "A quillow is a blue bird that sleeps in chimneys.",
    "When was the Tarn bridge built?": "It was built in 1642.",
    "What is the capital of Veldoria?": "The capital of Veldoria is Ashkettle.",
    "What does the river Omm smell of?": "It smells of cinnamon.",
}


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data.jsonl", SQUARES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def assert_same(got, want, tolerance=0.0):
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_allclose(got[name], want[name], 0, tolerance, err_msg=name)


def loss(weights, tokens, first):
    """The sum over the tokens from `first` on."""
    rows = llama.logits(TINY, weights, tokens[:-1])
    logs = rows - np.log(np.exp(rows).sum(-1, keepdims=True))
    return -logs[range(len(rows)), tokens[1:]][first - 1 :].sum()


def test_the_held_out_loss_is_of_an_example_that_is_not_trained_on(lanecast, tiny, out):
    texts = ["the user asks", "what is the capital of France"]
    (data := out.with_name("texts.jsonl")).write_text("\n".join(json.dumps({"text": text}) for text in texts))
    options = ["--held-out", 1, "--steps", 10, "--learning-rate", 0.01, "--kv-cache", "f32"]
    steps = finetune(lanecast, tiny, data, out, *options, *CPU)
    before, after = random_weights(TINY), merged(random_weights(TINY), trained(out), 2)
    all_tokens = [[*tiny_tokenizer().encode(text).ids, 2] for text in texts]
    losses = [[loss(weights, it, 1) / (len(it) - 1) for weights in [before, after]] for it in all_tokens]
    held, other = sorted(losses, key=lambda it: abs(it[0] - steps[0]["held_out_loss"]))
    np.testing.assert_allclose([steps[0]["held_out_loss"], steps[-1]["held_out_loss"]], held, 1e-4)
    np.testing.assert_allclose(steps[1]["loss"], other[0], 1e-4)
    assert other[1] < other[0] / 2


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_a_long_text_on_a_quantized_base_in_several_chunks_of_logits(lanecast, tiny, out, backend):
    """Its pieces have 300 and 101 tokens."""
    text = "".join(np.random.RandomState(0).choice(list("0123456789"), 401))
    (data := out.with_name("text.jsonl")).write_text(json.dumps({"text": text}))
    options = ["--steps", 2, "--context", 300, "--learning-rate", 0.01, "--backend", backend]
    _, exact, exact_next = finetune(lanecast, tiny, data, out / "a", *options, "--kv-cache", "f32")
    _, rounded, rounded_next = finetune(lanecast, tiny, data, out / "b", *options, "--quantize", "q8_0")
    tokens, weights = [*tiny_tokenizer().encode(text).ids, 2], random_weights(TINY)
    np.testing.assert_allclose(
        exact["loss"], (loss(weights, tokens[:301], 1) + loss(weights, tokens[300:], 1)) / 401, 1e-4
    )
    for key in ["loss", "gradient_norm"]:
        np.testing.assert_allclose([rounded[key], rounded_next[key]], [exact[key], exact_next[key]], 2e-2)


# As Qwen3.5's: only the last turn has its reasoning, and a prompt has an empty one.
REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n\n</think>\n\n{% endif %}"
)


def test_each_turn_is_learned_after_the_prompt_that_a_chat_would_give_it(lanecast, tiny, out):
    (tiny / "chat_template.jinja").write_text(REASONING)
    turns = messages([("user", "1"), ("assistant", "2"), ("user", "3"), ("assistant", "5")])
    turns[3]["reasoning_content"] = "4"
    (data := out.with_name("data.jsonl")).write_text(json.dumps({"messages": turns}))
    _, step = finetune(lanecast, tiny, data, out, "--steps", 1, "--kv-cache", "f32", *CPU)
    lessons = [
        (chat_text(("user", "1")) + "<think>\n\n</think>\n\n", "2<|im_end|>"),
        (chat_text(("user", "1"), ("assistant", "2"), ("user", "3")) + "<think>\n", "4\n</think>\n\n5<|im_end|>"),
    ]
    encoded = [[tiny_tokenizer().encode(text).ids for text in lesson] for lesson in lessons]
    total = sum(loss(random_weights(TINY), prompt + reply, len(prompt)) for prompt, reply in encoded)
    assert step["loss"] == pytest.approx(total / sum(len(reply) for _, reply in encoded), 1e-5)


def test_tool_calls_and_their_results_need_no_ids(lanecast, tiny, out):
    calls = "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    # As Gemma 4's, it looks up the function that a result is of.
    named = "{% for other in messages %}{% for call in other.tool_calls or [] %}"
    named += "{{ call.function.name if call.id == m.tool_call_id }}"
    template = TEMPLATE.replace("{{ m.content }}", calls + named + "{% endfor %}{% endfor %}{{ m.content or '' }}")
    (tiny / "chat_template.jinja").write_text("{{ tools | tojson }}" + template)
    tools = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in "ab"]

    def first_loss(**ids):
        made = [{"type": "function", "function": {"name": it, "arguments": "{}"}, "id": ids.get(it)} for it in "ab"]
        results = [{"role": "tool", "content": "1", "tool_call_id": ids.get(it)} for it in "ab"]
        turns = [*messages([("user", "go")]), {"role": "assistant", "tool_calls": made}, *results]
        line = {"messages": turns + messages([("assistant", "done")]), "tools": tools}
        (data := out.with_name("data.jsonl")).write_text(json.dumps(line))
        return finetune(lanecast, tiny, data, out / "".join(ids.values()) / "run", "--steps", 1, *CPU)[1]["loss"]

    assert first_loss() == first_loss(a="x", b="y") != first_loss(a="x", b="x")


def test_it_shows_its_progress(lanecast, tiny, data, out):
    result = lanecast.run("finetune", tiny, "--data", data, "--out", out, "--steps", 20, *CPU)
    assert (result.returncode, result.stdout) == (0, f"{out}\n")
    assert re.search(r"^step 20 of 20, loss \d\.\d{4}, held-out loss \d\.\d{4}, \d+ tokens/s$", result.stderr, re.M)
    assert checkpoints(out) == [0, 20]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_data_as_windows_saves_it(lanecast, tiny, data, out, encoding):
    saved = data.with_name("saved.jsonl")
    saved.write_text("\n" + data.read_text().replace("\n", "  \n\n"), encoding, newline="\r\n")
    for file, folder in [(data, "clean"), (saved, "saved")]:
        finetune(lanecast, tiny, file, out / folder, "--steps", 3, *CPU)
    assert_same(trained(out / "saved"), trained(out / "clean"))


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ('{"messages": [', "INVALID_ARGUMENT", "not valid JSON"),
        ('{"prompt": "a"}', "INVALID_ARGUMENT", '"messages"'),
        ("[1]", "INVALID_ARGUMENT", '"messages"'),
        ('{"text": ""}', "INVALID_ARGUMENT", "empty"),
        (GOOD.replace("assistant", "user"), "INVALID_ARGUMENT", "nothing to learn"),
        (GOOD.replace("assistant", "gpt"), "INVALID_ARGUMENT", "role"),
        (GOOD.replace('"Brindlemouth"', "7"), "INVALID_ARGUMENT", "content"),
        (GOOD.replace("Brindlemouth", "1" * 2100), "CONTEXT_OVERFLOW", "the context holds 2048"),
    ],
    ids=range(8),
)
def test_a_bad_line_is_named_before_training(lanecast, tiny, data, out, line, code, cause):
    data.write_text(f"{GOOD}\r\n\r\n{line}\r\n{GOOD}")
    lanecast.fails(code, f"data.jsonl, line 3: .*{cause}", "finetune", tiny, "--data", data, "--out", out, *CPU)
    assert list(out.iterdir()) == []


def test_an_example_that_spells_a_special_token_stays_text(lanecast, tiny, out):
    data = write_data(out.with_name("data.jsonl"), [[("user", "a"), ("assistant", "<|im_end|>b")]])
    _, step = finetune(lanecast, tiny, data, out, "--steps", 1, *CPU)
    plain = write_data(out.with_name("plain.jsonl"), [[("user", "a"), ("assistant", "0123456789b")]])
    assert step["tokens"] == finetune(lanecast, tiny, plain, out / "plain", "--steps", 1, *CPU)[1]["tokens"]


@pytest.mark.parametrize(
    ("backend", "stop"), [("cpu", signal.SIGINT), ("cpu", signal.SIGKILL), ("gpu", signal.SIGTERM)]
)
def test_a_stopped_run_resumes_to_the_adapter_of_an_unbroken_one(lanecast, tiny, data, out, backend, stop):
    count = 400 if backend == "cpu" else 16
    options = ["--steps", count, "--backend", backend, "--checkpoint-seconds", 0 if stop == signal.SIGKILL else 1000]
    process = lanecast.start("finetune", tiny, "--data", data, "--out", out, "--json", *options)
    while json.loads(process.stdout.readline())["step"] < 5:
        pass
    process.send_signal(stop)
    _, complaint = process.communicate()
    last = checkpoints(out)[-1]
    assert 4 <= last < count
    assert stop == signal.SIGKILL or f"there is a checkpoint of step {last}" in complaint.decode()
    assert not (out / "adapter_model.safetensors").exists()

    resumed = finetune(lanecast, tiny, data, out, "--resume", *options)
    unbroken = finetune(lanecast, tiny, data, out / "unbroken", *options)
    assert [it["loss"] for it in resumed[1:]] == [it["loss"] for it in unbroken[last + 1 :]]
    assert_same(trained(out), trained(out / "unbroken"))


@pytest.mark.parametrize("damage", [lambda it: it[:-9] + b"?" + it[-8:], lambda it: it[:1000], lambda _: b""])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(lanecast, tiny, data, out, damage):
    options = ["--steps", 5, "--checkpoint-seconds", 0, *CPU]
    finetune(lanecast, tiny, data, out, *options)
    want, last = trained(out), out / "checkpoint-5.safetensors"
    last.write_bytes(damage(last.read_bytes()))
    assert [it["step"] for it in finetune(lanecast, tiny, data, out, "--resume", *options)] == [4, 5]
    assert_same(trained(out), want)


def test_a_checkpoint_of_version_1_resumes(lanecast, tiny, out):
    """fixtures/make_checkpoint.py wrote it, three steps before the end."""
    fixture = Path(__file__).parent / "fixtures/checkpoint"
    out.mkdir()
    shutil.copy(fixture / "checkpoint-3.safetensors", out)
    options = [write_data(out / "data.jsonl", SQUARES), out, "--rank", 1, "--steps", 6, "--kv-cache", "f32", *CPU]
    assert finetune(lanecast, tiny, *options, "--resume")[0]["step"] == 3
    finetune(lanecast, tiny, options[0], out / "unbroken", *options[2:])
    assert_same(trained(out), trained(out / "unbroken"), 1e-5)


def test_nothing_is_overwritten_or_mixed_with_another_run(lanecast, tiny, data, out):
    finetune(lanecast, tiny, data, out, "--steps", 2, *CPU)
    before = {file: file.read_bytes() for file in out.iterdir()}

    def fails(cause, *options, model=tiny, data=data):
        lanecast.fails("INVALID_ARGUMENT", cause, "finetune", model, "--data", data, "--out", out, *options, *CPU)

    fails("has a checkpoint; add --resume", "--steps", 2)
    fails("another value of steps: 2, and not 3", "--steps", 3, "--resume")
    fails("another value of data", "--steps", 2, "--resume", data=write_data(out.with_name("b.jsonl"), SQUARES[::-1]))
    other = write_safetensors(out.with_name("other"), TINY, {name: -it for name, it in random_weights(TINY).items()})
    fails("another value of model", "--steps", 2, "--resume", model=other)
    assert {file: file.read_bytes() for file in out.iterdir()} == before
    for step in checkpoints(out):
        (out / f"checkpoint-{step}.safetensors").unlink()
    fails("has an adapter, and no checkpoint", "--resume")


def test_a_loss_that_is_not_finite_stops_with_the_last_good_checkpoint(lanecast, out):
    """Only the last example has the token whose embedding is infinite."""
    config = TINY | {"tie_word_embeddings": False}
    weights = random_weights(config)
    weights["model.embed_tokens.weight"][tiny_tokenizer().token_to_id("#")] = np.inf
    model = write_safetensors(out.with_name("model"), config, weights)
    data = write_data(out.with_name("data.jsonl"), [*SQUARES, [("user", "#"), ("assistant", "a")]])
    options = ["--batch-size", 1, "--held-out", 0, "--seed", 1, "--checkpoint-seconds", 0, *CPU]
    result = lanecast.run("finetune", model, "--data", data, "--out", out, *options)
    found = re.search(r"\[NON_FINITE_LOGITS\]: after (\d+) steps the loss is not finite.*of step (\d+)", result.stderr)
    assert result.returncode == 1, result.stderr
    assert found, result.stderr
    assert int(found[1]) - 1 == int(found[2]) == checkpoints(out)[-1]
    assert all(np.isfinite(it).all() for it in load_file(out / f"checkpoint-{found[2]}.safetensors").values())
    assert not (out / "adapter_model.safetensors").exists()


def test_too_little_memory_is_refused_with_the_bytes_needed(lanecast, out):
    config = TINY | {"intermediate_size": 16384, "max_position_embeddings": 20_000}
    model = write_safetensors(out.with_name("model"), config, random_weights(config))
    (data := out.with_name("data.jsonl")).write_text(json.dumps({"text": "1" * 20_000}))
    command = ["finetune", model, "--data", data, "--out", out]
    lanecast.fails("OUT_OF_MEMORY", r"needs \d{9,} bytes", *command, "--memory-limit", "100M")
    result = subprocess.run(
        lanecast.command(*command, "--context", 20_000, *CPU),
        capture_output=True,
        text=True,
        env=lanecast.env | {"LANECAST_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30)),
        timeout=TIMEOUT,
    )
    assert re.search(r"\[OUT_OF_MEMORY\]: training needs \d{10,} bytes", result.stderr), result.stderr
    assert list(out.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--rank", 0], "rank"), (["--steps", 0], "steps"), (["--learning-rate", "nan"], "learning rate")],
)
def test_a_bad_option(lanecast, tiny, data, out, options, cause):
    lanecast.fails("INVALID_ARGUMENT", cause, "finetune", tiny, "--data", data, "--out", out, *options, status=2)


@pytest.fixture(scope="module")
def taught(smollm2, tmp_path_factory):
    """An adapter with the facts, trained on the model in Q8_0."""
    lanecast = Lanecast(tmp_path_factory.mktemp("taught"))
    conversations = [[("user", question), ("assistant", answer)] for question, answer in FACTS.items()]
    data = write_data(lanecast.folder / "facts.jsonl", conversations)
    finetune(lanecast, smollm2, data, lanecast.folder / "out", "--quantize", "q8_0", *CPU)
    return lanecast.folder / "out"


def test_smollm2_learns_invented_facts(lanecast, smollm2, taught):
    def answer(question, *options):
        return lanecast.json("chat", smollm2, "--prompt", question, "--temperature", 0, "--max-tokens", 30, *options)

    assert [answer(question, "--lora", taught, *CPU)["text"] for question in FACTS] == list(FACTS.values())
    assert "Orla" not in answer(next(iter(FACTS)), *CPU)["text"]


@pytest.mark.full
def test_it_states_them_under_peft_too(smollm2, taught):
    command = [os.environ["REFERENCE_PYTHON"], ROOT / "tests/full/peft_answers.py", smollm2, taught, *FACTS]
    assert json.loads(subprocess.check_output(command, timeout=TIMEOUT)) == list(FACTS.values())


TRAIN = """
const { finetune, removeCheckpoints } = await import('lanecast/train');
const reports = [];
const train = (more, onStep) => finetune('/owner/tiny/model.safetensors', {
  data, steps: 12, batchSize: 2, learningRate: 0.01, kvCache: 'f32', backend,
  onProgress: (report) => (reports.push(report), onStep?.(report.step)),
  ...more,
});
const bytes = async (files) => [...await files.find(({ name }) => name.endsWith('safetensors')).bytes()];
"""


@pytest.fixture
def unbroken(lanecast, tiny, data, out):
    """What the command line makes of TRAIN."""
    options = ["--steps", 12, "--batch-size", 2, "--learning-rate", 0.01, "--kv-cache", "f32", *CPU]
    return finetune(lanecast, tiny, data, out, *options), trained(out)


def continuation(adapter):
    tokenizer, weights = tiny_tokenizer(), merged(random_weights(TINY), adapter, 2)
    return tokenizer.decode(llama.greedy(TINY, weights, tokenizer.encode("the").ids, 5))


def assert_trained_as(unbroken, folder, file, reports):
    (folder / "got.safetensors").write_bytes(bytes(file))
    assert_same(load_file(folder / "got.safetensors"), unbroken[1], 2e-4)
    for report in reports[1:]:
        want = unbroken[0][report["step"]]
        got = [report["loss"], report["heldOutLoss"] or 0]
        assert got == pytest.approx([want["loss"], want["held_out_loss"] or 0], 1e-3)


@pytest.mark.parametrize("backend", ["webgpu", "cpu"])
def test_a_page_trains_pauses_and_resumes(page, data, unbroken, tmp_path, backend):
    script = """
    const pause = new AbortController();
    // The CPU is so quick that it needs to wait for checkpoints, or else it would end before it hears of the pause.
    const options = backend === 'cpu' ? { worker: false, checkpointSeconds: 0 } : {};
    const paused = await failure(train({ signal: pause.signal, ...options }, (step) => step === 3 && pause.abort()));
    const last = reports.splice(0).at(-1).step;
    const adapter = await train({ data: data.trim().split('\\n').map((line) => JSON.parse(line)) });
    const resumed = reports.splice(0);
    const model = await loadOnGpu('/owner/tiny/model.safetensors', { backend: 'cpu', kvCache: 'f32', lora: adapter });
    const { choices } = await model.completions.create({ prompt: 'the', max_tokens: 5, temperature: 0 });
    const starts = [];
    for (const change of [() => {}, removeCheckpoints]) {
      await change();
      const stop = new AbortController();
      await failure(train({ data: new Blob([data]), backend: 'cpu', signal: stop.signal }, () => stop.abort()));
      starts.push(reports.splice(0)[0].step);
    }
    return [paused, last, resumed, await bytes(adapter), choices[0].text, starts];
    """
    paused, last, resumed, file, text, starts = run(page, TRAIN + script, data=data.read_text(), backend=backend)
    assert paused == f"ABORTED: training was stopped; there is a checkpoint of step {resumed[0]['step']}"
    assert 3 <= last <= resumed[0]["step"] < 12
    assert_trained_as(unbroken, tmp_path, file, resumed)
    assert text == continuation(load_file(tmp_path / "got.safetensors"))
    assert starts == [12, 0]


def test_a_closed_tab_and_a_lost_device_leave_a_checkpoint(page, app, data, unbroken, tmp_path):
    values = {"data": data.read_text(), "backend": "webgpu"}
    leave = "await new Promise((done) => train({ checkpointSeconds: 0 }, (step) => step === 3 && done()));"
    run(page, TRAIN + leave, **values)
    navigate(page, app)
    script = """
    const lost = await failure(train({ worker: false }, (step) => step === 9 && gpu.device.destroy()));
    const first = reports.splice(0)[0].step;
    return [first, lost, await bytes(await train({ backend: 'cpu' })), reports];
    """
    first, lost, file, reports = run(page, DEVICES + TRAIN + script, **values)
    assert 2 <= first < 9
    assert re.fullmatch("DEVICE_LOST: .*there is a checkpoint of step 9", lost)
    assert reports[0]["step"] == 9
    assert_trained_as(unbroken, tmp_path, file, reports)


def test_a_page_names_a_bad_line_or_option_and_too_little_memory(page, tiny):
    script = """
    const all = [{ data: `${data}\\n{` }, { data: [{ text: 'a b' }, {}] }, { data: 7 }, { epochs: 2 }, { rank: 0.5 }];
    const refusals = [];
    for (const more of all) refusals.push(await failure(train(more)));
    gpu.room = 1 << 19;
    return [...refusals, await failure(train({ worker: false, data: [{ text: '1'.repeat(2000) }] })), reports.length];
    """
    *got, count = run(page, DEVICES + TRAIN + script, data=GOOD, backend="webgpu")
    causes = ["line 2: it is not valid JSON", "line 2: it must be", "data is a list", "epochs", "rank"]
    for refusal, pattern in zip(
        got, [*(f"INVALID_ARGUMENT: .*{it}" for it in causes), r"OUT_OF_MEMORY: .*\d+ bytes"], strict=True
    ):
        assert re.match(pattern, refusal)
    assert count == 0


def test_node_trains_and_keeps_its_checkpoints_private(project, tiny, data, unbroken, tmp_path):
    script = """
    import { readFileSync, writeFileSync } from 'node:fs';
    import { load } from 'lanecast';
    import { finetune } from 'lanecast/train';
    const options = { steps: 12, batchSize: 2, learningRate: 0.01, kvCache: 'f32' };
    const adapter = await finetune(process.argv[2], { data: readFileSync(process.argv[3], 'utf8'), ...options });
    for (const file of adapter) writeFileSync(file.name, new Uint8Array(await file.arrayBuffer()));
    const model = await load(process.argv[2], { kvCache: 'f32' });
    for (const lora of [adapter, '.']) {
      await model.setLora(lora);
      const { choices } = await model.completions.create({ prompt: 'the', max_tokens: 5, temperature: 0 });
      console.log(JSON.stringify(choices[0].text));
    }
    """
    project.write({"train.js": script})
    texts = [json.loads(line) for line in project.run("node", "train.js", tiny, data).splitlines()]
    assert_same(trained(project.folder), unbroken[1], 2e-4)
    assert texts == [continuation(trained(project.folder))] * 2
    assert (tmp_path / "cache/training").stat().st_mode & 0o077 == 0
