// Prints what a page fetches before its first answer, and fails past the budget.

import { readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { gzipSync } from 'node:zlib';

const ENTRIES = [
  { name: 'lanecast', files: ['index.js', 'worker.js', 'wasm/lanecast_bg.wasm'], budget: 1_400_000 },
  { name: 'lanecast/onnx', files: ['onnx/index.js', 'wasm/onnx_bg.wasm'], budget: 800_000 },
  { name: 'the first JSON schema', files: ['wasm/grammar_bg.wasm'], budget: Infinity },
];

for (const { name, files, budget } of ENTRIES) {
  const fetched = new Set(files.map((file) => join('pkg', file)));
  let bytes = 0;
  for (const file of fetched) {
    const content = readFileSync(file);
    bytes += gzipSync(content, { level: 9 }).length;
    const imports = file.endsWith('.js') ? String(content).matchAll(/^(?:import|export) .* from ['"](\..+)['"]/gm) : [];
    for (const [, path = ''] of imports) fetched.add(join(dirname(file), path));
  }
  console.error(`${name}: ${bytes} bytes gzipped${bytes > budget ? `, over its budget of ${budget}` : ''}`);
  if (bytes > budget) process.exitCode = 1;
}
