// Gzip can do little with a table of rising numbers, such as Unicode's, and much with the differences between its rows.
// So a file holds those, and its start function adds them up again.

import { deflateRawSync } from 'node:zlib';
import binaryen from 'binaryen';
import { dataSegments } from './reader.js';

/** The sizes of a row that are tried, in bytes. */
const ROWS = [2, 4, 8, 12, 16];

/** About what a call in the start function costs. */
const LEAST_SAVING = 24;

const LEAST_TABLE_BYTES = 128;

/** @typedef {{ start: number, end: number, row: number }} Table */

/**
 * Takes from each byte the one that is a row before it, if that pays.
 * @param {Uint8Array} bytes
 * @returns {number} The size of a row, or 0.
 */
function subtractRows(bytes) {
  let best = { row: 0, bytes, size: deflateRawSync(bytes).length - LEAST_SAVING };
  for (const row of ROWS) {
    const differences = bytes.map((byte, at) => (at < row ? byte : byte - bytes[at - row]));
    const size = deflateRawSync(differences).length;
    if (size < best.size) best = { row, bytes: differences, size };
  }
  bytes.set(best.bytes);
  return best.row;
}

/**
 * @param {binaryen.Module} module
 * @param {Table[]} tables
 */
function addRowsAtStart(module, tables) {
  const { i32, local } = module;
  const [at, last, row] = [0, 1, 2].map((index) => () => local.get(index, binaryen.i32));
  const below = () => i32.add(at(), row());
  const step = module.block(null, [
    i32.store8(0, 1, below(), i32.add(i32.load8_u(0, 1, below()), i32.load8_u(0, 1, at()))),
    local.set(0, i32.add(at(), i32.const(1))),
    module.br('next', i32.lt_u(below(), last())),
  ]);
  const params = binaryen.createType([binaryen.i32, binaryen.i32, binaryen.i32]);
  module.addFunction('addRows', params, binaryen.none, [], module.loop('next', step));

  const calls = tables.map(({ start, end, row }) => {
    const operands = [start, end, row].map((value) => i32.const(value));
    return module.call('addRows', operands, binaryen.none);
  });
  if (module.getStart()) throw new Error('the module has a start function already');
  module.setStart(module.addFunction('start', binaryen.none, binaryen.none, [], module.block(null, calls)));
}

/**
 * @param {Buffer} file A main module, or a part.
 * @param {import('./reach.js').Item[]} constants Those of all the files.
 */
export function storeDifferences(file, constants) {
  const edited = Buffer.from(file);
  const large = constants.filter(({ bytes }) => bytes.length >= LEAST_TABLE_BYTES);
  /** @type {Table[]} */
  const tables = [];
  for (const segment of dataSegments(edited)) {
    for (const { address: start = 0, bytes } of large) {
      const end = start + bytes.length;
      if (start < segment.address || end > segment.address + segment.bytes.length) continue;
      const row = subtractRows(segment.bytes.subarray(start - segment.address, end - segment.address));
      // Constants may overlap, so the last to be changed is the first to be restored.
      if (row > 0) tables.unshift({ start, end, row });
    }
  }
  if (tables.length === 0) return file;
  const module = binaryen.readBinary(edited);
  addRowsAtStart(module, tables);
  return Buffer.from(module.emitBinary());
}
