// Runs the sessions on the CPU in one worker, which keeps them off the event loop.

import { Channel } from '../../channel.js';
import { baseUrl } from '../../location.js';
import { type Handle, type Opener, openHere, type Ports } from '../../onnx/handle.js';
import type { FileType } from '../../onnx/sources.js';
import { spawn } from '../workers.js';
import type { Results, SessionCall } from './calls.js';

let shared: Channel<SessionCall> | undefined;

/** A worker has a working folder of its own in some runtimes, and cannot be sent every blob. */
async function portable(file: FileType): Promise<FileType> {
  if (file instanceof Blob) return file.arrayBuffer();
  const isAddress = typeof file === 'string' || file instanceof URL;
  return isAddress && URL.canParse(file, baseUrl()) ? new URL(file, baseUrl()).href : file;
}

export const openInWorker: Opener = async (model, external, request, onReport, signal) => {
  if (!shared || shared.crash) {
    const worker = spawn('onnx');
    if (!worker) return openHere(model, external, request, onReport, signal);
    shared = new Channel(worker);
  }
  const channel = shared;
  const files = await Promise.all(external.map(async ({ path, data }) => ({ path, data: await portable(data) })));
  const opening = { kind: 'open', model: await portable(model), external: files, request } as const;
  const [session, ports] = await channel.call<never, [number, Ports]>(opening, onReport, signal);
  return {
    ports,
    prepare: (fetches, signal) => channel.call({ kind: 'prepare', session, fetches }, onReport, signal),
    async run(feeds, fetches, signal) {
      // Each feed is a copy already. A decoder's are its whole KV cache, for every token.
      const transfer = feeds.map(({ data }) => Object(data).buffer);
      const call = { kind: 'run', session, feeds, fetches, transfer } as const;
      return (await channel.call<never, Results>(call, onReport, signal)).outputs;
    },
    free: () => channel.call({ kind: 'free', session }),
  } satisfies Handle;
};
