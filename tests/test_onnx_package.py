"""`lanecast/onnx`, in Chromium."""

import json
import shutil

import numpy as np
import onnx
import pytest

from support.browser import WATCH, launch, navigate, run_onnx, run_session
from support.cli import ROOT
from support.graphs import assert_same, parse, reference
from support.node_cases import known_gaps, node_cases

rng = np.random.default_rng(0)


def floats(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def classifier():
    graph = """(float[batch, 3, 8, 8] image, int64[batch] hint)
               => (float[batch, 5] scores, int64[batch] label, bool[batch, 5] confident) {
        features = Conv <pads = [1, 1, 1, 1]> (image, filters)
        active = Relu (features)
        pooled = GlobalAveragePool (active)
        flat = Flatten (pooled)
        prior = Gather (table, hint)
        logits = Gemm (flat, head, prior)
        scores = Softmax (logits)
        label = ArgMax <axis = 1, keepdims = 0> (scores)
        confident = Greater (scores, bar)
    }"""
    weights = {"filters": floats(40, 3, 3, 3), "head": floats(40, 5) / 9, "table": floats(60, 5)}
    return parse(graph, 17, bar=np.array(0.2, np.float32), **weights)


def save(model, path):
    onnx.save(model, path)
    return f"/{path.name}"


def differences(ours, theirs, place="report"):
    if isinstance(ours, dict) and isinstance(theirs, dict) and ours.keys() == theirs.keys():
        return [found for key in ours for found in differences(ours[key], theirs[key], f"{place}.{key}")]
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return [found for at in range(len(ours)) for found in differences(ours[at], theirs[at], f"{place}[{at}]")]
    same = ours == (pytest.approx(theirs, abs=1e-5) if isinstance(theirs, float) else theirs)
    return [] if same else [f"{place}: {ours} and {theirs}"]


def test_a_page_for_onnxruntime_web_needs_only_its_import_changed(page, site, server):
    (site / "onnxruntime-web").symlink_to(ROOT / "tests/node_modules/onnxruntime-web")
    shutil.copytree(ROOT / "tests/pages", site, dirs_exist_ok=True)
    onnx.save(classifier(), site / "classifier.onnx", save_as_external_data=True, location="weights.bin")
    (site / "weights.bin").rename(site / "elsewhere.bin")
    script, reports = (site / "main.js").read_text(), []
    for package in ["onnxruntime-web/webgpu", "lanecast/onnx"]:
        (site / "main.js").write_text(script.replace("from 'onnxruntime-web/webgpu'", f"from '{package}'"))
        server.seen.clear()
        navigate(page, f"{server.url}/index.html")
        reports.append(json.loads(page.locator("output:not(:empty)").inner_text(timeout=60_000)))
        modules = {seen.path.split("/")[1] for seen in server.downloads(".wasm")}
        assert modules == {"app" if package == "lanecast/onnx" else "onnxruntime-web"}
    assert reports[0]["refusals"] == [True] * 6
    assert differences(reports[1], reports[0]) == []


def test_the_wasm_entry_takes_the_cpu_unless_told_otherwise(page, site):
    save(parse("(float[2] x) => (float[2] y) { y = Neg (x) }"), site / "m.onnx")
    script = """
    const { InferenceSession, Tensor } = await import('/app/lanecast/onnx/wasm.js');
    const file = new Uint8Array([7, ...(await (await fetch('/m.onnx')).bytes())]);
    const staying = { preferredOutputLocation: 'gpu-buffer' };
    const results = [];
    for (const args of [
      ['/m.onnx'],
      [file.buffer, 1, file.length - 1, staying],
      [file.buffer, 1, undefined, { ...staying, executionProviders: ['webgpu'] }],
    ]) {
      const { y } = await (await InferenceSession.create(...args)).run({ x: new Tensor('float32', [1, -2]) });
      results.push([y.location, ...(await y.getData())]);
    }
    return results;
    """
    assert run_onnx(page, script) == [["cpu", -1, 2], ["cpu", -1, 2], ["gpu-buffer", -1, 2]]


def test_tensors_work_as_onnxruntimes_do(page, site):
    (site / "common").symlink_to(ROOT / "tests/node_modules/onnxruntime-common/dist/esm")
    save(parse("(float[n] x, int64 k) => (float[n] y) { f = Cast <to = 1> (k)  y = Mul (x, f) }"), site / "m.onnx")
    script = """
    const common = await import('/common/index.js');
    const describe = (tensor) => [tensor.type, tensor.dims, tensor.size, tensor.dataLocation, [...tensor.cpuData]];
    const behave = async ({ Tensor }) => {
      const tensor = new Tensor('float32', [1, 2]);
      const proxy = new Proxy(tensor, {});
      const read = [[...proxy.data], proxy.location, [...(await proxy.getData())], proxy.reshape([2, 1]).dims];
      const seen = [describe(tensor), describe(structuredClone(tensor)), describe({ ...tensor }), read];
      proxy.dispose();
      return [...seen, tensor.location, tensor.cpuData === undefined];
    };
    const session = await ort.InferenceSession.create('/m.onnx');
    const [own, foreign] = [ort, common].map(({ Tensor }) => new Tensor('float32', [1, 2]));
    const k = new common.Tensor('int64', [3n]);
    const results = [];
    for (const x of [foreign, new Proxy(own, {}), structuredClone(own), structuredClone(foreign)]) {
      results.push(describe(structuredClone(await session.run({ x, k })).y));
    }
    await session.run({ x: own, k }, { y: foreign });
    const staying = await ort.InferenceSession.create('/m.onnx', { preferredOutputLocation: 'gpu-buffer' });
    const { y } = await staying.run({ x: own, k });
    const wrapped = common.Tensor.fromGpuBuffer(y.gpuBuffer, { dataType: 'float32', dims: [2] });
    const again = new Proxy((await staying.run({ x: wrapped, k })).y, {});
    return [await behave(ort), await behave(common), results, [...foreign.data], [...(await again.getData())]];
    """
    ours, theirs, results, filled, again = run_onnx(page, script)
    assert ours == theirs
    assert (results, filled, again) == ([["float32", [2], 2, "cpu", [3, 6]]] * 4, [3, 6], [9, 18])


@pytest.mark.parametrize("location", ["cpu", "gpu-buffer"])
def test_doubles_go_in_and_out(page, site, location):
    graph = "(double[n] x, float[n] f) => (double[n] y, float[n] g) { y = Add (x, x)  g = Neg (f) }"
    save(parse(graph), site / "m.onnx")
    script = """
    const session = await ort.InferenceSession.create('/m.onnx', { preferredOutputLocation: place });
    const first = await session.run({ x: new ort.Tensor('float64', [1700000001]), f: new ort.Tensor('float32', [2]) });
    const { y, g } = await session.run({ x: first.y, f: first.g });
    const described = [y.type, y.location, g.location];
    const data = await Promise.all([first.y, y, g].map((tensor) => tensor.getData()));
    return [...described, ...data.map(([element]) => element)];
    """
    assert run_onnx(page, script, place=location) == ["float64", location, location, 3400000002, 6800000004, 2]


def test_the_module_has_no_text_stack():
    def with_parts(name):
        return b"".join(file.read_bytes() for file in ROOT.glob(f"pkg/wasm/{name}_*.wasm"))

    text, graphs = with_parts("lanecast"), with_parts("onnx")
    for word in [b"ByteLevel", b"minijinja"]:
        assert (word in text, word in graphs) == (True, False)


def failing(page, site, names):
    verdicts = {}
    for name, case in ((name, node_cases()[name]) for name in names):
        [outputs] = run_session(page, save(case.model, site / f"{name}.onnx"), [case.feeds])
        verdicts[name] = case.mismatch(outputs)
    return {name: problem for name, problem in verdicts.items() if problem}


def passing_natively():
    return [name for name in node_cases() if name not in known_gaps()]


@pytest.mark.parametrize("shard", range(2))
def test_a_sample_of_the_node_cases(page, site, shard):
    """The last case of each op, and some of those that are spelled out in other ops."""
    by_op = {
        node_cases()[name].model.graph.node[0].op_type: name for name in passing_natively() if "expanded" not in name
    }
    names = [*by_op.values(), *[name for name in passing_natively() if "expanded" in name][::40]]
    assert len(names) > 180
    assert failing(page, site, names[shard::2]) == {}


@pytest.mark.full
@pytest.mark.parametrize("shard", range(4))
def test_all_the_node_cases(page, site, shard):
    assert failing(page, site, passing_natively()[shard::4]) == {}


def test_no_function_makes_a_number_of_nan(page, site):
    ops = ["Exp", "Log", "Sqrt", "Sin", "Cos", "Atan", "Tanh", "Sinh", "Erf", "Sigmoid", "Softplus", "Gelu", "Mish"]
    ops += ["Elu"]
    outputs, nodes = ", ".join(f"float[2] y{op}" for op in ops), " ".join(f"y{op} = {op} (x)" for op in ops)
    model = save(parse(f"(float[2] x) => ({outputs}) {{ {nodes} }}"), site / "model.onnx")
    [results] = run_session(page, model, [{"x": np.array([np.nan, 1], np.float32)}])
    assert {op: np.isnan(y).tolist() for op, y in zip(ops, results, strict=True)} == {op: [True, False] for op in ops}


DECODER = """(float[b, new, 32] x, float[b, 2, past, 16] cache, int64[b, total] mask)
             => (float[b, 2, new, 16] y, float[b, 2, total, 16] present, float[b, new, 32] tail) {
    projected = MatMul (x, weight)
    shape = Constant <value = int64[4] {0, 0, 2, 16}> ()
    split = Reshape (projected, shape)
    heads = Transpose <perm = [0, 2, 1, 3]> (split)
    present = Concat <axis = 2> (cache, heads)
    keys = Transpose <perm = [0, 1, 3, 2]> (present)
    scores = MatMul (heads, keys)
    axes = Constant <value = int64[2] {1, 2}> ()
    spread = Unsqueeze (mask, axes)
    bias = Cast <to = 1> (spread)
    biased = Add (scores, bias)
    weights = Softmax (biased)
    y = MatMul (weights, present)
    start = Constant <value = int64[1] {-20}> ()
    end = Constant <value = int64[1] {9223372036854775807}> ()
    one = Constant <value = int64[1] {1}> ()
    tail = Slice (x, start, end, one)
}"""


def decoder_feeds(batch, new, past):
    return {
        "x": floats(batch, new, 32),
        "cache": floats(batch, 2, past, 16),
        "mask": rng.integers(0, 2, (batch, past + new)),
    }


def calls_of_each_run(page, url, runs):
    """The outputs of each run, and the calls that it made on the GPU."""
    page.add_init_script(WATCH + "globalThis.marks = [];")
    page.reload()
    spy = """
    const { run } = ort.InferenceSession.prototype;
    ort.InferenceSession.prototype.run = function (...args) { marks.push(calls.length); return run.apply(this, args); };
    """
    run_onnx(page, spy)
    results = run_session(page, url, runs)
    calls, marks = page.evaluate("[calls, [...marks, calls.length]]")
    return results, [calls[start:end] for start, end in zip(marks, marks[1:], strict=False)]


def test_one_session_serves_changing_shapes(page, site):
    """The lengths cross the slice's bound, coincide, and come back after their trace has been dropped."""
    model = parse(DECODER, weight=floats(32, 32) / 6)
    shapes = [(1, 12, 0), (1, 19, 0), (1, 21, 0), (1, 30, 0), (1, 1, 30), (1, 1, 31), (1, 1, 60), (1, 1, 33)]
    shapes += [(2, 2, 2), (2, 3, 4), (3, 2, 7), (2, 1, 1), (4, 70, 9), (1, 0, 3), (1, 1, 0), (1, 12, 0)]
    runs = [decoder_feeds(*shape) for shape in shapes]
    results, calls = calls_of_each_run(page, save(model, site / "m.onnx"), runs)
    for feeds, outputs in zip(runs, results, strict=True):
        if feeds["x"].size:
            assert_same(outputs, reference(model, feeds))
    assert [output.shape for output in results[13]] == [(1, 2, 0, 16), (1, 2, 3, 16), (1, 0, 32)]
    assert all("createComputePipelineAsync" not in calls[run] for run in (1, 2, 3, 5, 6, 7, 15))
    assert not any(call.startswith("create") and call != "createCommandEncoder" for call in calls[7])


def test_sizes_that_cannot_be_symbolic_compile_nothing_either(page, site):
    graph = """(float[1, 3, h, w] x) => (float[1, 12, a, b] y) {
        c = Conv <strides = [2, 2], pads = [1, 1, 1, 1]> (x, filters)
        n = InstanceNormalization (c, gain, gain)
        p = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (n)
        y = Resize <mode = "linear"> (p, , scales)
    }"""
    model = parse(graph, filters=floats(12, 3, 3, 3), gain=floats(12), scales=np.array([1, 1, 1.5, 1.5], np.float32))
    runs = [{"x": floats(1, 3, *size)} for size in [(21, 24), (30, 19), (17, 27), (21, 24)]]
    results, calls = calls_of_each_run(page, save(model, site / "m.onnx"), runs)
    for feeds, outputs in zip(runs, results, strict=True):
        assert_same(outputs, reference(model, feeds))
    assert [run.count("createComputePipelineAsync") > 0 for run in calls] == [True, False, False, False]
    assert [run.count("createBindGroup") > 0 for run in calls] == [True, True, True, False]


def test_a_feed_that_decides_a_shape_or_a_branch_is_not_remembered_wrongly(page, site):
    graph = """(float[n] x, int64[2] shape, bool flip) => (float[a, b] y, int64[1, k] where) {
        r = Reshape (x, shape)
        y = If (flip) <then_branch = t () => (float[a, b] u) { u = Neg (r) },
                       else_branch = e () => (float[a, b] v) { v = Identity (r) }>
        positive = Relu (x)
        where = NonZero (positive)
    }"""
    model, choices = parse(graph), [([2, -1], True), ([2, -1], False), ([-1, 3], False), ([2, -1], True)]
    runs = [
        {"x": floats(n), "shape": np.array(shape), "flip": np.array(flip)} for n in (6, 600) for shape, flip in choices
    ]
    for feeds, outputs in zip(runs, run_session(page, save(model, site / "m.onnx"), runs), strict=True):
        assert_same(outputs, reference(model, feeds))


@pytest.mark.parametrize("element", ["bool", "int8", "uint16", "float16", "int64", "float"])
def test_outputs_on_the_gpu_have_their_own_layout_and_feed_later_runs(page, site, element):
    graph = f"({element}[n] x) => ({element}[m] y) {{ y = Concat <axis = 0> (x, x, x) }}"
    script = """
    const session = await ort.InferenceSession.create(url, { preferredOutputLocation: 'gpu-buffer' });
    const type = session.inputMetadata[0].type;
    const { y } = await session.run({ x: new ort.Tensor(type, [1, 0, type === 'bool' ? 1 : -3]) });
    const { y: again } = await session.run({ x: y });
    await session.run({ x: new ort.Tensor(type, [0, 0, 0]) });
    await session.release();
    const places = [y.location, again.location];
    return [places, ...(await Promise.all([y, again].map(async (each) => Array.from(await each.getData(), Number))))];
    """
    row = [1, 0, {"bool": 1, "uint16": 65533}.get(element, -3)]
    assert run_onnx(page, script, url=save(parse(graph), site / "m.onnx")) == [["gpu-buffer"] * 2, row * 3, row * 9]


def test_a_page_s_buffers_need_allow_no_copy_and_its_mistakes_are_its_own(page, site):
    script = """
    const device = await ort.env.webgpu.device;
    const session = await ort.InferenceSession.create(url);
    const wrap = (buffer) => ort.Tensor.fromGpuBuffer(buffer, { dims: [3] });
    const bindable = { size: 16, usage: GPUBufferUsage.STORAGE, mappedAtCreation: true };
    const [x, y] = [0, 1].map(() => device.createBuffer(bindable));
    new Float32Array(x.getMappedRange()).set([1, 2, 3]);
    for (const buffer of [x, y]) buffer.unmap();
    device.createBuffer({ size: 4, usage: 0 });
    await session.run({ x: wrap(x) }, { y: wrap(y) });
    const twice = new Float32Array(3);
    await session.run({ x: wrap(y) }, { y: new ort.Tensor(twice) });
    x.destroy();
    const destroyed = await failure(session.run({ x: wrap(x) }));
    return [Array.from(twice), destroyed, Array.from((await session.run({ x: wrap(y) })).y.data)];
    """
    url = save(parse("(float[n] x) => (float[n] y) { y = Add (x, x) }"), site / "m.onnx")
    first, destroyed, later = run_onnx(page, script, url=url)
    assert first == later == [4, 8, 12]
    assert destroyed.startswith("GPU: ")


def test_overlapping_runs_queue_with_their_feeds_as_they_were(page, site):
    script = """
    const session = await ort.InferenceSession.create(await (await fetch(url)).blob());
    const data = new Float32Array(2);
    const runs = [1, 2, 3, 4].map((value) => {
      const x = new ort.Tensor(data.fill(value), value === 3 ? [1, 2] : [2]);
      return session.run({ x }).then(({ y }) => y.data[1], (error) => error.code);
    });
    const released = session.release();
    return [await Promise.all(runs), await failure(session.run({})), await released];
    """
    url = save(parse("(float[n] x) => (float[n] y) { y = Add (x, x) }"), site / "m.onnx")
    assert run_onnx(page, script, url=url) == [
        [2, 4, "INVALID_ARGUMENT", 8],
        "DISPOSED: the session has been released",
        None,
    ]


def test_bad_input_is_named_and_the_session_stays_usable(page, site):
    onnx.save(model := classifier(), site / "m.onnx")
    onnx.save(classifier(), site / "split.onnx", save_as_external_data=True, location="weights.bin")
    (site / "weights.bin").unlink()
    save(parse("(float[n] x) => (float[n] y) { [it] y = Relu <slope = 1> (x) }"), site / "odd.onnx")
    script = """
    const { create } = ort.InferenceSession;
    const session = await create('/m.onnx');
    const image = new ort.Tensor(new Float32Array(192).fill(1), [1, 3, 8, 8]);
    const hint = (value) => new ort.Tensor('int64', [value]);
    const gone = hint(1);
    gone.dispose();
    const failures = [
      session.run({ image }),
      session.run({ image, hnit: hint(1) }),
      session.run({ image, hint: new ort.Tensor('int32', [1]) }),
      session.run({ image, hint: new ort.Tensor('float64', [1]) }),
      session.run({ image: image.reshape([1, 8, 8, 3]), hint: hint(1) }),
      session.run({ image, hint: hint(60) }),
      session.run({ image, hint: gone }),
      session.run({ image, hint: [1] }),
      session.run({ image, hint: hint(1) }, ['nothing']),
      session.run({ image, hint: hint(1) }, { label: image }),
      create('/split.onnx'),
      create('/split.onnx', { externalData: [{ path: './weights.bin', data: new ArrayBuffer(100) }] }),
      create('/odd.onnx'),
      create('/m.onnx', { preferredOutputLocation: 'texture' }),
      create('/m.onnx', { freeDimensionOverrides: { batch: -1 } }),
      create(new Uint8Array()),
      create(5),
    ].map(failure);
    return [await Promise.all(failures), Array.from((await session.run({ image, hint: hint(-1) })).scores.data)];
    """
    expected = [
        'INVALID_ARGUMENT: the input "hint" is missing: it must be int64[batch]',
        'INVALID_ARGUMENT: the model has no input "hnit"; its inputs are ["image", "hint"]',
        'INVALID_ARGUMENT: the input "hint" must be int64[batch], not int32[1]',
        'INVALID_ARGUMENT: the input "hint" must be int64[batch], not float64[1]',
        'INVALID_ARGUMENT: the input "image" must be float32[batch, 3, 8, 8], not float32[1, 8, 8, 3]',
        'INVALID_ARGUMENT: node "prior" (Gather): its input "hint" has the index 60, outside the range from -60 to 59',
        'DISPOSED: the input "hint": the tensor has been disposed',
        'INVALID_ARGUMENT: the input "hint" must be a Tensor',
        'INVALID_ARGUMENT: the model has no output "nothing"',
        'INVALID_ARGUMENT: the output "label" is int64[1], and its fetch is float32[1,3,8,8]',
        "NOT_FOUND: tensor filters: weights.bin was not found",
        "TRUNCATED_FILE: tensor filters: blob is truncated: it has 100 bytes, and 4320 are needed",
        'UNSUPPORTED_OP: node "it" (Relu): its attribute slope is not supported',
        "INVALID_ARGUMENT: the preferredOutputLocation of scores is texture",
        "INVALID_ARGUMENT: freeDimensionOverrides.batch",
        "EMPTY_FILE: ",
        "INVALID_ARGUMENT: a model or its data is a URL, bytes or a Blob",
    ]
    failures, scores = run_onnx(page, script)
    assert [failure[: len(start)] for failure, start in zip(failures, expected, strict=True)] == expected
    feeds = {"image": np.ones((1, 3, 8, 8), np.float32), "hint": np.array([-1])}
    assert scores == pytest.approx(reference(model, feeds)[0][0].tolist(), abs=1e-5)


@pytest.mark.parametrize("size", ["n", "n, m"], ids=["traced at once", "traced at the first run"])
def test_create_fetches_the_weights(page, site, server, size):
    graph = f"(float[{size}] x) => (float[k] y) {{ s = Shape (x)  r = Reshape (w, s)  y = Reshape (r, flat) }}"
    if size == "n":
        graph = "(float[n] x) => (float[k] y) { f = Reshape (w, flat)  y = Add (x, f) }"
    model = parse(graph, w=floats(30, 20), flat=np.array([-1]))
    onnx.save(model, site / "m.onnx", save_as_external_data=True, location="w.bin")
    run_onnx(page, "globalThis.session = await ort.InferenceSession.create('/m.onnx');")
    server.seen.clear()
    script = "return (await session.run({ x: new ort.Tensor(new Float32Array(600), dims) })).y.size;"
    assert run_onnx(page, script, dims=[600] if size == "n" else [20, 30]) == 600
    assert server.seen == []


def test_bytes_past_the_browsers_quota_for_blobs_load_and_may_then_be_reused(page, site):
    model = parse("(float[600] x) => (float[600] y) { y = Add (x, w) }", w=(weights := floats(600)))
    onnx.save(model, site / "m.onnx", save_as_external_data=True, location="w.bin")
    script = """const data = new Uint8Array(600e6);
    data.set(await (await fetch('/w.bin')).bytes());
    const session = await ort.InferenceSession.create('/m.onnx', { externalData: [{ path: 'w.bin', data }] });
    data.fill(0, 0, 2400);
    return [...(await session.run({ x: new ort.Tensor(new Float32Array(600)) })).y.data];"""
    assert run_onnx(page, script) == weights.tolist()


def test_releasing_a_session_frees_its_buffers(page, site):
    url = save(classifier(), site / "m.onnx")
    runs = [{"image": floats(batch, 3, 8, 8), "hint": np.zeros(batch, np.int64)} for batch in (1, 2, 7, 40)]
    calls_of_each_run(page, url, runs)
    calls = page.evaluate("calls")
    assert calls.count("createBuffer") == calls.count("GPUBuffer.destroy") > 0


def test_without_webgpu_the_cpu_stands_in_if_it_may(playwright, app, site):
    model, feeds = classifier(), {"image": floats(2, 3, 8, 8), "hint": np.array([1, 2])}
    url, warnings = save(model, site / "m.onnx"), []
    with launch(playwright, webgpu=False) as browser:
        page = browser.new_page()
        page.on("console", lambda message: warnings.append(message.text))
        navigate(page, app)
        assert_same(run_session(page, url, [feeds], executionProviders=["webgpu", "wasm"])[0], reference(model, feeds))
        script = "return failure(ort.InferenceSession.create(url, { executionProviders: ['webgpu'] }));"
        assert run_onnx(page, script, url=url).startswith("NO_ADAPTER: ")
    assert any("runs on the CPU" in warning for warning in warnings)


def test_what_comes_before_a_size_that_depends_on_data_is_planned_once(page, site):
    layers = " ".join(f"v{index + 1} = MatMul (v{index}, w)" for index in range(20))
    graph = f"(float[30, 40] v0) => (int64[2, k] y) {{ {layers} r = Relu (v20)  y = NonZero (r) }}"
    model = parse(graph, w=np.eye(40, dtype=np.float32)[::-1])
    runs = [{"v0": floats(30, 40) + shift} for shift in (0, 1, -1)]
    results, calls = calls_of_each_run(page, save(model, site / "m.onnx"), runs)
    for feeds, outputs in zip(runs, results, strict=True):
        assert_same(outputs, reference(model, feeds))
    assert [run.count("createBindGroup") > 20 for run in calls] == [True, False, False]
