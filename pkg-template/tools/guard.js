// Changes in wasm-bindgen's scripts what they have no hook for.

import { readFileSync, writeFileSync } from 'node:fs';

/** @type {[RegExp, string][]} */
const CHANGES = [
  // The module is called through traps.ts.
  [/wasm = instance\.exports;/, 'wasm = guarded(instance.exports);'],
  // A shared memory that grows leaves its old views as they are.
  [/(cached\w+Memory0) === null \|\| .*\) \{$/gm, '$1?.buffer !== wasm.memory.buffer) {'],
  // Text cannot be decoded from one, or encoded into one.
  [/cachedTextDecoder\.decode\(bytes\)/, 'cachedTextDecoder.decode(bytes.slice())'],
  [/if \(!\('encodeInto' in cachedTextEncoder\)\) /, ''],
  // wgpu looks for a GPU only in a window or a web worker, and Node is neither.
  [/arg0\.Window;/, 'arg0.navigator;'],
];

// The other modules have no callbacks, so their callers see their traps, and they have no threads.
for (const file of ['pkg/wasm/lanecast.js', 'pkg/wasm/onnx.js', 'pkg/wasm/vectors.js']) {
  let script = readFileSync(file, 'utf8');
  for (const [own, changed] of CHANGES) {
    if (script.search(own) < 0) throw new Error(`${file} no longer has ${own}`);
    script = script.replace(own, changed);
  }
  writeFileSync(file, `${script}import { guarded } from '../traps.js';\n`);
}
