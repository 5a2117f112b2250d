// The entry of a thread of the CPU backend. It takes tasks until its worker is ended.

import { FAILED, type Helper, LEFT, SLEEPERS, takeTasks } from './tasks.js';

/** About half a millisecond, which is longer than the engine takes between two decode steps. */
const SPINS = 100_000;

export function help({ module, memory, slots, stack, words, thread }: Helper): never {
  const table = new WebAssembly.Table({ element: 'anyfunc', initial: slots, maximum: slots });
  const own = { memory, table, stack: new WebAssembly.Global({ value: 'i32', mutable: true }, stack) };
  new WebAssembly.Instance(module, { main: own });
  try {
    for (;;) {
      for (let spin = 0; spin < SPINS && Atomics.load(words, LEFT) <= 0; spin++);
      if (Atomics.load(words, LEFT) <= 0) {
        Atomics.add(words, SLEEPERS, 1);
        const left = Atomics.load(words, LEFT);
        if (left <= 0) Atomics.wait(words, LEFT, left);
        Atomics.sub(words, SLEEPERS, 1);
      }
      takeTasks(words, table, thread);
    }
  } finally {
    Atomics.store(words, FAILED, 1);
  }
}

globalThis.addEventListener?.('message', ({ data }: MessageEvent<Helper>) => help(data));
