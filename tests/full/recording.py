"""What the fixtures of vision and of sound keep of transformers."""

from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from full.make_families import as_json
from full.vision_configs import FIRST_MARK
from support.recorded import TOKENS, digest
from support.vision import FIXTURES, FORMS, Case


def continued(model: Any, inputs: Any) -> tuple[list[int], NDArray[Any]]:
    """Greedily, and each time over the whole text, with no cache."""
    inputs, rows = dict(inputs), []
    for _ in range(TOKENS):
        rows.append(model(**inputs, use_cache=False).logits[0, -1].numpy())
        second, first = np.sort(rows[-1])[-2:]
        assert first - second > 2e-3, "a near tie"
        added = {"input_ids": int(rows[-1].argmax()), "attention_mask": 1, "token_type_ids": 0, "mm_token_type_ids": 0}
        assert added["input_ids"] < FIRST_MARK
        for key in added.keys() & inputs.keys():
            inputs[key] = torch.cat([inputs[key], torch.tensor([[added[key]]])], 1)
    return [int(row.argmax()) for row in rows], np.stack(rows)


def save(case: Case, logits: NDArray[Any], embeddings: dict[str, NDArray[Any]]) -> None:
    usual = [("forms", FORMS), ("reference", "transformers")]
    fields = {key: it for key, it in asdict(case).items() if key != "name" and (key, it) not in usual}
    (FIXTURES / f"{case.name}.json").write_text(as_json(fields, 4) + "\n")
    np.savez(FIXTURES / f"{case.name}.npz", allow_pickle=False, logits=digest(logits), **embeddings)
