// Has wasm-bindgen's scripts call their modules through traps.ts, for which they have no hook of their own.

import { readFileSync, writeFileSync } from 'node:fs';

const [OWN, GUARDED] = ['wasm = instance.exports;', 'wasm = guarded(instance.exports);'];

// The grammar module has no callbacks, so its caller sees its traps.
for (const file of ['pkg/wasm/lanecast.js', 'pkg/wasm/onnx.js']) {
  const script = readFileSync(file, 'utf8');
  if (script.includes(GUARDED)) continue;
  if (!script.includes(OWN)) throw new Error(`${file} no longer has \`${OWN}\``);
  writeFileSync(file, `${script.replace(OWN, GUARDED)}import { guarded } from '../traps.js';\n`);
}
