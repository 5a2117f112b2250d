"""Writes fixtures/features.bin: a signal, and then what each extractor makes of it, after its count, all as f32.

Run from tests/, with full/requirements.txt installed: python -m full.make_features
"""

from pathlib import Path
from typing import Any

import numpy as np
import transformers
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from support.sound import babble

SAMPLES = babble(2500)


def slaney(rate: int, size: int) -> Any:
    return mel_filter_bank(size // 2 + 1, 128, 0, rate / 2, rate, "slaney", "slaney")


def whisper(mels: int) -> Any:
    return transformers.WhisperFeatureExtractor(mels)(SAMPLES, sampling_rate=16000, padding=False).input_features[0].T


def parakeet() -> Any:
    features = transformers.ParakeetFeatureExtractor()(SAMPLES, sampling_rate=16000, return_tensors="np")
    return features.input_features[features.attention_mask]


def lfm2() -> Any:
    """transformers has no extractor for it, or for the next. These are libmtmd's settings."""
    emphasized = np.append(SAMPLES[0], SAMPLES[1:] - 0.97 * SAMPLES[:-1])
    options: Any = {"mel_filters": slaney(16000, 512), "mel_floor": 2**-24, "pad_mode": "constant", "power": 2}
    logs = spectrogram(emphasized, window_function(400), 400, 160, 512, log_mel="log", **options).T[:-1]
    return np.pad((logs - logs.mean(0)) / np.sqrt(logs.var(0, ddof=1) + 1e-5), [(0, 1), (0, 0)])


def ecapa() -> Any:
    options: Any = {"mel_filters": slaney(24000, 1024), "mel_floor": 1e-5, "center": False}
    return spectrogram(np.pad(SAMPLES, 384, "reflect"), window_function(1024), 1024, 256, log_mel="log", **options).T


def gemma4() -> Any:
    features = transformers.Gemma4AudioFeatureExtractor()([SAMPLES], return_tensors="np")
    return features.input_features[features.input_features_mask]


parts = [np.append(it.size, it) for it in [whisper(80), whisper(128), parakeet(), lfm2(), gemma4(), ecapa()]]
np.concatenate([SAMPLES, *parts]).astype("<f4").tofile(Path(__file__).parents[1] / "fixtures/features.bin")
