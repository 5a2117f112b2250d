"""Writes fixtures/embeddings.npz with sentence-transformers.

Run from tests/, with full/requirements.txt installed: python -m full.make_embeddings
"""

import tempfile
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

from support import encoders

with tempfile.TemporaryDirectory() as temporary:
    root = Path(temporary)
    folders = [encoders.write_encoder(root / case, case) for case in encoders.CONFIGS]
    folders += [encoders.write_encoder(root / mode, "bert", mode, "Normalize") for mode in encoders.POOLINGS]
    folders += [encoders.write_prompted(root / "prompted"), encoders.write_qwen3_embedder(root / "qwen3")]
    folders += [encoders.write_truncated(root / "truncated")]
    # One text at a time, so that the reference has no padding.
    vectors = {it.name: SentenceTransformer(str(it)).encode(encoders.TEXTS, batch_size=1) for it in folders}
vectors["minilm"] = SentenceTransformer(encoders.MINILM).encode(encoders.SENTENCES, batch_size=1)
np.savez(encoders.FIXTURE, **vectors)
