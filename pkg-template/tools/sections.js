// The little of wasm's binary format that the build reads and writes: https://webassembly.github.io/spec/core/binary/

const HEADER_BYTES = 8;
const CUSTOM_SECTION = 0;
const CODE_SECTION = 10;
const DATA_SECTION = 11;
const FUNCTION_NAMES = 1;

/**
 * @param {number} value
 * @returns {Buffer}
 */
function leb128(value) {
  return value < 128 ? Buffer.of(value) : Buffer.concat([Buffer.of(value | 128), leb128(value >>> 7)]);
}

/** @param {Buffer[]} parts */
function sized(...parts) {
  const bytes = Buffer.concat(parts);
  return Buffer.concat([leb128(bytes.length), bytes]);
}

/**
 * @param {string} name
 * @param {Buffer} content
 */
export function customSection(name, content) {
  return Buffer.concat([Buffer.of(CUSTOM_SECTION), sized(sized(Buffer.from(name)), content)]);
}

/** @param {Map<number, string>} names By the index of their function. */
export function nameSection(names) {
  const sorted = [...names].sort(([a], [b]) => a - b);
  const entries = Buffer.concat(sorted.flatMap(([index, name]) => [leb128(index), sized(Buffer.from(name))]));
  return customSection('name', Buffer.concat([Buffer.of(FUNCTION_NAMES), sized(leb128(names.size), entries)]));
}

/**
 * Reads the section with this id, from after its size.
 * @param {Buffer} module
 * @param {number} id
 */
function section(module, id) {
  let at = HEADER_BYTES;
  /** @returns {number} */
  const number = () => {
    const byte = module.readUInt8(at++);
    return byte < 128 ? byte : byte - 128 + 128 * number();
  };
  const item = () => {
    const length = number();
    at += length;
    return module.subarray(at - length, at);
  };
  while (module.readUInt8(at++) !== id) item();
  number();
  return { number, item };
}

/** @param {Buffer} module */
export function functionBodies(module) {
  const { number, item } = section(module, CODE_SECTION);
  return Array.from({ length: number() }, item);
}

/**
 * The first data segment, where the linker puts constants. Its bytes are a view of the module's.
 * @param {Buffer} module
 */
export function constants(module) {
  const { number, item } = section(module, DATA_SECTION);
  // The count of segments and this one's mode, and then `i32.const address; end`.
  const [, , , address = 0] = Array.from({ length: 5 }, number);
  return { address, bytes: item() };
}
