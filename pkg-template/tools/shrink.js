// Makes a wasm module smaller after gzip, in place. Binaryen's usual passes would make it larger.

import { readFileSync, writeFileSync } from 'node:fs';
import binaryen from 'binaryen';
import { orderByLikeness } from './order.js';
import { constants, functionBodies, nameSection } from './sections.js';

/** Rust's functions that start a panic, by names without the crate's hash. */
const PANIC =
  /^core::(panicking::|option::(unwrap|expect)_failed|result::unwrap_failed|slice::index::slice_index_fail|str::slice_error_fail)/;

const LOCATION_BYTES = 16;

/**
 * A panic ends in a trap, and nothing prints its message. Trapping at once leaves the arguments dead at each call.
 * @param {binaryen.Module} module
 */
function trapAtPanics(module) {
  for (let index = 0; index < module.getNumFunctions(); index++) {
    const func = module.getFunctionByIndex(index);
    const name = binaryen.getFunctionInfo(func).name.replace(/\[\w+\]/, '');
    // @ts-expect-error Binaryen's types put `Function` on a module, where it is not.
    if (PANIC.test(name)) binaryen.Function.setBody(func, module.unreachable());
  }
}

/**
 * Only panics read a `Location`: the address and length of a source file's name, a line and a column.
 * @param {Buffer} module
 */
function eraseLocations(module) {
  const { address, bytes } = constants(module);
  const names = [];
  for (let at = 0; at + LOCATION_BYTES <= bytes.length; at += 4) {
    const [start, length] = [bytes.readUInt32LE(at) - address, bytes.readUInt32LE(at + 4)];
    const counts = [length, bytes.readUInt32LE(at + 8), bytes.readUInt32LE(at + 12)];
    if (start < 0 || counts.some((count) => count === 0 || count >= address)) continue;
    const name = bytes.subarray(start, start + length + 1);
    if (name.indexOf(0) !== length || name.toString('latin1', length - 3, length) !== '.rs') continue;
    bytes.fill(0, at, at + LOCATION_BYTES);
    names.push(name);
  }
  for (const name of names) name.fill(0);
  return module;
}

/** @param {Buffer} bytes */
function prune(bytes) {
  const module = binaryen.readBinary(bytes);
  trapAtPanics(module);
  const merge = 'duplicate-function-elimination';
  const tidy = ['rse', 'remove-unused-brs', 'remove-unused-names', 'vacuum', 'reorder-locals'];
  module.runPasses(['remove-unused-module-elements', merge, 'dae', ...tidy, merge]);
  return Buffer.from(module.emitBinary());
}

/**
 * Binaryen can order functions by name, so each is named for its place.
 * @param {Buffer} bytes
 */
function reorder(bytes) {
  const imported = WebAssembly.Module.imports(new WebAssembly.Module(bytes)).filter(({ kind }) => kind === 'function');
  const order = orderByLikeness(functionBodies(bytes));
  const names = new Map(order.map((index, place) => [imported.length + index, `f${String(place).padStart(7, '0')}`]));
  const module = binaryen.readBinary(Buffer.concat([bytes, nameSection(names)]));
  module.runPasses(['reorder-functions-by-name']);
  return module.emitBinary();
}

const file = process.argv[2];
binaryen.setDebugInfo(false);
writeFileSync(file, reorder(prune(eraseLocations(readFileSync(file)))));
