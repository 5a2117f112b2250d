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
    folders += [encoders.add_dense(encoders.write_encoder(root / "dense"), "cls", encoders.SQUASHING)]
    folders += [
        encoders.add_dense(encoders.write_qwen3_embedder(root / "qwen3-dense"), "lasttoken", encoders.SQUASHING)
    ]
    folders += [encoders.write_limited(root / "limited"), encoders.write_templated(root / "templated")]
    folders += [encoders.write_limited(root / "left", model_max_length=9, truncation_side="left")]
    # One text at a time, so that the reference has no padding.
    vectors = {it.name: SentenceTransformer(str(it)).encode(encoders.TEXTS, batch_size=1) for it in folders}
    limited = SentenceTransformer(str(root / "limited"))
    vectors["limited-other"] = limited.encode(encoders.TEXTS, prompt_name="other", batch_size=1)
    gemma = SentenceTransformer(str(encoders.write_embedding_gemma(root / "embedding-gemma")))
    for name, encode in {"plain": gemma.encode, "query": gemma.encode_query, "document": gemma.encode_document}.items():
        vectors[f"gemma-{name}"] = encode(encoders.TEXTS, batch_size=1)
minilm = SentenceTransformer(encoders.MINILM)
vectors["minilm"] = minilm.encode(encoders.SENTENCES, batch_size=1)
vectors["minilm-long"] = minilm.encode([encoders.LONG])
for name, repository in encoders.REAL.items():
    model = SentenceTransformer(repository, model_kwargs={"dtype": "float32"})
    vectors[f"real-{name}"] = model.encode([*encoders.SENTENCES[::3], encoders.LONG], batch_size=1)
np.savez(encoders.FIXTURE, **vectors)
