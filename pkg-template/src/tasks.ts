// The words through which threads share a job of the CPU backend. `src/cpu/threads/native.rs` works the same way.

/** `runner` is a slot of the function table. Thread `n` has its scratch memory `n * pitch` bytes further. */
export type Work = [runner: number, job: number, first: number, count: number, scratch: number, pitch: number];

/** The tasks that no thread has taken. Whoever lowers it from above zero has one, and may read `WORK`. */
export const LEFT = 0;
/** Each of these starts a cache line. */
export const DONE = 32;
export const SLEEPERS = 64;
export const FAILED = 65;
export const WORK = 66;
export const WORDS = 72;

export function takeTasks(words: Int32Array, table: WebAssembly.Table, thread: number): void {
  const word = (index: number): number => words[WORK + index] as number;
  let done = 0;
  for (let left = Atomics.sub(words, LEFT, 1); left > 0; left = Atomics.sub(words, LEFT, 1)) {
    table.get(word(0))(word(1), word(2) + word(3) - left, word(4) + thread * word(5));
    done++;
  }
  if (done > 0) Atomics.add(words, DONE, done);
}

/** What a helper is sent. */
export interface Helper {
  /** The kernels' part of the module. */
  module: WebAssembly.Module;
  memory: WebAssembly.Memory;
  slots: number;
  stack: number;
  words: Int32Array;
  thread: number;
}
