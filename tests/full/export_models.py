"""Exports pretrained models with both of torch's exporters, into the folder given."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import DynamicCache, EncoderDecoderCache

Module: Any = torch.nn.Module


class Forward(Module):  # type: ignore[misc]
    """A model, called as `function` says, on a flat list of tensors."""

    def __init__(self, model: Any, function: Any) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs: Any) -> Any:
        return self.function(self.model, *inputs)


def cache(tensors: Any) -> Any:
    return DynamicCache(list(zip(tensors[::2], tensors[1::2], strict=True)))


def flat(cached: Any) -> list[Any]:
    return [tensor for layer in cached.layers for tensor in (layer.keys, layer.values)]


def names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}.{layer}.{kind}" for layer in range(layers) for kind in ("key", "value")]


def past(layers: int, heads: int) -> dict[str, Any]:
    return {name: (torch.randn(2, heads, 5, 64), {0: "batch", 2: "past"}) for name in names("past_key_values", layers)}


def ids(length: int, axis: str) -> Any:
    return torch.ones(2, length, dtype=torch.int64), {0: "batch", 1: axis}


def decoder_only_step(model: Any, tokens: Any, mask: Any, positions: Any, *cached: Any) -> Any:
    result = model(input_ids=tokens, attention_mask=mask, position_ids=positions, past_key_values=cache(cached))
    return result.logits, *flat(result.past_key_values)


def decoder_step(model: Any, tokens: Any, encoded: Any, *cached: Any) -> Any:
    both = EncoderDecoderCache(cache(cached), DynamicCache())
    result = model(decoder_input_ids=tokens, encoder_outputs=(encoded,), past_key_values=both, use_cache=True)
    return result.logits, *flat(result.past_key_values.self_attention_cache)


def write(path: Path, module: Any, inputs: dict[str, Any], outputs: list[str], dynamo: bool, opset: int) -> None:
    examples, axes = tuple(example for example, _ in inputs.values()), {name: x[1] for name, x in inputs.items()}
    dynamic = (tuple(dict.fromkeys(free, torch.export.Dim.DYNAMIC) for free in axes.values()),)
    options: dict[str, Any] = {"dynamic_shapes": dynamic} if dynamo else {"dynamic_axes": axes}
    options |= {"input_names": list(inputs), "output_names": outputs}
    torch.onnx.export(module.eval(), examples, path, dynamo=dynamo, opset_version=opset, **options)


def export(folder: Path, name: str, model: Any, function: Any, inputs: dict[str, Any], outputs: list[str]) -> None:
    for exporter, opset in [("traced", 17), ("dynamo", 23)]:
        path = folder / exporter / f"{name}.onnx"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path, Forward(model, function), inputs, outputs, exporter == "dynamo", opset)


def main(folder: Path) -> None:
    images = {"pixels": (torch.randn(2, 3, 224, 224), {0: "batch"})}
    for name, repository in [("resnet", "microsoft/resnet-18"), ("vit", "google/vit-base-patch16-224")]:
        model = transformers.AutoModelForImageClassification.from_pretrained(repository)
        export(folder, name, model, lambda model, pixels: model(pixels).logits, images, ["logits"])

    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    inputs = {"input_ids": ids(3, "new"), "attention_mask": ids(8, "total"), "position_ids": ids(3, "new")}
    export(folder, "gpt2", model, decoder_only_step, inputs | past(12, 12), ["logits", *names("present", 12)])

    t5 = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    whisper = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    pairs = [
        ("t5", t5, {"input_ids": ids(7, "source"), "attention_mask": ids(7, "source")}, 6, 8),
        ("whisper", whisper, {"features": (torch.randn(2, 80, 3000), {0: "batch"})}, 4, 6),
    ]
    for name, model, inputs, layers, heads in pairs:
        export(
            folder,
            f"{name}_encoder",
            model.get_encoder(),
            lambda model, *inputs: model(*inputs)[0],
            inputs,
            ["encoded"],
        )
        inputs = {"input_ids": ids(3, "new"), "encoded": (torch.randn(2, 7, heads * 64), {0: "batch", 1: "source"})}
        outputs = ["logits", *names("present", layers)]
        export(folder, f"{name}_decoder", model, decoder_step, inputs | past(layers, heads), outputs)


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
