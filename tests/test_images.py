"""Images as users give them: files of every kind, in conversations, through the server, and in a page."""

import io
import json
import struct
import subprocess
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from PIL import Image, ImageOps

from support.browser import WATCH, run
from support.marks import only_full
from support.recorded import TOKENS, whole_error
from support.serve import serving
from support.vision import case, data_url, images, picture
from support.vocabulary import chat_text

CPU = ["--backend", "cpu"]
EXACT = ["--temperature", 0, "--max-tokens", TOKENS, "--ignore-eos", "--kv-cache", "f32", *CPU]
PHOTO = picture(56, 84)
QWEN_IMAGE = case("qwen2vl").image


@pytest.fixture
def qwen(site):
    return case("qwen2vl").write(site / "qwen")


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return {"exif": exif}


def see_through():
    return Image.merge("RGBA", [*PHOTO.split(), Image.linear_gradient("L").resize(PHOTO.size)])


FILES = {
    "grey.png": (PHOTO.convert("L"), {}),
    "palette.png": (PHOTO.quantize(200), {"transparency": 3}),
    "alpha.png": (see_through(), {}),
    "deep.png": (Image.fromarray(np.asarray(PHOTO.convert("L")).astype(np.uint16) * 257), {}),
    "turned.png": (PHOTO, turned(8)),
    "plain.jpg": (PHOTO, {}),
    "grey.jpg": (PHOTO.convert("L"), {}),
    "cmyk.jpg": (PHOTO.convert("CMYK"), {}),
    "progressive.jpg": (PHOTO, {"progressive": True}),
    "turned.jpg": (PHOTO, turned(6)),
    "mirrored.jpg": (PHOTO, turned(5)),
    "lossy.webp": (PHOTO, {}),
    "alpha.webp": (see_through(), {"lossless": True}),
    "moving.gif": (PHOTO, {"save_all": True, "append_images": [ImageOps.invert(PHOTO)]}),
    "alpha.gif": (PHOTO.quantize(200), {"transparency": 3}),
    "plain.bmp": (PHOTO, {}),
    "palette.bmp": (PHOTO.quantize(200), {}),
    "plain.avif": (PHOTO, {}),
    "odd.avif": (PHOTO.resize((83, 55)), {"subsampling": "4:2:2", "range": "limited"}),
    "grey.avif": (PHOTO.convert("L"), {"subsampling": "4:0:0"}),
    "mirrored.avif": (PHOTO, turned(5)),
    "dot.png": (PHOTO.crop((0, 0, 1, 1)), {}),
    "line.png": (PHOTO.resize((4000, 1)), {}),
}


# Chromium has no decoder for TIFF, and gives the alpha of this AVIF another range than Pillow does.
NATIVE_FILES = FILES | {
    "plain.tiff": (PHOTO, {}),
    "alpha.tiff": (see_through(), {"compression": "tiff_lzw"}),
    "cmyk.tiff": (PHOTO.convert("CMYK"), {"compression": "tiff_adobe_deflate"}),
    "fax.tiff": (PHOTO.convert("1"), {"compression": "group4"}),
    "turned.tiff": (PHOTO, turned(3)),
    "alpha.avif": (see_through(), {"subsampling": "4:4:4"}),
    "turned.avif": (PHOTO, turned(8)),
    "flipped.avif": (PHOTO, turned(2)),
    "premultiplied.avif": (see_through(), {"alpha_premultiplied": True}),
    "moving.avif": (PHOTO, {"save_all": True, "append_images": [ImageOps.invert(PHOTO)]}),
}


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write_with_plain_copy(folder, name):
    NATIVE_FILES[name][0].save(folder / name, **NATIVE_FILES[name][1])
    write_plain_copy(folder, name)


def write_plain_copy(folder, name):
    """What Pillow makes of it."""
    decoded = ImageOps.exif_transpose(Image.open(folder / name))
    if decoded.mode == "I;16":
        decoded = Image.fromarray((np.asarray(decoded) >> 8).astype(np.uint8))
    white = Image.new("RGBA", decoded.size, "white")
    Image.alpha_composite(white, decoded.convert("RGBA")).convert("RGB").save(folder / f"{name}.png")


def check_against_its_copy(lanecast, qwen, name):
    """Decoders of JPEG and AVIF round differently. Gemma's encoder tells that from a wrong matrix, which gives 3e-2."""
    kind = name.split(".")[-1]
    model = case("gemma3").write(lanecast.folder / "gemma") if kind == "avif" else qwen
    got, want = (lanecast.encode(model, "--image", file, *CPU) for file in [name, f"{name}.png"])
    assert whole_error(got, want) < {"jpg": 5e-2, "avif": 2e-2}.get(kind, 1e-6), name


@pytest.mark.parametrize("name", NATIVE_FILES)
def test_files_as_cameras_and_editors_save_them(lanecast, qwen, name):
    write_with_plain_copy(lanecast.folder, name)
    check_against_its_copy(lanecast, qwen, name)


def test_files_with_small_flaws_and_deep_colour(lanecast, qwen):
    jpeg, png = saved(PHOTO, "jpeg"), saved(PHOTO, "png")
    tables = jpeg.index(b"\xff\xdb")
    (lanecast.folder / "photo.png").write_bytes(png)
    deep = "ffmpeg -v error -i photo.png -pix_fmt yuv420p10le -colorspace bt709 -cpu-used 8 deep.avif"
    subprocess.run(deep.split(), cwd=lanecast.folder, check=True)
    files = {
        "trailer.jpg": jpeg + b"a phone's video" * 99,
        "stray.jpg": jpeg[:tables] + b"\0\0\0" + jpeg[tables:],
        "endless.jpg": jpeg[:-2] + bytes(64),
        "endless.png": png[:-12],
        "deep.avif": (lanecast.folder / "deep.avif").read_bytes(),
    }
    for name, data in files.items():
        (lanecast.folder / name).write_bytes(data)
        write_plain_copy(lanecast.folder, name)
        check_against_its_copy(lanecast, qwen, name)


def test_the_108_megapixels_of_a_phone(lanecast, page, site):
    """The model takes one tile, whose size the small copy has."""
    model = case("gemma3").write(site / "m")
    side = json.loads((model / "config.json").read_text())["vision_config"]["image_size"]
    photo = PHOTO.resize((12000, 9000), Image.Resampling.NEAREST)
    photo.save(site / "photo.jpg", quality=95)
    photo.resize((side, side), Image.Resampling.BILINEAR).save(site / "small.png")
    got, want = (lanecast.encode(model, "--image", site / file, *CPU) for file in ["photo.jpg", "small.png"])
    assert whole_error(got, want) < 5e-2
    script = f"{ASK} return [await answer('/photo.jpg'), await answer('/small.png')];"
    got, want = run(page, script, url="/m/model.safetensors", options={"backend": "cpu"})
    assert abs(got[1][0] - want[1][0]) < 2e-2


@pytest.mark.parametrize("kind", ["avif", "gif", "bmp", "tiff", "jpeg"])
@pytest.mark.parametrize("count", [6, only_full(300)])
def test_damaged_files_give_a_result_or_a_named_error(lanecast, qwen, kind, count):
    file = saved(PHOTO, kind)
    for random in map(np.random.RandomState, range(count)):
        damaged = np.frombuffer(file, np.uint8).copy()
        damaged[random.randint(0, random.choice([64, 320, len(file)]), 2)] = random.randint(256, size=2)
        damaged.tofile(lanecast.folder / "file")
        result = lanecast.run("encode", qwen, "--image", "file", "--out", "out.npy", *CPU)
        assert result.returncode == 0 or result.stderr.startswith("error[INVALID_IMAGE]"), result.stderr


@pytest.mark.parametrize("name", ["llava", "idefics3", "gemma4uv", "minicpmv4_6", "granite4_vision", "pixtral"])
def test_the_longest_and_thinnest_images(lanecast, name):
    model = case(name).write(lanecast.folder / "model")
    for size in [[1, 16384], [16384, 1]]:
        assert len(lanecast.encode(model, *images(lanecast.folder, [size]), *CPU)) > 0


def claiming(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0" * 9)) + chunk(b"IEND", b"")


def bad_files(folder):
    files = {"empty": (b"", "not PNG"), "text": (b"a picture of a cat", "not PNG")}
    files |= {"huge": (claiming(15000, 15000), "15000 by 15000"), "long": (claiming(2**31 - 1, 2**31 - 1), "")}
    files["nothing"] = (claiming(0, 5), "")
    files["wide"] = (saved(PHOTO.resize((16385, 1)), "png"), "16384 on a side")
    for kind in ["png", "jpg", "webp", "avif"]:
        PHOTO.save(path := folder / f"whole.{kind}")
        files[f"cut.{kind}"] = (path.read_bytes()[: path.stat().st_size * 2 // 3], "cannot be decoded")
    for name, (data, _) in files.items():
        (folder / name).write_bytes(data)
    return {name: cause for name, (_, cause) in files.items()}


def test_bad_files(lanecast, qwen):
    for name, cause in bad_files(lanecast.folder).items():
        lanecast.fails("INVALID_IMAGE", f"image 1: .*{cause}", "chat", qwen, "--prompt", "hi", "--image", name)
    lanecast.fails("NOT_FOUND", "absent", "chat", qwen, "--prompt", "hi", "--image", "absent")


def test_what_does_not_go_together(lanecast, site, tiny, tiny_gguf, qwen):
    image = [*images(lanecast.folder, [[300, 300]]), *CPU]
    lanecast.fails("INVALID_ARGUMENT", "takes no images", "chat", tiny, "--prompt", "hi", *image)
    lanecast.fails("INVALID_ARGUMENT", "2 times, for 1", "complete", qwen, "--prompt", QWEN_IMAGE * 2, *image)
    lanecast.fails("CONTEXT_OVERFLOW", "121 tokens", "chat", qwen, "--prompt", "hi", "--context", 100, *image)
    lanecast.fails("INVALID_MODEL", "no vision encoder", "chat", qwen, "--mmproj", tiny_gguf, *image)
    lanecast.fails("TOKENIZER", "vision_start", "chat", tiny, "--mmproj", qwen, *image)
    other = case("qwen2vl")
    shapes = {name: [48, *shape[1:]] if "merger.mlp.2" in name else shape for name, shape in other.shapes.items()}
    narrow = type(other)(**vars(other) | {"shapes": shapes}).write(site / "narrow")
    lanecast.fails("INVALID_MODEL", "48 wide, and the decoder's 64", "chat", qwen, "--mmproj", narrow, *image)


@pytest.mark.parametrize(
    ("changes", "code", "cause"),
    [
        ({"clip.projector_type": "kaleidoscope"}, "UNSUPPORTED_ARCHITECTURE", "projector kaleidoscope"),
        ({"clip.vision.image_size": 0}, "INVALID_MODEL", "image_size: it is 0"),
        ({"clip.vision.image_size": 36}, "INVALID_MODEL", "multiple of 8"),
        ({"clip.vision.patch_size": 0}, "INVALID_MODEL", "patch_size: it is 0"),
        ({"clip.vision.patch_size": 2}, "INVALID_MODEL", "patch_embd"),
        ({"clip.vision.preproc_image_size": 16}, "INVALID_MODEL", "from one tile"),
        ({"clip.vision.preproc_image_size": 4000}, "INVALID_MODEL", "16 of them"),
        ({"clip.vision.projector.scale_factor": 4}, "INVALID_MODEL", "mm.model.fc"),
        ({"clip.vision.attention.head_count": 5}, "INVALID_MODEL", "heads"),
        ({"clip.vision.image_std": [0.0, 1.0, 1.0]}, "INVALID_MODEL", "image_std"),
    ],
    ids=str,
)
def test_a_damaged_mmproj(lanecast, changes, code, cause):
    model = case("idefics3").write_gguf(lanecast.folder, **changes)
    lanecast.fails(code, cause, "chat", model, "--mmproj", "mmproj.gguf", "--prompt", "hi")


def test_an_mmproj_named_for_another_model_is_not_taken(lanecast):
    model, image = case("idefics3").write_gguf(lanecast.folder), images(lanecast.folder, [[9, 9]])
    (lanecast.folder / "mmproj.gguf").rename(lanecast.folder / "mmproj-other-f16.gguf")
    lanecast.fails("INVALID_ARGUMENT", "takes no images", "chat", model, "--prompt", "hi", *image)
    assert lanecast.json("chat", model.rename(model.with_stem("Other-Q4_0")), "--prompt", "hi", *image, *EXACT)[
        "tokens"
    ]


PARTS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant\n\n"
)


@pytest.mark.parametrize("template", [None, PARTS.replace("IMAGE", f"a{QWEN_IMAGE}")], ids=["strings", "parts"])
def test_templates_that_know_only_strings_or_only_parts(lanecast, qwen, template):
    if template:
        (qwen / "chat_template.jinja").write_text(template)
    options, image = [*images(lanecast.folder, [[60, 90], [90, 60]]), *EXACT], "a" * bool(template) + QWEN_IMAGE
    text = chat_text(("system", "the"), ("user", f"{image}{image}what"))
    want = lanecast.json("complete", qwen, "--prompt", text, *options)
    assert lanecast.json("chat", qwen, "--system", "the", "--prompt", "what", *options) == want


def as_part(given):
    if isinstance(given, str):
        return {"type": "text", "text": given}
    return {"type": "image_url", "image_url": {"url": data_url(given)}}


def asking(*parts):
    return {"role": "user", "content": list(map(as_part, parts))}


@pytest.mark.parametrize(("name", "backend"), [("qwen2vl", "gpu"), ("gemma3", "gpu"), ("qwen35", "cpu")])
def test_turns_reuse_an_image_and_only_the_same_one(lanecast, name, backend):
    tiny = case(name)
    model = tiny.write(lanecast.folder / "model")
    first, second = picture(60, 90), ImageOps.invert(picture(60, 90))
    first.save(lanecast.folder / "first.png")
    second.save(lanecast.folder / "second.png")

    def expected(turns, *files):
        options = [word for file in files for word in ["--image", file]]
        return lanecast.json("complete", model, "--prompt", chat_text(*turns), *options, *EXACT)["text"]

    with serving(model, "--kv-cache", "f32", "--backend", backend) as url:
        create = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions.create

        def ask(*messages):
            reply = create(
                model="", messages=messages, temperature=0, max_tokens=TOKENS, extra_body={"ignore_eos": True}
            )
            return reply.choices[0].message.content, reply.usage

        opening = ("user", f"the {tiny.image}what")
        text, usage = ask(asking("the ", first, "what"))
        assert text == expected([opening], "first.png")
        later = [asking("the ", first, "what"), {"role": "assistant", "content": "a"}, asking(second, "and")]
        text, again = ask(*later)
        both = expected([opening, ("assistant", "a"), ("user", f"{tiny.image}and")], "first.png", "second.png")
        assert text == both
        assert again.prompt_tokens_details.cached_tokens >= usage.prompt_tokens - 8
        other, usage = ask(asking("the ", second, "what"))
        assert other == expected([opening], "second.png")
        assert usage.prompt_tokens_details.cached_tokens < 12
        together = ThreadPoolExecutor().map(lambda it: ask(*it)[0], [later, [asking("the ", second, "what")]] * 2)
        assert list(together) == [both, other] * 2


ASK = """
const model = await loadOnGpu(url, { kvCache: 'f32', ...options });
const image = (url) => ({ type: 'image_url', image_url: { url } });
const about = (...sources) => ask([...sources.map(image), { type: 'text', text: 'what' }], { max_tokens: 6 });
const answer = async (...sources) => {
  const { choices } = await model.chat.completions.create({ ...about(...sources), ignore_eos: true, logprobs: true });
  return [choices[0].message.content, choices[0].logprobs.content.map((it) => it.logprob)];
};
"""
# One of each family.
IN_CHROMIUM = ["idefics3", "qwen25vl", "minicpmv4_6", "gemma4uv", "minimax_m3"]


@pytest.mark.parametrize("name", [*IN_CHROMIUM, *map(only_full, ["mobilenetv5", "granite4_vision", "gemma3"])])
def test_a_page_answers_as_the_binary_does(lanecast, page, site, name):
    model, image = case(name).write_gguf(site / "m"), images(site, [[40, 130]])
    options = {"mmproj": "/m/mmproj.gguf"}
    text, _ = run(page, f"{ASK} return answer('/40x130.png');", url="/m/model.gguf", options=options)
    assert text == lanecast.json("chat", model, "--prompt", "what", *image, *EXACT)["text"]


def test_a_page_takes_images_of_every_kind(page, site, qwen):
    for name in FILES:
        write_with_plain_copy(site, name)
    bad = bad_files(site)
    script = """
    const file = await (await fetch('/whole.png')).blob();
    const bitmap = await createImageBitmap(file);
    const canvas = Object.assign(document.createElement('canvas'), { width: bitmap.width, height: bitmap.height });
    canvas.getContext('2d').drawImage(bitmap, 0, 0);
    const sources = [file, bitmap, canvas, canvas.toDataURL(), new URL('/whole.png', location)];
    const report = { kinds: [], files: {}, failures: {}, takesImages: model.takesImages };
    sources.push(new VideoFrame(canvas, { timestamp: 0 }));
    for (const source of sources) report.kinds.push(await answer(source));
    for (const name of names) report.files[name] = [await answer(`/${name}`), await answer(`/${name}.png`)];
    for (const name of [...bad, 'absent']) report.failures[name] = await failure(answer(`/${name}`));
    const blind = await load(url, { ...options, mmproj: false });
    report.blind = [blind.takesImages, await failure(blind.chat.completions.create(about(file)))];
    return report;
    """
    values = {"url": "/qwen/model.safetensors", "options": {"backend": "cpu"}, "names": list(FILES), "bad": list(bad)}
    report = run(page, ASK + script, **values)
    for _, logprobs in report["kinds"]:
        np.testing.assert_allclose(logprobs, report["kinds"][0][1], atol=1e-4)
    for name, (got, want) in report["files"].items():
        assert abs(got[1][0] - want[1][0]) < 2e-2, name
    assert len({json.dumps(want) for _, want in report["files"].values()}) > 10
    for name in bad:
        assert report["failures"][name].startswith("INVALID_IMAGE"), name
    assert bad["wide"] in report["failures"]["wide"]
    assert report["failures"]["absent"].startswith("NETWORK")
    assert report["takesImages"]
    assert not report["blind"][0]
    assert "takes no images" in report["blind"][1]


def test_an_image_is_encoded_once(page, site):
    case("idefics3").write(site / "m")
    images(site, [[20, 70]])
    page.evaluate(f"() => {{ {WATCH} }}")
    script = """
    const submits = [];
    for (const text of ['a', 'b']) {
      calls.length = 0;
      await model.chat.completions.create(ask([{ type: 'text', text }, image('/20x70.png')], { max_tokens: 0 }));
      submits.push(calls.filter((name) => name === 'submit').length);
    }
    return submits;
    """
    first, second = run(page, ASK + script, url="/m/model.safetensors", options={"worker": False})
    # Its tiles are one batch.
    assert first == 1
    assert second == 0


def test_the_ai_sdks_files_are_images(lanecast, page, site, qwen):
    image = images(site, [[60, 90]])
    script = """
    const { createLanecast } = await import('/app/lanecast/ai/index.js');
    const bytes = await (await fetch('/60x90.png')).bytes();
    const texts = [];
    for (const data of [bytes, bytes.toBase64()]) {
      const content = [{ type: 'file', mediaType: 'image/png', data }, { type: 'text', text: 'what' }];
      const call = { prompt: [{ role: 'user', content }], temperature: 0, maxOutputTokens: 6 };
      texts.push((await createLanecast()(model).doGenerate(call)).content[0].text);
    }
    return texts;
    """
    texts = run(page, ASK + script, url="/qwen/model.safetensors", options={"backend": "cpu"})
    assert texts == [lanecast.json("chat", qwen, "--prompt", "what", *image, *EXACT)["text"]] * 2


def test_quantizing_applies_to_the_encoder(lanecast, qwen):
    image = [*images(lanecast.folder, [[60, 90]]), *CPU]
    assert 1e-3 < whole_error(lanecast.encode(qwen, *image, "--quantize", "q8_0"), lanecast.encode(qwen, *image)) < 3e-2
