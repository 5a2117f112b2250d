// Makes a wasm module smaller after gzip. Binaryen's usual passes would make it larger.

import binaryen from 'binaryen';
import { exportsOf, functions } from './lists.js';
import { orderByLikeness } from './order.js';
import { UNUSED_EXPORT } from './reach.js';
import { dataSegments, functionBodies, importedFunctions } from './reader.js';
import { nameSection } from './writer.js';

/** Rust's functions that start a panic, by names without the crate's hash. */
const PANIC =
  /^core::(panicking::|option::(unwrap|expect)_failed|result::unwrap_failed|slice::index::slice_index_fail|str::slice_error_fail)/;

/** The Eisel-Lemire algorithm, which `str::parse` tries on a float with many digits or a large exponent. */
const FLOAT_SHORTCUT = /^core::num::(imp::)?dec2flt::lemire::compute_float\b/;

const BIASED_FLOAT_BYTES = 16;
const LOCATION_BYTES = 16;
const MERGE = 'duplicate-function-elimination';

/**
 * @param {binaryen.Module} module
 * @param {RegExp} names
 * @param {(info: binaryen.FunctionInfo) => binaryen.ExpressionRef} body
 */
function replaceBodies(module, names, body) {
  for (const info of functions(module).filter(({ name }) => names.test(name.replace(/\[\w+\]/, '')))) {
    // @ts-expect-error Binaryen's types put `Function` on a module, where it is not.
    binaryen.Function.setBody(module.getFunction(info.name), body(info));
  }
}

/**
 * A panic ends in a trap, and nothing prints its message. Trapping at once leaves the arguments dead at each call.
 * @param {binaryen.Module} module
 */
function trapAtPanics(module) {
  replaceBodies(module, PANIC, () => module.unreachable());
}

/**
 * The shortcut has a table of 10 KB. A negative exponent in its result says that it has given up, and `str::parse` then
 * takes its slower way to the same float.
 * @param {binaryen.Module} module
 */
function skipFloatShortcut(module) {
  const { i32, i64 } = binaryen;
  replaceBodies(module, FLOAT_SHORTCUT, ({ name, params }) => {
    if (params !== binaryen.createType([i32, i64, i64])) throw new Error(`${name} has other parameters now`);
    const result = module.local.get(0, i32);
    return module.memory.fill(result, module.i32.const(0xff), module.i32.const(BIASED_FLOAT_BYTES));
  });
}

/**
 * Only panics read a `Location`: the address and length of a source file's name, a line and a column.
 * @param {Buffer} module
 */
function eraseLocations(module) {
  const [{ address, bytes }] = dataSegments(module);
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

/**
 * Drops code, and changes no number in what is left: reach.js looks for the linker's addresses there.
 * @param {Buffer} bytes
 */
export function prune(bytes) {
  const module = binaryen.readBinary(eraseLocations(bytes));
  trapAtPanics(module);
  skipFloatShortcut(module);
  for (const { name } of exportsOf(module)) if (UNUSED_EXPORT.test(name)) module.removeExport(name);
  module.runPasses(['remove-unused-module-elements', MERGE, 'dae', 'vacuum', 'dae', 'vacuum']);
  return Buffer.from(module.emitBinary());
}

/** @param {Buffer} bytes */
export function tidy(bytes) {
  const module = binaryen.readBinary(bytes);
  // Only functions of one instruction are inlined, such as the trap that a panic has become.
  binaryen.setAlwaysInlineMaxSize(1);
  binaryen.setFlexibleInlineMaxSize(0);
  binaryen.setOneCallerInlineMaxSize(0);
  module.runPasses(['inlining', 'dce', 'vacuum']);
  module.runPasses(['optimize-instructions', 'rse', 'remove-unused-brs', 'remove-unused-names']);
  module.runPasses(['simplify-locals-nostructure', 'vacuum', 'coalesce-locals', 'reorder-locals', MERGE]);
  return Buffer.from(module.emitBinary());
}

/**
 * Binaryen can order functions by name, so each is named for its place.
 * @param {Buffer} bytes
 */
export function reorder(bytes) {
  const imported = importedFunctions(bytes);
  const order = orderByLikeness(functionBodies(bytes));
  const names = new Map(order.map((index, place) => [imported + index, `f${String(place).padStart(7, '0')}`]));
  const module = binaryen.readBinary(Buffer.concat([bytes, nameSection(names)]));
  module.runPasses(['reorder-functions-by-name']);
  return Buffer.from(module.emitBinary());
}

/**
 * wasm-bindgen ends the name of each import with a hash, which gzip can do nothing with.
 * @param {Buffer} bytes
 * @param {string} script The module's own, which gives the imports under those names.
 */
export function shortenImports(bytes, script) {
  const module = binaryen.readBinary(bytes);
  const short = new Map();
  for (const { name, module: from, base, params, results } of functions(module)) {
    if (!from || !base?.startsWith('__wbg_')) continue;
    short.set(base, `_${short.size}`);
    module.addFunctionImport(name, from, short.get(base), params, results);
  }
  return {
    bytes: Buffer.from(module.emitBinary()),
    script: script.replace(/\b__wbg_\w+/g, (own) => short.get(own) ?? own),
  };
}
