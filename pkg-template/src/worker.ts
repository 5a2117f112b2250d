// The worker's entry: it runs the calls of a WorkerEngine on a WasmEngine.

import { toError } from './error.js';
import type { Call, FromWorker, Piece, ToWorker } from './protocol.js';
import { WasmEngine } from './wasm-engine.js';

const engine = new WasmEngine();
const running = new Map<number, AbortController>();
const pulling = new Map<number, (piece: Piece) => void>();

function send(message: FromWorker): void {
  postMessage(message);
}

async function pull(id: number): Promise<Uint8Array | undefined> {
  send({ id, kind: 'pull' });
  const { bytes, problem } = await new Promise<Piece>((resolve) => pulling.set(id, resolve));
  if (problem !== undefined) throw new Error(problem);
  return bytes;
}

function run(id: number, call: Call, signal: AbortSignal): Promise<unknown> {
  const update = (value: unknown): void => send({ id, kind: 'update', value });
  switch (call.kind) {
    case 'load':
      return engine.load(call.sources, call.request, update, signal);
    case 'create':
      return engine.create(call.request, call.hasFile ? () => pull(id) : undefined, update, signal);
    case 'bench':
      return engine.bench(call.request, signal);
    case 'inspect':
      return engine.inspect();
    case 'dispose':
      return engine.dispose();
  }
}

addEventListener('message', async ({ data }: MessageEvent<ToWorker>) => {
  const { id } = data;
  if (data.kind === 'abort') return running.get(id)?.abort();
  if (data.kind === 'piece') return pulling.get(id)?.(data);
  const call = new AbortController();
  running.set(id, call);
  try {
    send({ id, kind: 'done', value: await run(id, data, call.signal) });
  } catch (thrown) {
    const { code, message } = toError(thrown);
    send({ id, kind: 'failed', failure: { code, message } });
  }
  running.delete(id);
  pulling.delete(id);
});
