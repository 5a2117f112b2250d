import type { Benchmark } from './bench-types.js';
import { Channel, type Port, unavailable } from './channel.js';
import type { Engine, Loaded, NamedBytes, Pull, Report, Source, Sources, Training, TrainingStep } from './engine.js';
import { aborted, disposed } from './error.js';
import { foreignWorker } from './foreign.js';
import type { Inspection } from './inspection.js';
import type { Call } from './protocol.js';
import { onAbort } from './signals.js';

function startWorker(): Worker {
  try {
    // Bundlers look for exactly this expression.
    return foreignWorker('worker.js') ?? new Worker(new URL('./worker.js', import.meta.url), { type: 'module' });
  } catch (cause) {
    throw unavailable(cause);
  }
}

/** Runs the wasm module in a worker of its own, whose end frees all its memory. */
export class WorkerEngine implements Engine {
  readonly #channel: Channel<Call>;

  constructor(worker: Port = startWorker()) {
    this.#channel = new Channel(worker);
  }

  load(sources: Sources, request: string, onReport: (report: Report) => void, signal: AbortSignal): Promise<Loaded> {
    // The worker may be busy for seconds with a tokenizer or a graph, and has nothing worth keeping yet.
    const stopListening = onAbort(signal, () => this.#channel.end(aborted()));
    return this.#channel.call<Report, Loaded>({ kind: 'load', sources, request }, onReport).finally(stopListening);
  }

  create(
    request: string,
    pull: Pull | undefined,
    onChunk: (chunk: string) => void,
    signal: AbortSignal,
  ): Promise<string> {
    return this.#channel.call({ kind: 'create', request, hasFile: Boolean(pull) }, onChunk, signal, pull);
  }

  async setLora(given: Source | undefined, signal: AbortSignal): Promise<void> {
    // Node would send a file without its name, and one on disk not at all.
    const read = async (file: Blob): Promise<NamedBytes> => [
      (file as File).name ?? 'blob',
      new Uint8Array(await file.arrayBuffer()),
    ];
    const source = Array.isArray(given) ? await Promise.all(given.map(read)) : given;
    return this.#channel.call({ kind: 'setLora', source }, undefined, signal);
  }

  finetune(
    run: Training,
    onUpdate: (update: Report | TrainingStep) => void,
    signal?: AbortSignal,
  ): Promise<NamedBytes[]> {
    return this.#channel.call({ kind: 'finetune', run }, onUpdate, signal);
  }

  bench(request: string, signal: AbortSignal): Promise<Benchmark> {
    return this.#channel.call({ kind: 'bench', request }, undefined, signal);
  }

  inspect(): Promise<Inspection> {
    return this.#channel.call({ kind: 'inspect' });
  }

  async dispose(): Promise<void> {
    await this.#channel.call({ kind: 'dispose' }).catch(() => {});
    this.#channel.end(disposed());
  }
}
