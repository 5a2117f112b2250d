// transformers.js has a small graph for each of these ops, which its processors and samplers use.

import { interpolate_4d, matmul, rfft, slice, Tensor, topk } from '@huggingface/transformers';
import { Tensor as OwnTensor } from 'lanecast/onnx';

function waves(...dims) {
  const length = dims.reduce((count, size) => count * size);
  return new Tensor(
    'float32',
    Float32Array.from({ length }, (_, at) => Math.sin(at * at)),
    dims,
  );
}

export async function answer() {
  const [values, indices] = await topk(waves(2, 5000), 50);
  const results = {
    values,
    indices: indices.to('int32'),
    matmul: await matmul(waves(1, 5, 7), waves(1, 7, 3)),
    slice: await slice(waves(4, 9), [1], [8], [1], [3]),
    rfft: await rfft(waves(2, 12), new Tensor('int64', [1n], [])),
  };
  for (const mode of ['nearest', 'bilinear', 'bicubic']) {
    results[mode] = await interpolate_4d(waves(1, 2, 9, 5), { size: [4, 12], mode });
  }
  const lists = Object.entries(results).map(([name, tensor]) => [name, tensor.tolist()]);
  return { ...Object.fromEntries(lists), isOnLanecast: values.ort_tensor instanceof OwnTensor };
}
