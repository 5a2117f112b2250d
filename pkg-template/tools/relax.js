// Turns the calls of two functions of src/simd/vector/wasm.rs into the instructions of relaxed SIMD that they stand for.
// With that feature on for any one function, LLVM would use it in all, and older browsers would refuse every file.

import { Reader, SECTION, section } from './reader.js';

const FUNCTION_NAMES = 1;
const CALL = 0;
const NOP = 1;
/** The relocations that have an addend. */
const DATA = [3, 4, 5];

/** A call that the linker may relocate has an index of five bytes. */
const CALL_BYTES = 6;

const INSTRUCTIONS = new Map([
  ['relaxed_madd', [0xfd, 0x85, 0x02]],
  ['relaxed_dot_add', [0xfd, 0x93, 0x02]],
]);

/** @param {Buffer} linked With its relocations. */
export function relax(linked) {
  const module = Buffer.from(linked);
  const subsections = section(module, 'name').sections();
  const names = new Reader(subsections.find(({ id }) => id === FUNCTION_NAMES)?.content ?? Buffer.of(0));
  const replacements = new Map(
    names.vector(() => {
      const index = names.number();
      const name = String(names.sized());
      return [index, [...INSTRUCTIONS].find(([own]) => name.includes('lanecast_simd') && name.includes(own))?.[1]];
    }),
  );
  const code = section(module, SECTION.code).bytes;
  const relocations = section(module, 'reloc.CODE');
  relocations.number();
  relocations.vector(() => {
    const [type, at] = [relocations.number(), relocations.number(), relocations.number()];
    if (DATA.includes(type)) relocations.number();
    const instruction = type === CALL && replacements.get(new Reader(code.subarray(at)).number());
    if (instruction) code.fill(NOP, at - 1, at - 1 + CALL_BYTES).set(instruction, at - 1);
  });
  return module;
}
