// What the wasm modules import to run the CPU backend on several threads.

import { foreignWorker } from './foreign.js';
import { node } from './node.js';
import { isShared } from './starter.js';
import { DONE, FAILED, type Helper, LEFT, SLEEPERS, takeTasks, WORDS, WORK, type Work } from './tasks.js';
import type { Guarded } from './traps.js';

/** More would only wait for memory, and for each other. */
const MOST_THREADS = 16;

/** A module whose one function is an instruction of relaxed SIMD. */
const RELAXED = [
  0, 97, 115, 109, 1, 0, 0, 0, 1, 6, 1, 96, 1, 123, 1, 123, 3, 2, 1, 0, 10, 9, 1, 7, 0, 32, 0, 253, 129, 2, 11,
];

export const hasRelaxedSimd = (): boolean => WebAssembly.validate(Uint8Array.from(RELAXED));

/** Without a number that is `asked` for, one for each core. */
export function threadCount({ unguarded }: Guarded, asked: number | undefined): number {
  const cores = node?.cores ?? navigator.hardwareConcurrency ?? 1;
  return isShared(unguarded) ? Math.min(asked ?? MOST_THREADS, cores) : 1;
}

/** Returns the function that shares a job. A helper that never starts leaves its share to the others. */
export function startThreads(
  module: WebAssembly.Module,
  { unguarded }: Guarded,
  stacks: Uint32Array,
): (...work: Work) => void {
  const { memory, table } = unguarded as { memory: WebAssembly.Memory; table: WebAssembly.Table };
  const words = new Int32Array(new SharedArrayBuffer(4 * WORDS));
  try {
    stacks.forEach((stack, index) => {
      // Bundlers look for exactly this expression.
      const worker = node
        ? node.startThread()
        : (foreignWorker('thread.js') ??
          new Worker(new URL('./thread.js', import.meta.url), { type: 'module', name: 'lanecast-thread' }));
      worker?.postMessage({ module, memory, slots: table.length, stack, words, thread: index + 1 } satisfies Helper);
    });
  } catch {}
  return (...work) => {
    words.set(work, WORK);
    Atomics.store(words, DONE, 0);
    Atomics.store(words, LEFT, work[3]);
    if (Atomics.load(words, SLEEPERS) > 0) Atomics.notify(words, LEFT, work[3] - 1);
    takeTasks(words, table, 0);
    while (Atomics.load(words, DONE) < work[3]) {
      if (Atomics.load(words, FAILED)) throw new WebAssembly.RuntimeError('a thread trapped');
    }
  };
}

/** Lets the event loop take a turn. A timer would wait for 4 ms, or for a second in a tab that is hidden. */
export function pause(): Promise<unknown> {
  const { setImmediate } = globalThis as { setImmediate?: (call: unknown) => void };
  return new Promise((resolve) => {
    // Node would take up to a thousand messages before its timers.
    if (node && setImmediate) return setImmediate(resolve);
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = () => resolve(port1.close());
    port2.postMessage(0);
  });
}
