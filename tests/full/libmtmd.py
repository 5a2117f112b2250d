"""llama.cpp's libmtmd, built from the sources of llama-cpp-python, through that package's own bindings."""

import ctypes
import importlib
import os
import subprocess
import sys
import types
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image


@cache
def bindings() -> tuple[Any, Any]:
    source = Path(sys.argv[1]).resolve()
    build, options = source / "build", ["-DBUILD_SHARED_LIBS=ON", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_BUILD_SERVER=OFF"]
    if not (build / "bin/libmtmd.so").exists():
        subprocess.run(["cmake", "-S", source, "-B", build, *options], check=True)
        subprocess.run(["cmake", "--build", build, "--target", "mtmd", "-j2"], check=True)
    os.environ["LLAMA_CPP_LIB_PATH"] = os.environ["MTMD_CPP_LIB"] = str(build / "bin")
    # The package itself needs more than its bindings do.
    sys.modules["llama_cpp"] = package = types.ModuleType("llama_cpp")
    package.__path__ = [str(source.parents[1] / "llama_cpp")]
    return importlib.import_module("llama_cpp.llama_cpp"), importlib.import_module("llama_cpp.mtmd_cpp")


def floats(pointer: Any, count: int) -> NDArray[Any]:
    return np.ctypeslib.as_array(ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float)), (count,)).copy()


class Pair:
    """A model and the mmproj beside it, on the CPU, with no flash attention and a cache of f32."""

    def __init__(self, model: Path) -> None:
        self.llama, self.mtmd = llama, mtmd = bindings()
        llama.llama_backend_init()
        self.model = llama.llama_model_load_from_file(bytes(model), llama.llama_model_default_params())
        options = mtmd.mtmd_context_params_default()
        options.use_gpu, options.warmup, options.flash_attn_type = False, False, 0
        options.n_threads = 1
        self.encoders = mtmd.mtmd_init_from_file(bytes(model.with_name("mmproj.gguf")), self.model, options)
        assert self.encoders
        self.width = llama.llama_model_n_embd(self.model)

    def bitmap(self, samples: NDArray[Any]) -> Any:
        pointer = samples.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        return self.mtmd.mtmd_bitmap_init_from_audio(len(samples), pointer)

    def chunks(self, bitmap: Any, encodes: bool = True) -> Iterator[list[int] | NDArray[Any]]:
        """What takes the place of one file: runs of tokens, and embeddings. Unless it `encodes`, those are zeros."""
        mtmd = self.mtmd
        chunks, marker = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(marker, len(marker), False, True)
        assert (
            mtmd.mtmd_tokenize(self.encoders, chunks, ctypes.byref(text), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1)
            == 0
        )
        for chunk in (mtmd.mtmd_input_chunks_get(chunks, at) for at in range(mtmd.mtmd_input_chunks_size(chunks))):
            count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT:
                yield mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))[:count]
            elif encodes:
                assert mtmd.mtmd_encode_chunk(self.encoders, chunk) == 0
                yield floats(mtmd.mtmd_get_output_embd(self.encoders), count * self.width).reshape(count, -1)
            else:
                yield np.zeros((count, self.width), np.float32)

    def encode(self, samples: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([it for it in self.chunks(self.bitmap(samples)) if isinstance(it, np.ndarray)])

    def see(self, image: Image.Image, encodes: bool) -> Iterator[list[int] | NDArray[Any]]:
        pixels = (ctypes.c_uint8 * (3 * image.width * image.height)).from_buffer_copy(image.tobytes())
        return self.chunks(self.mtmd.mtmd_bitmap_init(*image.size, pixels), encodes)

    def speak(self, text: str, voice: NDArray[Any] | None, language: str, frames: int, allowed: list[int]) -> Any:
        """Greedily, with first codes among the `allowed` tokens."""
        llama, mtmd, options = self.llama, self.mtmd, self.llama.llama_context_default_params()
        options.embeddings, options.flash_attn_type, options.type_k, options.type_v = True, 0, 0, 0
        options.n_threads = options.n_threads_batch = 1
        context = llama.llama_init_from_model(self.model, options)
        helper, request = mtmd.mtmd_helper_gen_audio_init(context, self.encoders), mtmd.mtmd_helper_gen_audio_inp()
        request.prompt, request.prompt_len, request.lang = text.encode(), len(text.encode()), language.encode()
        request.speaker_ref = None if voice is None else self.bitmap(voice)
        request.top_k, request.top_p = 1, 1
        assert mtmd.mtmd_helper_gen_audio_set_input(helper, ctypes.byref(request)) == 0
        assert mtmd.mtmd_helper_gen_audio_step_prompt(helper, 512) == 0
        state, stop = llama.llama_get_embeddings_ith(context, -1), ctypes.c_bool()
        for _ in range(frames):
            logits = floats(llama.llama_get_logits_ith(context, -1), max(allowed) + 1)
            token, following = allowed[logits[allowed].argmax()], ctypes.POINTER(ctypes.c_float)()
            step = mtmd.mtmd_helper_gen_audio_step_gen(
                helper, token, state, ctypes.byref(following), ctypes.byref(stop)
            )
            assert step == 0
            if stop.value:
                break
            state = following
        rate, data, size, count = ctypes.c_int32(), ctypes.POINTER(ctypes.c_char)(), ctypes.c_size_t(), ctypes.c_int64()
        assert mtmd.mtmd_helper_gen_audio_get_output(helper, *map(ctypes.byref, [rate, data, size, count])) == 0
        return floats(data, count.value)
