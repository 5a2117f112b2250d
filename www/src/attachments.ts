// The images that go with the next message: picked, taken with a phone's camera, pasted or dropped.

import { button, byId, field, make, makeButton } from './dom.js';

const chips = new Map<Blob, HTMLElement>();

export const isImage = (file: File): boolean => file.type.startsWith('image/');
export const attached = (): Blob[] => [...chips.keys()];

export function detach(image: Blob): void {
  chips.get(image)?.remove();
  chips.delete(image);
}

export function thumbnail(image: Blob): HTMLElement {
  const element = Object.assign(make('img', 'thumbnail'), { src: URL.createObjectURL(image), alt: 'Your image' });
  for (const end of ['load', 'error']) element.addEventListener(end, () => URL.revokeObjectURL(element.src));
  return element;
}

/** Whether there was any image among them. */
function attach(files: FileList | null | undefined): boolean {
  const images = Array.from(files ?? []).filter(isImage);
  for (const image of images) {
    const chip = makeButton('', () => detach(image));
    chip.ariaLabel = chip.title = `Remove ${image.name}`;
    chip.append(thumbnail(image));
    chips.set(image, chip);
    byId('attached').append(chip);
  }
  return images.length > 0;
}

export function setUpAttachments(): void {
  const input = field('image-files');
  button('attach').addEventListener('click', () => input.click());
  input.addEventListener('change', () => {
    attach(input.files);
    input.value = '';
  });
  byId('prompt').addEventListener('paste', (event) => attach(event.clipboardData?.files) && event.preventDefault());
  document.addEventListener('drop', (event) => attach(event.dataTransfer?.files));
}
