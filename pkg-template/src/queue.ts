import type { Engine } from './engine.js';
import { aborted, disposed, type LanecastError } from './error.js';
import { onAbort } from './signals.js';

/** Lets calls overlap, by running them on the engine one after another. */
export class Queue {
  readonly #engine: Engine;
  readonly #disposal = new AbortController();
  #last: Promise<unknown> = Promise.resolve();

  constructor(engine: Engine) {
    this.#engine = engine;
  }

  /** Rejects as soon as a signal aborts, even while the call waits for its turn. */
  run<T>(work: (engine: Engine, signal: AbortSignal) => Promise<T>, signals: (AbortSignal | undefined)[]): Promise<T> {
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
      this.#last = this.#last.then(async () => {
        if (!call.signal.aborted) await work(this.#engine, call.signal).then(resolve, reject);
        for (const stopListening of listeners) stopListening();
      });
    });
  }

  async dispose(): Promise<void> {
    if (!this.#disposal.signal.aborted) {
      this.#disposal.abort();
      this.#last = this.#last.then(() => this.#engine.dispose());
    }
    await this.#last;
  }
}
