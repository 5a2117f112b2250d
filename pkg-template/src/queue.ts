import type { Engine } from './engine.js';
import { aborted, disposed, type LanecastError } from './error.js';
import { onAbort } from './signals.js';

type Work<T> = (engine: Engine, signal: AbortSignal) => Promise<T>;
type Signals = (AbortSignal | undefined)[];

/** Hands calls to the engine in order, and keeps the others away from one that needs it alone. */
export class Queue {
  readonly #engine: Engine;
  readonly #disposal = new AbortController();
  /** The end of all calls so far, and of the last one that runs alone. */
  #all: Promise<unknown> = Promise.resolve();
  #alone: Promise<unknown> = Promise.resolve();

  constructor(engine: Engine) {
    this.#engine = engine;
  }

  run<T>(work: Work<T>, signals: Signals): Promise<T> {
    return this.#after(this.#alone, work, signals);
  }

  runAlone<T>(work: Work<T>, signals: Signals): Promise<T> {
    const result = this.#after(this.#all, work, signals);
    this.#alone = this.#all;
    return result;
  }

  /** Rejects as soon as a signal aborts, even while the call waits for its turn. */
  #after<T>(turn: Promise<unknown>, work: Work<T>, signals: Signals): Promise<T> {
    return new Promise((resolve, reject) => {
      const call = new AbortController();
      const abortWith = (error: LanecastError) => (): void => {
        reject(error);
        call.abort();
      };
      const listeners = [
        onAbort(this.#disposal.signal, abortWith(disposed())),
        ...signals.map((signal) => onAbort(signal, abortWith(aborted()))),
      ];
      const ended = turn.then(async () => {
        if (!call.signal.aborted) await work(this.#engine, call.signal).then(resolve, reject);
        for (const stopListening of listeners) stopListening();
      });
      this.#all = this.#all.then(() => ended);
    });
  }

  async dispose(): Promise<void> {
    if (!this.#disposal.signal.aborted) {
      this.#disposal.abort();
      this.#all = this.#all.then(() => this.#engine.dispose());
    }
    await this.#all;
  }
}
