// In a page each index has a worker of its own, whose end frees all its memory. Node's entry replaces this.

import { Channel, unavailable } from '../channel.js';
import { invalid, LanecastError } from '../error.js';
import { foreignWorker } from '../foreign.js';
import type { Call, Runtime } from './calls.js';

const ADVICE = "check the page's Content Security Policy, and open the index in a page or a dedicated worker";

function startWorker(): Worker {
  try {
    // Bundlers look for exactly this expression.
    return (
      foreignWorker('vectors/worker.js') ?? new Worker(new URL('./worker.js', import.meta.url), { type: 'module' })
    );
  } catch (cause) {
    throw unavailable(cause, ADVICE);
  }
}

export const closed = (): LanecastError => new LanecastError('DISPOSED', 'the index has been closed');

const refusePath = (): Promise<never> => Promise.reject(invalid('only in Node can a snapshot be a path; use a Blob'));

export let runtime: Runtime = {
  connect() {
    const channel = new Channel<Call>(startWorker(), ADVICE);
    return { call: (call, write) => channel.call(call, write), end: () => channel.end(closed()) };
  },
  openFile: refusePath,
  saveFile: refusePath,
};

export function setRuntime(own: Runtime): void {
  runtime = own;
}
