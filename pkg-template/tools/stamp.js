// Writes one name for this build into each wasm module and into a script, which starter.ts compares. Each
// module then ends with the place of its memory's flags, which starter.ts changes to share that memory.

import { createHash } from 'node:crypto';
import { appendFileSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import './guard.js';
import './minify.js';
import { memoryFlags } from './reader.js';
import { customSection } from './writer.js';

const files = readdirSync('pkg/wasm').map((name) => `pkg/wasm/${name}`);
const hash = files.sort().reduce((hash, file) => hash.update(readFileSync(file)), createHash('sha256'));
const build = `${JSON.parse(readFileSync('package.json', 'utf8')).version}+${hash.digest('hex').slice(0, 12)}`;

const section = customSection('lanecast', Buffer.from(build));
for (const file of files.filter((file) => file.endsWith('.wasm'))) {
  const place = Buffer.alloc(4);
  place.writeUInt32BE(memoryFlags(readFileSync(file)));
  appendFileSync(file, Buffer.concat([section, customSection('flags', place)]));
}
writeFileSync('pkg/wasm/build.js', `export const BUILD = '${build}';\n`);
writeFileSync('pkg/wasm/build.d.ts', 'export declare const BUILD: string;\n');
