// Strings enter the page only through these, and so only ever as text.

export function byId<T extends HTMLElement = HTMLElement>(id: string): T {
  return document.getElementById(id) as T;
}

export const field = byId<HTMLInputElement>;
export const button = byId<HTMLButtonElement>;

export function make<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  className: string,
  ...children: (Node | string)[]
): HTMLElementTagNameMap[Tag] {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

export function makeButton(label: string, onClick: () => void): HTMLButtonElement {
  const element = Object.assign(make('button', '', label), { type: 'button' });
  element.addEventListener('click', onClick);
  return element;
}

/** A row of a bar chart. `share` is from 0 to 1. */
export function makeBar(label: string, figure: string, share: number): HTMLElement {
  const bar = make('div', 'bar');
  bar.style.width = `${100 * Math.max(share, 0.005)}%`;
  return make('li', '', make('span', '', label), make('span', 'muted', figure), bar);
}

export function onSubmit(id: string, handle: () => unknown): void {
  byId(id).addEventListener('submit', (event) => {
    event.preventDefault();
    handle();
  });
}
