// Strings enter the page only through these, and so only ever as text.

export function byId<T extends HTMLElement = HTMLElement>(id: string): T {
  return document.getElementById(id) as T;
}

export const field = byId<HTMLInputElement>;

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

export function makeButton(label: string, handle: (event: MouseEvent) => unknown): HTMLButtonElement {
  const element = Object.assign(make('button', '', label), { type: 'button' });
  element.addEventListener('click', handle);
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

export function onClick(id: string, handle: () => unknown): void {
  byId(id).addEventListener('click', () => handle());
}

/** Makes a button open the browser's file picker. */
export function onPick(
  id: string,
  options: { accept?: string; multiple?: boolean },
  take: (files: File[]) => unknown,
): void {
  const input = Object.assign(make('input', ''), { type: 'file', hidden: true }, options);
  input.addEventListener('change', () => {
    const files = [...(input.files ?? [])];
    input.value = '';
    if (files.length > 0) take(files);
  });
  byId(id).after(input);
  onClick(id, () => input.click());
}

/** What a field has, or else what it suggests. */
export const entered = (id: string): string => field(id).value.trim() || field(id).placeholder;

/** On a touch screen, a focused field would raise a keyboard over half of the page. */
export const hasKeyboard = (): boolean => !matchMedia('(pointer: coarse)').matches;

/** Keeps the end of `content` in view as it grows, unless the visitor has scrolled up. The result goes back there. */
export function follow(content: HTMLElement): () => void {
  const scroller = content.closest('.scroll') as HTMLElement;
  let follows = true;
  let last = 0;
  const toEnd = (): void => {
    follows = true;
    scroller.scrollTop = scroller.scrollHeight;
    last = scroller.scrollTop;
  };
  scroller.addEventListener('scroll', () => {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 4;
    follows = isAtEnd || (follows && scroller.scrollTop >= last);
    last = scroller.scrollTop;
  });
  const observer = new ResizeObserver(() => follows && content.hasChildNodes() && toEnd());
  observer.observe(content);
  observer.observe(scroller);
  return toEnd;
}

/** Without a file, the player is hidden. */
export function setSound(player: HTMLAudioElement, file: Blob | undefined): void {
  const last = player.src;
  player.removeAttribute('src');
  player.load();
  URL.revokeObjectURL(last);
  player.hidden = !file;
  if (file) player.src = URL.createObjectURL(file);
}
