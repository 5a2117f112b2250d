import { type LoadOptions, load, type Model, probe } from 'lanecast';
import { field } from '../ui/dom.js';
import { hasCode, Refusal } from '../ui/errors.js';
import { Job, Paused } from '../ui/job.js';
import { DownloadMeter } from './download.js';
import { isListedAs, noteChange, remember, type Task } from './stored.js';
import { nameOf } from './suggestions.js';

const TAKE_A_CHAT_MODEL = 'Take a chat model, such as a suggested one.';

const hfEndpoint = document.querySelector<HTMLMetaElement>('meta[name=hub]')?.content;
const slots: Slot[] = [];

/** It sets the choice of a backend, so every load waits for it. */
export const probed = probe().then((found) => {
  if (found.backend === 'cpu') field('backend').value = 'cpu';
  return found;
});

/** Holds the model for one task. That stays until another has loaded, so a wrong name costs nothing. */
export class Slot {
  readonly job: Job;
  readonly #task: Task;
  readonly #listeners: (() => unknown)[] = [];
  model: Model | undefined;
  name = '';
  /** What loads `model` once more. */
  origin: { source: string | File[]; options: Pick<LoadOptions, 'backend' | 'quantize' | 'hfEndpoint'> } = {
    source: '',
    options: {},
  };
  /** The source and the options of `model`. */
  #key = '';
  /** The source of a load that has not ended well. */
  #unfinished = '';

  /** Loads are steps of `job`, and show in its bar. */
  constructor(task: Task, job: Job) {
    this.#task = task;
    this.job = job;
    slots.push(this);
  }

  /** Ends the downloads of a stored model, which would otherwise store it again. */
  static async abandon(name: string): Promise<void> {
    for (const slot of slots.filter((it) => it.#unfinished && isListedAs(it.#unfinished, name))) {
      await slot.job.reset();
    }
  }

  /** `listener` hears of it before the old model is disposed. */
  onChange(listener: () => unknown): void {
    this.#listeners.push(listener);
  }

  /** Loads the model first, unless it is there already. */
  async use<T>(source: string, options: LoadOptions, work: (model: Model) => Promise<T>): Promise<T> {
    await probed;
    const key = JSON.stringify([source, options, field('backend').value]);
    const model = key === this.#key && this.model ? this.model : await this.load(source, options);
    this.#key = key;
    try {
      return await work(model);
    } catch (thrown) {
      if (hasCode(thrown, 'DEVICE_LOST', 'GPU', 'INTERNAL')) await this.#replace(undefined, '');
      throw thrown;
    }
  }

  async load(source: string | File[], options: LoadOptions): Promise<Model> {
    this.job.say(`Loading ${nameOf(source)}…`, { label: 'Cancel', act: () => this.job.stop() });
    this.#unfinished = typeof source === 'string' ? source : '';
    const forget = this.#unfinished ? remember(this.#unfinished, this.#task) : undefined;
    const meter = new DownloadMeter(this.job, noteChange);
    try {
      const model = await this.#open(source, { ...options, onProgress: meter.onProgress });
      this.origin = { source, options: { backend: model.device.backend, quantize: options.quantize, hfEndpoint } };
      await this.#replace(model, nameOf(source));
      this.#unfinished = '';
      return model;
    } catch (thrown) {
      if (hasCode(thrown, 'ABORTED')) throw new Paused(`Cancelled ${nameOf(source)}.`);
      if (!hasCode(thrown, 'NETWORK')) forget?.();
      throw this.#forVisitors(thrown);
    } finally {
      meter.stop();
      noteChange();
    }
  }

  async #open(source: string | File[], options: LoadOptions): Promise<Model> {
    await probed;
    const backend = field('backend').value as LoadOptions['backend'];
    let model: Model | undefined;
    try {
      model = await load(source, { ...options, task: this.#task, backend, hfEndpoint, signal: this.job.signal });
      // A model with no chat template would only fail at the first message.
      if (this.#task === 'generate') await model.countTokens({ messages: [{ role: 'user', content: 'Hello' }] });
      return model;
    } catch (thrown) {
      await model?.dispose();
      if (!this.model || !hasCode(thrown, 'OUT_OF_MEMORY')) throw thrown;
      // There may be room for one of the two.
      await this.#replace(undefined, '');
      return this.#open(source, options);
    }
  }

  async #replace(model: Model | undefined, name: string): Promise<void> {
    const old = this.model;
    this.model = model;
    this.name = name;
    for (const listener of this.#listeners) listener();
    await old?.dispose();
  }

  /** The package tells a programmer what to call for a model of another kind. */
  #forVisitors(thrown: unknown): unknown {
    if (hasCode(thrown, 'CHAT_TEMPLATE')) return new Refusal(`${thrown.message}.`, TAKE_A_CHAT_MODEL);
    const cause = hasCode(thrown, 'UNSUPPORTED_ARCHITECTURE') && /^.*, and this needs a [^;]*/.exec(thrown.message);
    if (!cause) return thrown;
    const forChat = `${TAKE_A_CHAT_MODEL} The other kinds go under Search, Listen and Speak.`;
    return new Refusal(`${cause[0]}.`, this.#task === 'generate' ? forChat : 'Clear its name to take the usual model.');
  }
}

/** The model that chats. Its bar shows under every view. */
export const chatSlot = new Slot('generate', new Job('model-job'));

export function chatModel(): Model {
  if (chatSlot.model) return chatSlot.model;
  if (chatSlot.job.isRunning) throw new Refusal('The model is still loading.', 'Try again when it is ready.');
  throw new Refusal('No chat model is loaded.', 'Choose one under Model.');
}
