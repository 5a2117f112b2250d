// Prints what a page fetches before its first answer, for each job, and fails past the budget.

import { readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { gzipSync } from 'node:zlib';

const CHAT = 1_000_000;
const ANY_JOB = 1_600_000;
const GRAMMAR = 'wasm/grammar_bg.wasm';
const MULTIMODAL = ['decoders', 'multimodal', 'convolution'];
const RARE_ONNX = ['operators', 'convolution', 'doubles'];
const CPU = ['cpu', 'relaxed'];
const ON_REQUEST = ['graphemes', 'drafts', 'prefixes', 'tokens'];
const VECTORS = ['vectors/index.js', 'vectors/worker.js', 'wasm/vectors_bg.wasm'];

/** @param {string[]} parts */
const load = (...parts) => ['index.js', 'worker.js', ...['bg', ...parts].map((part) => `wasm/lanecast_${part}.wasm`)];

/** @param {string[]} parts */
const onnx = (...parts) => ['onnx/index.js', ...['bg', ...parts].map((part) => `wasm/onnx_${part}.wasm`)];

const JOBS = [
  { name: 'chat from GGUF', files: load('gguf', 'decoders', 'graphemes'), budget: CHAT },
  { name: 'chat from safetensors', files: load('safetensors', 'decoders', 'graphemes'), budget: CHAT },
  {
    name: 'chat from safetensors on the CPU',
    files: [...load('safetensors', 'decoders', 'graphemes', ...CPU), 'thread.js'],
  },
  { name: 'chat from ONNX', files: load('onnx') },
  { name: 'chat with images or sound', files: load('safetensors', ...MULTIMODAL) },
  { name: 'chat with a rarer decoder', files: load('safetensors', 'more_decoders', 'graphemes') },
  {
    name: 'chat with rarer images or sound',
    files: load('safetensors', 'more_decoders', 'more_multimodal', 'convolution'),
  },
  { name: 'chat with an adapter', files: load('safetensors', 'decoders', 'graphemes', 'adapters') },
  { name: 'lanecast/train', files: ['train.js', ...load('safetensors', 'decoders', 'graphemes', 'training')] },
  { name: 'embeddings', files: load('safetensors', 'embeddings') },
  { name: 'embeddings from a decoder', files: load('safetensors', 'decoders', 'embeddings') },
  { name: 'embeddings from ONNX', files: load('onnx', 'embeddings') },
  { name: 'speech', files: load('safetensors', 'speech', 'convolution') },
  { name: 'a Piper voice', files: load('onnx', 'speech', 'piper', 'operators', 'convolution') },
  { name: 'a JSON schema alone', files: [GRAMMAR] },
  { name: 'chat from ONNX with all it may need', files: [...load('onnx', ...ON_REQUEST, ...RARE_ONNX), GRAMMAR] },
  {
    name: 'chat with images or sound and all it may need',
    files: [...load('safetensors', 'gguf', ...ON_REQUEST, ...MULTIMODAL), GRAMMAR],
  },
  { name: 'lanecast/onnx', files: onnx(), budget: 700_000 },
  { name: 'lanecast/onnx on the CPU', files: [...onnx(...CPU), 'thread.js'] },
  { name: 'lanecast/onnx with every part', files: onnx(...RARE_ONNX, ...CPU) },
  {
    name: 'lanecast/check',
    files: ['check.js', ...['bg', 'diagnostics', 'more_decoders'].map((part) => `wasm/onnx_${part}.wasm`)],
  },
  { name: 'lanecast/vectors', files: VECTORS },
  { name: 'lanecast/vectors on the GPU', files: [...VECTORS, 'wasm/vectors_gpu.wasm'] },
];

for (const { name, files, budget = ANY_JOB } of JOBS) {
  const fetched = new Set(files.map((file) => join('pkg', file)));
  let bytes = 0;
  for (const file of fetched) {
    const content = readFileSync(file);
    bytes += gzipSync(content, { level: 9 }).length;
    const imports = file.endsWith('.js') ? String(content).matchAll(/\b(?:import|from) ?['"](\.[^'"]+)/g) : [];
    for (const [, path = ''] of imports) fetched.add(join(dirname(file), path));
  }
  console.error(`${name}: ${bytes} bytes gzipped${bytes > budget ? `, over its budget of ${budget}` : ''}`);
  if (bytes > budget) process.exitCode = 1;
}
