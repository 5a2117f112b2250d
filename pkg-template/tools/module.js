// Makes the files of one module in pkg/wasm/ from what the linker wrote. Usage: node module.js LINKED.wasm NAME

import { execFileSync } from 'node:child_process';
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import binaryen from 'binaryen';
import { storeDifferences } from './differences.js';
import { findParts } from './reach.js';
import { relax } from './relax.js';
import { prune, reorder, shortenImports, tidy } from './shrink.js';
import { split } from './split.js';
import { withoutRelocations } from './writer.js';

const FOLDER = 'pkg/wasm';
const [path, name] = process.argv.slice(2);
const file = `${FOLDER}/${name}_bg.wasm`;
const scriptFile = `${FOLDER}/${name}.js`;
const linked = readFileSync(path);

mkdirSync(FOLDER, { recursive: true });
writeFileSync(file, withoutRelocations(relax(linked)));
const options = ['--target', 'web', '--omit-default-module-path', '--remove-producers-section'];
execFileSync('wasm-bindgen', [...options, '--out-dir', FOLDER, '--out-name', name, file], { stdio: 'inherit' });

binaryen.setDebugInfo(false);
const pruned = prune(readFileSync(file));
const found = findParts(linked, pruned);
const { bytes: whole, script } = shortenImports(tidy(pruned), readFileSync(scriptFile, 'utf8'));
writeFileSync(scriptFile, script);
const { main, parts } = split(whole, found.parts, found.unused);
for (const [part, bytes] of new Map([['bg', main], ...parts])) {
  writeFileSync(`${FOLDER}/${name}_${part}.wasm`, reorder(storeDifferences(bytes, found.constants)));
}

// Bundlers find a file only by a URL that is spelled out. src/web/parts.rs imports this script.
if (parts.size > 0) {
  const urls = [...parts.keys()].map((part) => `${part}: () => new URL('./${name}_${part}.wasm', import.meta.url),`);
  const lines = [
    "import { partFetcher } from '../starter.js';",
    'export const fetchPart = partFetcher({',
    ...urls,
    '});',
  ];
  writeFileSync(`${FOLDER}/${name}_parts.js`, `${lines.join('\n')}\n`);
}
