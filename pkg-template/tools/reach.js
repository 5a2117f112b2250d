// Finds what only each part of a module needs, and what nothing does, from the relocations that the linker kept.
// src/base/parts.rs has the idea. Their format: https://github.com/WebAssembly/tool-conventions/blob/main/Linking.md

import { dataSegments, functionBodies, importedFunctions, Reader, SECTION, section } from './reader.js';

const SYMBOL_TABLE = 8;
const SYMBOL = { function: 0, data: 1, section: 3 };
const UNDEFINED = 0x10;
const EXPLICIT_NAME = 0x40;

/** An address less a large index. It is read as unsigned, and so would not be found in its shorter form. */
const NEGATIVE = 2 ** 31;

/** What each kind of relocation refers to. Those that a module without threads or PIC has are all here. */
const REFERS_TO = new Map([
  [0, 'call'],
  [1, 'slot'],
  [2, 'slot'],
  [3, 'data'],
  [4, 'data'],
  [5, 'data'],
  [6, 'type'],
  [7, 'global'],
  [20, 'table'],
]);

/** llguidance exports an interface for C. */
export const UNUSED_EXPORT = /^llg_/;

/** The parts that a thread's worker has without the main module. Their constants go with the part that calls them. */
const FOR_THREADS = ['simd', 'relaxed'];
const THREADS_CALLER = 'cpu';

/** In either of Rust's ways of mangling names. */
const SPLIT_POINT = /^_(?:ZN|RI)\w*?13lanecast_base5parts\d+([a-z_]+).*11split_point/;

/**
 * A function, or a constant or static. `bytes` are a view of the module's.
 * @typedef {{ bytes: Buffer, address?: number, part?: string, calls: Item[], refers: Item[] }} Item
 * @typedef {{ slots: Set<number>, bytes: Set<number>, alone?: Set<number> }} Part Entries of the function table, and
 *   addresses of constants. One that must work `alone` also has those entries that the main module has too.
 */

/**
 * @param {Buffer} bytes
 * @returns {Item}
 */
const item = (bytes) => ({ bytes, calls: [], refers: [] });

/**
 * @param {Buffer} module
 * @param {(Item | undefined)[]} functions
 * @returns {(Item | undefined)[]} By the index of the symbol.
 */
function readSymbols(module, functions) {
  const linking = section(module, 'linking');
  linking.number();
  const table = new Reader(linking.sections().find(({ id }) => id === SYMBOL_TABLE)?.content ?? Buffer.of());
  const segments = dataSegments(module);

  /** @param {number} flags */
  function data(flags) {
    table.sized();
    if (flags & UNDEFINED) return undefined;
    const segment = segments[table.number()];
    const start = table.number();
    const end = start + table.number();
    // Zeroed statics have no segment.
    return segment && { ...item(segment.bytes.subarray(start, end)), address: segment.address + start };
  }

  return table.vector(() => {
    const kind = table.number();
    const flags = table.number();
    if (kind === SYMBOL.data) return data(flags);
    const index = table.number();
    const hasName = kind !== SYMBOL.section && (!(flags & UNDEFINED) || flags & EXPLICIT_NAME);
    const name = hasName ? String(table.sized()) : '';
    const own = kind === SYMBOL.function ? functions[index] : undefined;
    if (own) own.part ??= SPLIT_POINT.exec(name)?.[1];
    return own;
  });
}

/**
 * Gives each of `holders` what the relocations within its bytes lead to.
 * @param {Buffer} module
 * @param {'code' | 'data'} name
 * @param {Item[]} holders
 * @param {(Item | undefined)[]} symbols
 * @param {(address: number) => boolean} [isKept] For the code, where an address is a LEB128.
 */
function link(module, name, holders, symbols, isKept) {
  const relocations = section(module, `reloc.${name.toUpperCase()}`);
  const start = section(module, SECTION[name]).bytes.byteOffset;
  relocations.number();
  const all = relocations.vector(() => {
    const type = relocations.number();
    const kind = REFERS_TO.get(type);
    if (!kind) throw new Error(`relocations of type ${type} are not known`);
    const at = start + relocations.number();
    const target = relocations.number();
    if (kind === 'data') relocations.number();
    const isGone = kind === 'data' && isKept?.(new Reader(module.subarray(at - module.byteOffset)).number()) === false;
    return { at, kind, target: kind === 'type' || isGone ? undefined : symbols[target] };
  });
  const byPlace = new Map(all.map((relocation) => [relocation.at, relocation]));
  for (const holder of holders) {
    for (let offset = 0; offset < holder.bytes.length; offset++) {
      const relocation = byPlace.get(holder.bytes.byteOffset + offset);
      if (relocation?.target) (relocation.kind === 'call' ? holder.calls : holder.refers).push(relocation.target);
    }
  }
}

/**
 * A split point's calls are followed, but not the vtable that it refers to.
 * @param {Item[]} roots
 */
function reachable(roots) {
  const found = new Set(roots);
  for (const { calls, refers, part } of found) {
    for (const next of part ? calls : [...calls, ...refers]) found.add(next);
  }
  return found;
}

/**
 * The addresses of those of the items that are constants.
 * @param {Iterable<Item>} items
 * @param {number} end Where the constants end. Statics come after them, and stay in the main module.
 */
function addresses(items, end) {
  const all = new Set();
  for (const { address = end, bytes } of items) {
    for (let at = address; at < Math.min(address + bytes.length, end); at++) all.add(at);
  }
  return all;
}

/**
 * All the numbers in a module's code, and more: one is read from every byte on.
 * @param {Buffer} module
 */
function numbersInCode(module) {
  const found = new Set();
  let number = 0;
  for (const byte of Uint8Array.from(section(module, SECTION.code).bytes).reverse()) {
    number = byte < 128 ? byte : (byte & 127) | (number << 7);
    found.add(number);
  }
  return found;
}

/**
 * @param {Buffer} module As the linker wrote it, with `--emit-relocs`.
 * @param {Buffer} pruned The same without the code that never runs. An address that it lacks leads nowhere.
 * @returns {{ parts: Map<string, Part>, unused: Part, constants: Item[] }}
 */
export function findParts(module, pruned) {
  const bodies = functionBodies(module).map(item);
  const functions = [...Array.from({ length: importedFunctions(module) }, () => undefined), ...bodies];
  const symbols = readSymbols(module, functions);
  const data = symbols.flatMap((symbol) => (symbol?.address === undefined ? [] : symbol));
  const numbers = numbersInCode(pruned);
  link(module, 'code', bodies, symbols, (address) => address >= NEGATIVE || numbers.has(address));
  link(module, 'data', data, symbols);

  const exports = section(module, SECTION.export);
  const exported = exports.vector(() => {
    const isUsed = !UNUSED_EXPORT.test(String(exports.sized()));
    const isFunction = exports.number() === 0;
    const index = exports.number();
    return isUsed && isFunction ? (functions[index] ?? []) : [];
  });
  const main = reachable(exported.flat());

  const elements = section(module, SECTION.element);
  if (elements.number() !== 1 || elements.number() !== 0) throw new Error('the linker has not written one table');
  const firstSlot = elements.offset();
  const table = elements.vector(() => functions[elements.number()]);
  const [first] = dataSegments(module);
  const end = first.address + first.bytes.length;

  /**
   * @param {Set<Item>} all
   * @param {Set<Item>} others
   */
  function without(all, others) {
    const slots = table.flatMap((own, index) => (own && all.has(own) && !others.has(own) ? firstSlot + index : []));
    // The linker lets constants overlap.
    const needed = addresses(others, end);
    return { slots: new Set(slots), bytes: new Set([...addresses(all, end)].filter((at) => !needed.has(at))) };
  }

  const parts = new Map();
  const used = new Set(main);
  for (const name of new Set(bodies.flatMap(({ part }) => part ?? []))) {
    const all = reachable(bodies.flatMap(({ part, refers }) => (part === name ? refers : [])));
    parts.set(name, {
      ...without(all, main),
      alone: FOR_THREADS.includes(name) ? without(all, new Set()).slots : undefined,
    });
    for (const own of all) used.add(own);
  }
  for (const { bytes } of [...parts.values()].filter(({ alone }) => alone)) {
    for (const address of bytes) parts.get(THREADS_CALLER).bytes.add(address);
    bytes.clear();
  }
  return { parts, unused: without(new Set([...bodies, ...data]), used), constants: data };
}
