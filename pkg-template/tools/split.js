// Cuts a module into a main one and its parts. They share the memory and the function table, where a part fills in what
// was left out of the main module. A part calls the main module's functions as imports.

import binaryen from 'binaryen';
import { exportsOf, functions, globals, list, tables } from './lists.js';
import { dataSegments } from './reader.js';
import { withData } from './writer.js';

/** What a part imports from. pkg-template/src/starter.ts passes the main module's exports under this name. */
const MAIN = 'main';

/** A gap between constants that costs less to repeat than a new segment does. */
const SHORT_GAP = 24;

/** pkg-template/src/thread.ts gives a thread its own of the first of each: the functions, and the stack pointer. */
const tableName = (/** @type {number} */ index) => `table${index || ''}`;
const globalName = (/** @type {number} */ index) => (index ? `global${index}` : 'stack');

/** @typedef {import('./reach.js').Part} Part */

/**
 * Numbers as runs, in order.
 * @param {Iterable<number>} numbers
 * @param {number} gap The most that may be missing within a run.
 */
function runs(numbers, gap) {
  /** @type {{ start: number, end: number }[]} */
  const all = [];
  for (const number of Uint32Array.from(numbers).sort()) {
    const last = all.at(-1);
    if (last && number <= last.end + gap) last.end = number + 1;
    else all.push({ start: number, end: number + 1 });
  }
  return all;
}

/**
 * Leaves in the function table only the slots that `keep` accepts.
 * @param {binaryen.Module} module
 * @param {(slot: number) => boolean} keep
 */
function keepSlots(module, keep) {
  const segments = list(module.getNumElementSegments(), (index) => module.getElementSegmentByIndex(index));
  for (const { name, table, offset, data } of segments.map(binaryen.getElementSegmentInfo)) {
    const first = Number(/** @type {binaryen.ConstInfo} */ (binaryen.getExpressionInfo(offset)).value);
    const slots = list(data.length, (index) => first + index).filter(keep);
    module.removeElementSegment(name);
    for (const { start, end } of runs(slots, 0)) {
      const names = data.slice(start - first, end - first);
      module.addActiveElementSegment(table, `slot${start}`, names, module.i32.const(start));
    }
  }
}

/** @param {binaryen.Module} module */
function dropUnused(module) {
  module.runPasses(['remove-unused-module-elements']);
}

/**
 * @param {Buffer} whole
 * @param {Part} part
 * @param {Set<string>} inMain
 * @param {(name: string) => string} importName
 */
function extract(whole, part, inMain, importName) {
  const module = binaryen.readBinary(whole);
  for (const { name } of exportsOf(module)) module.removeExport(name);
  keepSlots(module, (slot) => (part.alone ?? part.slots).has(slot));
  for (const [index, { name }] of tables(module).entries()) module.addTableImport(name, MAIN, tableName(index));
  for (const [index, { name, type, mutable }] of globals(module).entries())
    module.addGlobalImport(name, MAIN, globalName(index), type, mutable);
  module.addMemoryImport('0', MAIN, 'memory');
  const shared = functions(module).filter(({ name }) => inMain.has(name) && !part.alone);
  for (const { name, params, results } of shared) {
    module.removeFunction(name);
    module.addFunctionImport(name, MAIN, name, params, results);
  }
  dropUnused(module);
  for (const { name, params, results } of functions(module).filter((info) => info.module)) {
    if (part.alone) throw new Error(`a thread's part calls the script's ${name}`);
    module.addFunctionImport(name, MAIN, importName(name), params, results);
  }

  const [{ address, bytes }] = dataSegments(whole);
  const segments = runs(part.bytes, SHORT_GAP).map(({ start, end }) => {
    return { address: start, bytes: bytes.subarray(start - address, end - address) };
  });
  return withData(Buffer.from(module.emitBinary()), segments);
}

/**
 * @param {Buffer} whole
 * @param {Map<string, Part>} parts
 * @param {Part} unused What goes in no file.
 */
export function split(whole, parts, unused) {
  const main = binaryen.readBinary(whole);
  const leftOut = [...parts.values(), unused];
  for (const [index, { name }] of tables(main).entries()) main.addTableExport(name, tableName(index));
  for (const [index, { name }] of globals(main).entries()) main.addGlobalExport(name, globalName(index));
  keepSlots(main, (slot) => !leftOut.some(({ slots }) => slots.has(slot)));

  // Only the main module gets the scripts' functions, so it keeps them all for its parts.
  const imports = functions(main).filter(({ module }) => module);
  for (const { name } of imports) main.addFunctionExport(name, `import${name}`);
  dropUnused(main);
  for (const { name } of imports) main.removeExport(`import${name}`);
  const inMain = new Set(functions(main).map(({ name }) => name));

  /** @type {Map<string, string>} */
  const exported = new Map();
  /** @param {string} name */
  const importName = (name) => exported.get(name) ?? exported.set(name, String(exported.size)).get(name) ?? '';
  const extracted = new Map([...parts].map(([name, part]) => [name, extract(whole, part, inMain, importName)]));
  for (const [name, external] of exported) main.addFunctionExport(name, external);

  const bytes = Buffer.from(main.emitBinary());
  const [constants] = dataSegments(bytes);
  for (const part of leftOut) for (const address of part.bytes) constants.bytes[address - constants.address] = 0;
  return { main: bytes, parts: extracted };
}
