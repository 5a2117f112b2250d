// One view shows at a time. The tab of the view `chat` has the id `chat-tab`.

import { byId } from './dom.js';

const tabs = [...document.querySelectorAll<HTMLElement>('[role=tab]')];
const viewOf = (tab: HTMLElement): string => tab.getAttribute('aria-controls') ?? '';

export const isShown = (view: string): boolean => !byId(view).hidden;

export function show(view: string): void {
  for (const tab of tabs) {
    const isChosen = viewOf(tab) === view;
    tab.ariaSelected = String(isChosen);
    tab.tabIndex = isChosen ? 0 : -1;
    byId(viewOf(tab)).hidden = !isChosen;
  }
  byId(`${view}-tab`).scrollIntoView({ block: 'nearest', inline: 'center' });
  byId(view).dispatchEvent(new Event('show', { bubbles: true }));
}

/** With `views`, which holds them all, it hears of any view. */
export function onShow(view: string, handle: () => unknown): void {
  byId(view).addEventListener('show', () => handle());
}

/** For when the element that had the focus is gone. */
export function focusTab(): void {
  tabs.find((tab) => tab.tabIndex === 0)?.focus();
}

export function setUpTabs(first: string): void {
  for (const [index, tab] of tabs.entries()) {
    const targets: Record<string, number> = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 };
    tab.addEventListener('click', () => show(viewOf(tab)));
    tab.addEventListener('keydown', (event) => {
      const target = targets[event.key];
      if (target === undefined) return;
      event.preventDefault();
      show(viewOf(tabs.at(target % tabs.length) ?? tab));
      focusTab();
    });
  }
  for (const link of document.querySelectorAll<HTMLElement>('[data-shows]')) {
    link.addEventListener('click', () => {
      show(link.dataset.shows ?? first);
      focusTab();
    });
  }
  show(first);
}
