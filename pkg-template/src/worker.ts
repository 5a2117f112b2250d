// The worker's entry: it runs the calls of a WorkerEngine on a WasmEngine.

import { toError } from './error.js';
import type { Call, FromWorker, ToWorker } from './protocol.js';
import { WasmEngine } from './wasm-engine.js';

const engine = new WasmEngine();
let current = new AbortController();

function send(message: FromWorker): void {
  postMessage(message);
}

function run(call: Call, signal: AbortSignal): Promise<unknown> {
  const update = (value: unknown): void => send({ kind: 'update', value });
  switch (call.kind) {
    case 'load':
      return engine.load(call.source, call.request, update, signal);
    case 'create':
      return engine.create(call.request, update, signal);
    case 'bench':
      return engine.bench(call.request, signal);
    case 'dispose':
      return engine.dispose();
  }
}

addEventListener('message', async ({ data }: MessageEvent<ToWorker>) => {
  if (data.kind === 'abort') return current.abort();
  current = new AbortController();
  try {
    send({ kind: 'done', value: await run(data, current.signal) });
  } catch (thrown) {
    const { code, message } = toError(thrown);
    send({ kind: 'failed', failure: { code, message } });
  }
});
