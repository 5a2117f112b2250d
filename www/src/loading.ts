import { type LoadOptions, load, type Model, type ModelSource } from 'lanecast';
import { make, makeButton } from './dom.js';
import { reporting } from './errors.js';
import { duration, size } from './units.js';

/** The rate is that of this many milliseconds, so that weights from the cache soon stop counting. */
const WINDOW = 4000;

/** Shows one load at a time: its progress and its error, with buttons to cancel and to resume it. */
export class Loading {
  readonly #bar = make('progress', '');
  readonly #status = make('p', 'status');
  readonly #figures = make('p', 'muted');
  readonly #error = make('div', 'error');
  readonly #button = makeButton('Cancel', () => this.#onClick());
  #onClick = (): void => {};
  #running = new AbortController();
  #recent: { time: number; loaded: number }[] = [];

  constructor(box: HTMLElement) {
    this.#bar.ariaLabel = 'Download';
    [this.#status.role, this.#error.role] = ['status', 'alert'];
    this.#bar.hidden = this.#button.hidden = true;
    box.append(this.#status, this.#bar, this.#figures, this.#error, this.#button);
  }

  /** Undefined if it failed, was cancelled, or gave way to a later one. `again` resumes it. */
  async run(name: string, source: ModelSource, options: LoadOptions, again: () => void): Promise<Model | undefined> {
    this.#running.abort();
    const running = new AbortController();
    [this.#running, this.#recent] = [running, []];
    this.#bar.removeAttribute('value');
    this.#bar.hidden = false;
    this.#figures.textContent = '';
    this.#show(`Loading ${name}…`, 'Cancel', () => running.abort());

    const onProgress = this.#progress.bind(this);
    const model = await reporting(this.#error, () => load(source, { ...options, signal: running.signal, onProgress }));
    if (running !== this.#running) return void (await model?.dispose());
    this.#bar.hidden = !running.signal.aborted || this.#bar.position < 0;
    this.#figures.textContent = '';
    if (model) this.#show(`Ready: ${name}, on the ${model.device.backend === 'cpu' ? 'CPU' : 'GPU'}.`);
    else if (running.signal.aborted) this.#show('Cancelled. What has been downloaded is kept.', 'Resume', again);
    else this.#show('', 'Try again', again);
    return model;
  }

  #show(status: string, action = '', onClick = (): void => {}): void {
    this.#status.textContent = status;
    [this.#button.textContent, this.#button.hidden, this.#onClick] = [action, !action, onClick];
  }

  #progress({ loaded, total }: { loaded: number; total: number }): void {
    const time = performance.now();
    this.#recent = [
      ...this.#recent.filter((it, at, all) => time - it.time < WINDOW || at === all.length - 1),
      { time, loaded },
    ];
    const first = this.#recent[0] ?? { time, loaded };
    const rate = (1000 * (loaded - first.loaded)) / (time - first.time);
    const pace = rate > 0 && rate < Infinity ? ` · ${size(rate)}/s · ${duration((total - loaded) / rate)} left` : '';
    this.#bar.value = loaded / Math.max(total, 1);
    this.#figures.textContent = loaded < total ? `${size(loaded)} of ${size(total)}${pace}` : 'Preparing the kernels…';
  }
}
