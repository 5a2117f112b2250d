"""A model that is given to the wrong entry gets an error that names the right one."""

import re

import onnx
import pytest

from support import classifiers, encoders
from support.browser import run, run_onnx
from support.graphs import parse
from support.piper import write_toy_voice

CPU = ["--backend", "cpu"]
ARGUMENTS = {
    "chat": ["--prompt", "a"],
    "complete": ["--prompt", "a"],
    "embed": ["--text", "a"],
    "classify": ["--text", "a"],
    "speak": ["--text", "a", "--out", "said.wav"],
}
GRAPHS = {
    "resnet": "(float[1, 3, 8, 8] pixel_values) => (float[1, 3, 8, 8] logits) { logits = Relu(pixel_values) }",
    "t5": """(int64[1, t] input_ids, float[1, s, 4] encoder_hidden_states) => (float[1, s, 4] logits) {
        logits = Relu(encoder_hidden_states)
    }""",
}


@pytest.fixture
def models(site, tiny):
    for name, graph in GRAPHS.items():
        onnx.save(parse(graph), site / f"{name}.onnx")
    encoders.write_json(encoders.write_encoder(site / "resnet") / "config.json", {"model_type": "resnet"})
    for file in ["tokenizer.json", "modules.json"]:
        (site / "resnet" / file).unlink()
    classifiers.write_classifier(site / "ner", architectures=["BertForTokenClassification"])
    classifiers.write_classifier(site / "classifier")
    encoders.write_encoder(site / "embedder")
    write_toy_voice(site / "voice.onnx")
    return site


@pytest.mark.parametrize(
    ("command", "model", "right"),
    [
        *[(command, "resnet.onnx", "lanecast run") for command in ARGUMENTS],
        ("chat", "t5.onnx", "lanecast/transformers"),
        ("chat", "resnet", "resnet.*lanecast/onnx"),
        ("embed", "ner", "BertForTokenClassification.*lanecast/transformers"),
        ("chat", "embedder", "lanecast embed"),
        ("chat", "classifier", "classify"),
        ("chat", "voice.onnx", "lanecast speak"),
        ("classify", "embedder", "lanecast embed"),
        ("classify", "owner/tiny", "lanecast chat"),
        ("speak", "owner/tiny", "lanecast chat"),
    ],
)
def test_commands(lanecast, models, command, model, right):
    lanecast.fails("UNSUPPORTED_ARCHITECTURE", right, command, models / model, *CPU, *ARGUMENTS[command])


def test_the_package(page, models):
    script = """
    const embedder = await load('/embedder/', { backend: 'cpu' });
    return Promise.all([
      load('/resnet.onnx'),
      load('/resnet/'),
      ort.InferenceSession.create('/embedder/model.safetensors'),
      embedder.rerank({ query: 'a', documents: ['b'] }),
      embedder.audio.speech.create({ input: 'a' }),
    ].map((call) => call.then(() => 'it succeeded', ({ message }) => message)));
    """
    right = ["InferenceSession from 'lanecast/onnx'"] * 2 + ["load from 'lanecast'"] + ["use embeddings"] * 2
    for entry, message in zip(right, run_onnx(page, script), strict=True):
        assert re.search(entry, message)


def test_a_task_refuses_other_models_at_the_load(page, models):
    sources = {"generate": "/owner/tiny/", "embed": "/embedder/", "classify": "/classifier/", "speak": "/voice.onnx"}
    script = """
    const outcomes = [];
    for (const [task, source] of pairs) {
      outcomes.push(await failure(load(source, { backend: 'cpu', worker: false, task }).then((it) => it.dispose())));
    }
    return outcomes;
    """
    pairs = [(task, source) for task in [*sources, "transcribe"] for source in sources.values()]
    *outcomes, misspelt = run(page, script, pairs=[*pairs, ("chat", "/embedder/")])
    for (task, source), outcome in zip(pairs, outcomes, strict=True):
        assert re.match("it succeeded" if sources.get(task) == source else "UNSUPPORTED_ARCH.*this needs", outcome)
    assert re.match("INVALID_ARGUMENT.*chat.*generate", misspelt)
