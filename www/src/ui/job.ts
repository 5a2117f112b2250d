import { byId, make, makeButton } from './dom.js';
import { explain, hasCode } from './errors.js';
import { focusTab, onShow } from './tabs.js';

export interface Action {
  label: string;
  act: () => unknown;
}

/** Work that was stopped, and can go on from where it was. */
export class Paused extends Error {}

/**
 * The one piece of work that a view does at a time, and the bar that shows it: what is going on and how to stop it, or
 * what went wrong and what to do. The bar is outside what scrolls, so it is always in view.
 */
export class Job {
  readonly #box: HTMLElement;
  readonly #triggers: HTMLElement[];
  readonly #status = make('p', 'status');
  readonly #error = make('div', 'error');
  readonly #figures = make('p', 'muted');
  readonly #bar = make('progress', '');
  // The second half of a double click is meant for whatever was here before.
  readonly #button = makeButton('', ({ detail }) => detail < 2 && this.#action?.act());
  readonly #close = makeButton('×', () => this.dismiss());
  #action: Action | undefined;
  #controller = new AbortController();
  #running: Promise<void> | undefined;
  #hadFocus: Element | null = null;

  /** `triggers` are the ids of the buttons that start it. */
  constructor(id: string, ...triggers: string[]) {
    this.#box = byId(id);
    this.#triggers = triggers.map((trigger) => byId(trigger));
    this.#status.role = 'status';
    this.#error.role = 'alert';
    this.#bar.ariaLabel = 'Progress';
    this.#close.ariaLabel = 'Dismiss';
    this.#close.className = 'quiet';
    this.#box.tabIndex = -1;
    this.#box.append(make('div', '', this.#status, this.#error, this.#figures), this.#button, this.#close, this.#bar);
    const view = this.#box.closest('section');
    // A bar that is under every view would carry its error along.
    if (!view) onShow('views', () => this.hasFailed && this.dismiss());
    (view ?? this.#box).addEventListener('keydown', ({ key }) => {
      if (key === 'Escape') this.isRunning ? this.#action?.act() : this.dismiss();
    });
    this.dismiss();
  }

  get isRunning(): boolean {
    return this.#running !== undefined;
  }

  get hasFailed(): boolean {
    return this.#box.dataset.state === 'failed';
  }

  get signal(): AbortSignal {
    return this.#controller.signal;
  }

  /** Does nothing while other work runs. `again` is offered after a failure, and `resume` after a pause. */
  async run(status: string, work: () => Promise<unknown>, again?: () => unknown, resume = again): Promise<void> {
    if (this.isRunning) return;
    this.#controller = new AbortController();
    if (!this.#box.contains(document.activeElement)) this.#hadFocus = document.activeElement;
    for (const trigger of this.#triggers) trigger.ariaDisabled = 'true';
    this.say(status);
    this.#running = work()
      .then(() => this.dismiss())
      .catch((thrown) => {
        if (thrown instanceof Paused) this.#show('paused', thrown.message, resume && { label: 'Resume', act: resume });
        else if (hasCode(thrown, 'ABORTED')) this.dismiss();
        else this.fail(thrown, again);
      })
      .finally(() => {
        for (const trigger of this.#triggers) trigger.ariaDisabled = null;
        this.#running = undefined;
      });
    return this.#running;
  }

  async ended(): Promise<void> {
    await this.#running;
  }

  stop(): Promise<void> {
    this.#controller.abort();
    return this.ended();
  }

  /** Ends the work, and leaves nothing of it in the bar. */
  async reset(): Promise<void> {
    await this.stop();
    this.dismiss();
  }

  /** Names the step that the work is at. With null, that step cannot be stopped. */
  say(status: string, action: Action | null = { label: 'Stop', act: () => this.stop() }): void {
    this.#show('running', status, action ?? undefined);
  }

  /** `share` is from 0 to 1. */
  advance(share: number, figures: string): void {
    this.#bar.value = share;
    this.#figures.textContent = figures;
  }

  fail(thrown: unknown, again?: () => unknown): void {
    const { message, remedy } = explain(thrown);
    this.#show('failed', '', again && { label: 'Try again', act: again });
    this.#error.append(make('p', '', message), make('b', '', remedy));
  }

  dismiss(): void {
    this.#show('idle', '');
  }

  /** Puts its button next in the order of the Tab key, and lowers a phone's keyboard. */
  focus(): void {
    this.#box.focus();
  }

  #show(state: 'idle' | 'running' | 'paused' | 'failed', status: string, action?: Action): void {
    const hasFocus = this.#box.contains(document.activeElement);
    this.#box.dataset.state = state;
    this.#status.textContent = status;
    this.#error.replaceChildren();
    this.#figures.replaceChildren();
    this.#bar.removeAttribute('value');
    this.#bar.hidden = state !== 'running';
    this.#close.hidden = state === 'running' || state === 'idle';
    this.#action = action;
    this.#button.textContent = action?.label ?? '';
    this.#button.hidden = !action;
    if (!hasFocus) return;
    if (state !== 'idle') (action && document.activeElement === this.#button ? this.#button : this.#box).focus();
    else if (this.#hadFocus instanceof HTMLElement && this.#hadFocus.offsetParent) this.#hadFocus.focus();
    else focusTab();
  }
}
