"""A real vision model, end to end, on the one tile that a software adapter can afford."""

import numpy as np
import pytest

from support.browser import run
from support.recorded import whole_error

QUESTION = "What color is the circle?"
pytestmark = [pytest.mark.full, pytest.mark.parametrize("form", ["smolvlm/model.safetensors", "smolvlm.gguf"])]


def test_natively(lanecast, forms, form):
    image, want = ["--image", forms / "smolvlm/drawing.png"], np.load(forms / "smolvlm/reference.npz")
    error = whole_error(lanecast.encode(forms / form, *image), want["embeddings"])
    print("error", error)
    assert error < 2e-2
    reply = lanecast.json("chat", forms / form, "--prompt", QUESTION, *image, "--temperature", 0, "--max-tokens", 12)
    print(reply)
    assert reply["usage"]["prompt_tokens"] == len(want["prompt"])
    assert "red" in reply["text"].lower()


def test_in_chromium(page, site, forms, form):
    (site / "forms").symlink_to(forms)
    script = """
    const options = form.endsWith('gguf') ? { mmproj: '/forms/mmproj-smolvlm.gguf' } : {};
    const model = await loadOnGpu(`/forms/${form}`, options);
    const image = { type: 'image_url', image_url: { url: '/forms/smolvlm/drawing.png' } };
    const reply = await model.chat.completions.create(ask([image, { type: 'text', text }], { max_tokens: 12 }));
    return reply.choices[0].message.content;
    """
    print(reply := run(page, script, form=form, text=QUESTION))
    assert "red" in reply.lower()
