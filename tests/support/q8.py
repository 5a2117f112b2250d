"""The files that transformers.js takes for the dtype `q8`."""

from pathlib import Path

from onnxruntime.quantization import QuantType, quantize_dynamic


def quantize(folder: Path) -> None:
    """onnxruntime's convolutions take only unsigned weights, and without `reduce_range` its sums saturate on AVX2."""
    has_convolutions = (folder / "preprocessor_config.json").exists()
    codes = QuantType.QUInt8 if has_convolutions else QuantType.QInt8
    options = {"per_channel": True, "reduce_range": True, "extra_options": {"EnableSubgraph": True}}
    for graph in list(folder.glob("onnx/*.onnx")):
        quantize_dynamic(graph, graph.with_stem(f"{graph.stem}_quantized"), weight_type=codes, **options)
