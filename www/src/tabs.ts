import { byId } from './dom.js';

/** `onShow` gets the id of the panel that comes into view. */
export function setUpTabs(onShow: (panel: string) => void): void {
  const tabs = [...document.querySelectorAll<HTMLElement>('[role=tab]')];
  const panelOf = (tab: HTMLElement): string => tab.getAttribute('aria-controls') ?? '';

  function select(chosen: HTMLElement): void {
    for (const tab of tabs) {
      tab.ariaSelected = String(tab === chosen);
      tab.tabIndex = tab === chosen ? 0 : -1;
      byId(panelOf(tab)).hidden = tab !== chosen;
    }
    onShow(panelOf(chosen));
  }

  for (const [index, tab] of tabs.entries()) {
    const targets: Record<string, number> = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: -1 };
    tab.addEventListener('click', () => select(tab));
    tab.addEventListener('keydown', (event) => {
      const target = targets[event.key];
      if (target === undefined) return;
      event.preventDefault();
      const next = tabs.at(target % tabs.length) ?? tab;
      next.focus();
      select(next);
    });
    if (index === 0) select(tab);
  }
}
