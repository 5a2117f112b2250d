// Calls into a worker. `serve.ts` answers them.

import type { Pull } from './engine.js';
import { LanecastError, toError } from './error.js';
import type { Answer, FromWorker, ToWorker } from './protocol.js';
import { onAbort } from './signals.js';

/** What is needed of a worker, whichever runtime it is of. */
export interface Port {
  postMessage(message: unknown): void;
  terminate(): unknown;
  onmessage: ((event: MessageEvent) => void) | null;
  onerror: ((event: ErrorEvent) => void) | null;
  /** Tells Node whether to wait for it before the process ends. */
  setBusy?(isBusy: boolean): void;
}

const ADVICE = "check the page's Content Security Policy, or pass worker: false";

export function unavailable(cause: unknown, advice = ADVICE): LanecastError {
  return new LanecastError('ENGINE_UNAVAILABLE', `lanecast's worker did not start (${cause}); ${advice}`);
}

export class Channel<Call extends { kind: string }> {
  readonly #worker: Port;
  readonly #listeners = new Map<number, (answer: Answer) => void>();
  #calls = 0;
  crash: LanecastError | undefined;

  constructor(worker: Port, advice?: string) {
    this.#worker = worker;
    worker.onmessage = ({ data }: MessageEvent<FromWorker>) => this.#listeners.get(data.id)?.(data);
    worker.onerror = ({ message }) => {
      this.end(message ? new LanecastError('INTERNAL', message) : unavailable('its script did not load', advice));
    };
  }

  /** Ends the worker, and with it the calls that are running and all later ones. */
  end(error: LanecastError): void {
    this.crash = error;
    this.#worker.terminate();
    for (const listener of this.#listeners.values()) listener({ kind: 'failed', failure: error });
  }

  call<Update, Result>(
    call: Call,
    onUpdate?: (update: Update) => void,
    signal?: AbortSignal,
    pull?: Pull,
  ): Promise<Result> {
    return new Promise((resolve, reject) => {
      if (this.crash) throw this.crash;
      const id = this.#calls++;
      const send = (message: ToWorker<Call>): void => this.#worker.postMessage({ id, ...message });
      send(call);
      this.#worker.setBusy?.(true);
      const stopListening = onAbort(signal, () => send({ kind: 'abort' }));
      this.#listeners.set(id, (message) => {
        if (message.kind === 'update') return onUpdate?.(message.value as Update);
        if (message.kind === 'pull') {
          return void pull?.().then(
            (bytes) => send({ kind: 'piece', bytes }),
            (thrown) => send({ kind: 'piece', problem: toError(thrown).message }),
          );
        }
        stopListening();
        this.#listeners.delete(id);
        this.#worker.setBusy?.(this.#listeners.size > 0);
        if (message.kind === 'done') resolve(message.value as Result);
        else reject(toError(message.failure));
      });
    });
  }
}
