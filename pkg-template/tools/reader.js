// Reads wasm's binary format: https://webassembly.github.io/spec/core/binary/

const HEADER_BYTES = 8;

export const SECTION = { custom: 0, import: 2, memory: 5, export: 7, element: 9, code: 10, data: 11, dataCount: 12 };

const KIND = { function: 0, table: 1, memory: 2, global: 3 };

export class Reader {
  at = 0;

  /** @param {Buffer} bytes */
  constructor(bytes) {
    this.bytes = bytes;
  }

  get isDone() {
    return this.at === this.bytes.length;
  }

  /**
   * An unsigned LEB128.
   * @returns {number}
   */
  number() {
    const byte = this.bytes.readUInt8(this.at++);
    return byte < 128 ? byte : byte - 128 + 128 * this.number();
  }

  /** Bytes after their count. They are a view, not a copy. */
  sized() {
    const length = this.number();
    this.at += length;
    return this.bytes.subarray(this.at - length, this.at);
  }

  /**
   * Items after their count.
   * @template T
   * @param {() => T} item
   */
  vector(item) {
    return Array.from({ length: this.number() }, item);
  }

  /** `i32.const value; end` */
  offset() {
    this.at++;
    const value = this.number();
    this.at++;
    return value;
  }

  /** Sections, or a custom section's subsections, up to the end. */
  sections() {
    const all = [];
    while (!this.isDone) all.push({ id: this.number(), content: this.sized() });
    return all;
  }
}

/** @param {Buffer} module */
export function sections(module) {
  return new Reader(module.subarray(HEADER_BYTES)).sections();
}

/**
 * @param {Buffer} module
 * @param {number | string} wanted An id, or the name of a custom section.
 */
export function section(module, wanted) {
  for (const { id, content } of sections(module)) {
    const reader = new Reader(content);
    if (wanted === (id === SECTION.custom ? String(reader.sized()) : id)) return reader;
  }
  throw new Error(`the module has no section ${wanted}`);
}

/** @param {Buffer} module */
export function functionBodies(module) {
  const code = section(module, SECTION.code);
  return code.vector(() => code.sized());
}

/**
 * Each import's kind, and where in the module its type starts.
 * @param {Buffer} module
 */
function imports(module) {
  const found = sections(module).find(({ id }) => id === SECTION.import);
  const reader = new Reader(found?.content ?? Buffer.of(0));
  return reader.vector(() => {
    reader.sized();
    reader.sized();
    const kind = reader.number();
    const at = reader.bytes.byteOffset - module.byteOffset + reader.at;
    if (kind === KIND.table || kind === KIND.global) reader.number();
    const flags = reader.number();
    // Limits are a least size, and perhaps a greatest.
    if (kind === KIND.table || kind === KIND.memory) for (let left = flags & 1; left >= 0; left--) reader.number();
    return { kind, at };
  });
}

/** @param {Buffer} module */
export function importedFunctions(module) {
  return imports(module).filter(({ kind }) => kind === KIND.function).length;
}

/**
 * Where the flags of its one memory are.
 * @param {Buffer} module
 */
export function memoryFlags(module) {
  const imported = imports(module).find(({ kind }) => kind === KIND.memory);
  return imported?.at ?? section(module, SECTION.memory).bytes.byteOffset - module.byteOffset + 1;
}

/**
 * The linker puts the constants in the first.
 * @param {Buffer} module
 */
export function dataSegments(module) {
  const data = section(module, SECTION.data);
  return data.vector(() => {
    if (data.number() !== 0) throw new Error('a data segment is not active');
    return { address: data.offset(), bytes: data.sized() };
  });
}
