// Node's worker threads, as the ports that a page's workers are.

import { existsSync } from 'node:fs';
import { Worker } from 'node:worker_threads';
import type { Port } from '../channel.js';

/** A message may list the buffers in it that its sender is done with. They are then moved, and not copied. */
export interface Transferring {
  transfer: ArrayBuffer[];
}

export type Role = 'engine' | 'onnx' | 'codecs' | 'thread';

/** Not `new URL('…', import.meta.url)`, for which a bundler would copy the script without its imports. */
const script = (): URL => new URL(import.meta.url.replace(/[^/]*$/, 'worker.js'));

/** Undefined in a bundle, which has no script for it. */
export function spawn(role: Role): Port | undefined {
  if (!import.meta.url.endsWith('/node/workers.js') || !existsSync(script())) return undefined;
  // The flags of `node -e` would be refused.
  const worker = new Worker(script(), { workerData: role, execArgv: [] });
  const port: Port = {
    postMessage: (message) => worker.postMessage(message, Object(message).transfer),
    terminate: () => worker.terminate(),
    setBusy: (isBusy) => (isBusy ? worker.ref() : worker.unref()),
    onmessage: null,
    onerror: null,
  };
  worker.on('message', (data) => port.onmessage?.({ data } as MessageEvent));
  worker.on('error', (error) => port.onerror?.({ message: String(error) } as ErrorEvent));
  worker.unref();
  return port;
}
