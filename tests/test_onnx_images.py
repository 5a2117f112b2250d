"""Images in `lanecast/onnx`, against onnxruntime-web, and against numpy where that ignores an option."""

from base64 import b64decode
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from support.browser import run_onnx
from support.projects import MODULES
from support.vision import picture

HEIGHT, WIDTH = 6, 10
PRELUDE = """
const reference = await import('/onnxruntime-web/ort.wasm.bundle.min.mjs');
const element = Object.assign(new Image(), { src: '/photo.png' });
await element.decode();
const data = new ImageData(Uint8ClampedArray.from(bytes), element.width);
const sources = { element, data, bitmap: await createImageBitmap(element), url: '/photo.png' };
const describe = ({ type, dims, data }) => ({ type, dims, data: [...data] });
"""
NORMS = [{"mean": 2, "bias": -100}, {"mean": [58, 57, 56], "bias": [-123, -116, -103]}]


@pytest.fixture
def pixels():
    """Some are translucent."""
    pixels = np.array(picture(HEIGHT, WIDTH).convert("RGBA"))
    pixels[0, :3, 3] = [0, 100, 200]
    return pixels


@pytest.fixture
def evaluate(page, site, pixels):
    (site / "onnxruntime-web").symlink_to(MODULES / "onnxruntime-web/dist")
    Image.fromarray(pixels).save(site / "photo.png")
    return lambda script, **values: run_onnx(page, PRELUDE + script, bytes=pixels.ravel().tolist(), **values)


def test_from_image_as_in_onnxruntime_web(evaluate):
    cases = [[source, None] for source in ["element", "data", "url"]]
    cases += [[source, {"norm": norm}] for source in ["element", "bitmap", "url"] for norm in NORMS]
    cases += [[source, {"tensorFormat": it}] for source in ["bitmap", "url"] for it in ["RGB", "RGBA", "BGR", "RBG"]]
    cases += [["url", {"tensorFormat": "BGR", "norm": NORMS[1]}]]
    script = """
    const all = ({ Tensor }) => Promise.all(cases.map(async ([source, options]) =>
      describe(await Tensor.fromImage(sources[source], structuredClone(options) ?? undefined))));
    return [await all(ort), await all(reference)];
    """
    ours, theirs = evaluate(script, cases=cases)
    assert ours == theirs


def test_to_image_data_and_to_data_url_as_in_onnxruntime_web(evaluate):
    norm = {"mean": [100, 150, 200], "bias": [0.1, -0.2, 0.3]}
    cases = [[3, None], [4, None], [3, {"format": "RGB", "norm": norm}], [4, {"format": "RGBA"}]]
    script = """
    const all = ({ Tensor }) => cases.map(([channels, options]) => {
      const elements = bytes.slice(0, (bytes.length / 4) * channels).map((byte) => byte / 230 - 0.05);
      const tensor = new Tensor('float32', elements, [1, channels, data.height, data.width]);
      const image = tensor.toImageData(options ?? undefined);
      return [image.width, image.height, [...image.data], tensor.toDataURL(options ?? undefined)];
    });
    return [all(ort), all(reference)];
    """
    for (_, options), ours, theirs in zip(cases, *evaluate(script, cases=cases), strict=True):
        assert ours[:3] == theirs[:3]
        got, want = (np.array(Image.open(BytesIO(b64decode(it[3].split(",")[1]))), int) for it in [ours, theirs])
        if options == {"format": "RGBA"}:
            # Its URL takes an alpha of 0 to 255 for one of 0 to 1, and so differs from its own pixels.
            assert got[..., 3].ravel().tolist() == theirs[2][3::4]
        else:
            # It rounds halves up for a URL, and to even for pixels.
            assert np.abs(got - want).max() <= 1


def test_the_options_that_onnxruntime_web_ignores_or_refuses(evaluate, pixels):
    script = """
    const both = async (source, options) => {
      const tensor = await ort.Tensor.fromImage(sources[source], options);
      return [describe(tensor), [...tensor.toImageData({ ...options, format: options.tensorFormat }).data]];
    };
    const halved = { resizedWidth: data.width / 2, resizedHeight: data.height / 2, tensorFormat: 'RGB' };
    const resized = await Promise.all(Object.keys(sources).map((source) => both(source, halved)));
    return [await both('data', { tensorLayout: 'NHWC', tensorFormat: 'RGBA' }),
      await both('data', { tensorFormat: 'BGR' }), resized];
    """
    (last, last_back), (turned, turned_back), resized = evaluate(script)

    def array(tensor):
        return np.reshape(tensor["data"], tensor["dims"]) * 255

    assert np.allclose(array(last), pixels[None])
    assert last_back == pixels.ravel().tolist()
    assert np.allclose(array(turned), pixels[None, ..., 2::-1].transpose(0, 3, 1, 2))
    assert (np.reshape(turned_back, pixels.shape)[..., :3] == pixels[..., :3]).all()
    means = pixels[..., :3].reshape(HEIGHT // 2, 2, WIDTH // 2, 2, 3).mean((1, 3)).transpose(2, 0, 1)
    for tensor, _ in resized:
        # The first row has the translucent pixels.
        assert np.abs(array(tensor)[0] - means)[:, 1:].max() <= 1


def test_what_is_no_image_is_refused(evaluate):
    script = """
    const of = (...dims) => new ort.Tensor(new Float32Array(dims.reduce((a, b) => a * b)), dims);
    const mistakes = [
      () => ort.Tensor.fromImage('/missing.png'),
      () => ort.Tensor.fromImage({}),
      () => ort.Tensor.fromImage(data, { resizedWidth: 0 }),
      () => ort.Tensor.fromImage(data, { tensorFormat: 'CMYK' }),
      () => of(3, 2, 2).toImageData(),
      () => of(1, 3, 0, 2).toImageData(),
      () => of(1, 3, 2, 2).toDataURL({ format: 'RGBA' }),
    ];
    return Promise.all(mistakes.map((mistake) => failure((async () => mistake())())));
    """
    causes = [*["the image cannot be read"] * 3, "CMYK", *["is no image"] * 3]
    for failure, cause in zip(evaluate(script), causes, strict=True):
        assert failure.startswith("INVALID_ARGUMENT")
        assert cause in failure
