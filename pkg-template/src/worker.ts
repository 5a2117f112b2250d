// The worker's entry: it runs the calls of a WorkerEngine on a WasmEngine.

import { toError } from './error.js';
import type { Call, FromWorker, ToWorker } from './protocol.js';
import { WasmEngine } from './wasm-engine.js';

const engine = new WasmEngine();
const running = new Map<number, AbortController>();

function send(message: FromWorker): void {
  postMessage(message);
}

function run(id: number, call: Call, signal: AbortSignal): Promise<unknown> {
  const update = (value: unknown): void => send({ id, kind: 'update', value });
  switch (call.kind) {
    case 'load':
      return engine.load(call.sources, call.request, update, signal);
    case 'create':
      return engine.create(call.request, update, signal);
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
  const call = new AbortController();
  running.set(id, call);
  try {
    send({ id, kind: 'done', value: await run(id, data, call.signal) });
  } catch (thrown) {
    const { code, message } = toError(thrown);
    send({ id, kind: 'failed', failure: { code, message } });
  }
  running.delete(id);
});
