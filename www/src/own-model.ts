import type { LoadOptions, Model } from 'lanecast';
import { reporting } from './errors.js';
import { Loading } from './loading.js';
import { backend } from './picker.js';

/** A model that one view loads when it is first needed, and keeps while its name and options stay. */
export class OwnModel {
  readonly #loading: Loading;
  readonly #error: HTMLElement;
  #model: Model | undefined;
  #key = '';

  constructor(progress: HTMLElement, error: HTMLElement) {
    [this.#loading, this.#error] = [new Loading(progress), error];
  }

  /** Undefined if the load or the work failed, which it shows. `again` resumes a load. */
  async use<T>(
    name: string,
    own: LoadOptions,
    again: () => void,
    work: (model: Model) => Promise<T>,
  ): Promise<T | undefined> {
    const options = { backend: backend(), ...own };
    const key = JSON.stringify([name, options]);
    if (key !== this.#key) {
      await this.#model?.dispose();
      this.#model = await this.#loading.run(name, name, options, again);
    }
    const model = this.#model;
    const result = model && (await reporting(this.#error, () => work(model)));
    // It may be lost, or of the wrong kind. The next use loads it again, from the cache.
    this.#key = model && !this.#error.hasChildNodes() ? key : '';
    return result;
  }
}
