"""Sound for the tests: made up, or spoken by espeak-ng."""

import struct
import subprocess
from base64 import b64encode
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.cli import TIMEOUT

Samples = NDArray[np.float32]
RATE = 16000


def babble(count: int) -> Samples:
    """A gliding tone with overtones and noise, whose loudness changes, so that no two frames are alike."""
    at = np.arange(count)
    phase = at * 0.07 + 40 * np.sin(at / 1300)
    noise = np.random.RandomState(count).normal(0, 0.2, count)
    tones = sum(np.sin(phase * overtone) / overtone for overtone in range(1, 7))
    return np.asarray((tones + noise) * (0.12 + 0.1 * np.sin(at / 700)), np.float32)


def wav(samples: NDArray[Any], rate: int = RATE) -> bytes:
    """One channel of floats."""
    data = samples.astype("<f4").tobytes()
    fields = [b"RIFF", 36 + len(data), b"WAVEfmt ", 16, 3, 1, rate, 4 * rate, 4, 32, b"data", len(data)]
    return struct.pack("<4sI8sIHHIIHH4sI", *fields) + data


def base64(file: bytes) -> str:
    return b64encode(file).decode()


def ffmpeg(file: bytes, options: str) -> bytes:
    """Through pipes, so no header of the result has a length."""
    command = ["ffmpeg", "-v", "error", "-i", "-", *options.split(), "-"]
    return subprocess.run(command, input=file, capture_output=True, check=True, timeout=TIMEOUT).stdout


def decoded(file: bytes, rate: int = RATE) -> Samples:
    return np.frombuffer(ffmpeg(file, f"-ar {rate} -ac 1 -f f32le"), np.float32)


def spoken(text: str, voice: str = "en-us") -> Samples:
    command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
    return decoded(subprocess.run(command, capture_output=True, check=True, timeout=TIMEOUT).stdout)
