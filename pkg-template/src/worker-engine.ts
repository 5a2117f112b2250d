import type { Benchmark } from './bench-types.js';
import type { Engine, Loaded, Pull, Report, Sources } from './engine.js';
import { aborted, LanecastError, toError } from './error.js';
import type { Inspection } from './inspection.js';
import type { Answer, Call, FromWorker, ToWorker } from './protocol.js';
import { onAbort } from './signals.js';

const here = import.meta.url;
const isForeign = here.startsWith('http') && !here.startsWith(`${globalThis.location?.origin}/`);
let importer: string | undefined;

function unavailable(cause: unknown): LanecastError {
  const advice = "check the page's Content Security Policy, or pass worker: false";
  return new LanecastError('ENGINE_UNAVAILABLE', `lanecast's worker did not start (${cause}); ${advice}`);
}

/** A worker's script must be of the page's origin, so one on a CDN is imported by a script that is. */
function startWorker(): Worker {
  try {
    // Bundlers look for exactly this expression.
    if (!isForeign) return new Worker(new URL('./worker.js', import.meta.url), { type: 'module' });
    const script = `import ${JSON.stringify(here.replace(/[^/]*$/, 'worker.js'))};`;
    importer ??= URL.createObjectURL(new Blob([script], { type: 'text/javascript' }));
    return new Worker(importer, { type: 'module' });
  } catch (cause) {
    throw unavailable(cause);
  }
}

/** Runs the wasm module in a worker of its own, whose end frees all its memory. */
export class WorkerEngine implements Engine {
  readonly #worker = startWorker();
  readonly #listeners = new Map<number, (answer: Answer) => void>();
  #calls = 0;
  #crash: LanecastError | undefined;

  constructor() {
    this.#worker.addEventListener('message', ({ data }: MessageEvent<FromWorker>) =>
      this.#listeners.get(data.id)?.(data),
    );
    this.#worker.addEventListener('error', ({ message }) => {
      this.#fail(message ? new LanecastError('INTERNAL', message) : unavailable('its script did not load'));
    });
  }

  /** Ends the worker, and with it the calls that are running and all later ones. */
  #fail(error: LanecastError): void {
    this.#crash = error;
    this.#worker.terminate();
    for (const listener of this.#listeners.values()) listener({ kind: 'failed', failure: error });
  }

  load(sources: Sources, request: string, onReport: (report: Report) => void, signal: AbortSignal): Promise<Loaded> {
    // The worker may be busy for seconds with a tokenizer or a graph, and has nothing worth keeping yet.
    const stopListening = onAbort(signal, () => this.#fail(aborted()));
    return this.#call<Report, Loaded>({ kind: 'load', sources, request }, onReport).finally(stopListening);
  }

  create(
    request: string,
    pull: Pull | undefined,
    onChunk: (chunk: string) => void,
    signal: AbortSignal,
  ): Promise<string> {
    return this.#call({ kind: 'create', request, hasFile: Boolean(pull) }, onChunk, signal, pull);
  }

  bench(request: string, signal: AbortSignal): Promise<Benchmark> {
    return this.#call({ kind: 'bench', request }, () => {}, signal);
  }

  inspect(): Promise<Inspection> {
    return this.#call({ kind: 'inspect' }, () => {});
  }

  async dispose(): Promise<void> {
    if (!this.#crash) await this.#call({ kind: 'dispose' }, () => {}).catch(() => {});
    this.#worker.terminate();
  }

  #call<Update, Result>(
    call: Call,
    onUpdate: (update: Update) => void,
    signal?: AbortSignal,
    pull?: Pull,
  ): Promise<Result> {
    return new Promise((resolve, reject) => {
      if (this.#crash) throw this.#crash;
      const id = this.#calls++;
      this.#send({ id, ...call });
      const stopListening = onAbort(signal, () => this.#send({ id, kind: 'abort' }));
      this.#listeners.set(id, (message) => {
        if (message.kind === 'update') return onUpdate(message.value as Update);
        if (message.kind === 'pull') {
          return void pull?.().then(
            (bytes) => this.#send({ id, kind: 'piece', bytes }),
            (thrown) => this.#send({ id, kind: 'piece', problem: toError(thrown).message }),
          );
        }
        stopListening();
        this.#listeners.delete(id);
        if (message.kind === 'done') resolve(message.value as Result);
        else reject(toError(message.failure));
      });
    });
  }

  #send(message: ToWorker): void {
    this.#worker.postMessage(message);
  }
}
