// The images that go with the next message: picked, pasted, dropped or taken with the camera.

import { LanecastError } from 'lanecast';
import { button, byId, field, make, makeButton } from './dom.js';
import { reporting } from './errors.js';

const viewfinder = byId<HTMLVideoElement>('viewfinder');
const chips = new Map<Blob, HTMLElement>();

export const isImage = (file: File): boolean => file.type.startsWith('image/');
export const isSound = (file: File): boolean => /^(audio|video)\//.test(file.type);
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
function attach(files: ArrayLike<File> | null | undefined): boolean {
  const images = Array.from(files ?? []).filter(isImage);
  for (const image of images) {
    const chip = makeButton('', () => detach(image));
    chip.ariaLabel = chip.title = `Remove ${image.name}`;
    chip.append(thumbnail(image), '×');
    chips.set(image, chip);
    byId('attached').append(chip);
  }
  return images.length > 0;
}

export function offerImages(offered: boolean): void {
  button('attach').hidden = button('camera').hidden = !offered;
  if (!offered) film(null);
}

/** Null turns the camera off. */
function film(stream: MediaStream | null): void {
  for (const track of (viewfinder.srcObject as MediaStream | null)?.getTracks() ?? []) track.stop();
  [viewfinder.srcObject, viewfinder.hidden] = [stream, !stream];
  button('camera').textContent = stream ? 'Take photo' : 'Camera';
}

async function useCamera(): Promise<void> {
  if (!viewfinder.srcObject) {
    try {
      return film(await navigator.mediaDevices.getUserMedia({ video: { facingMode: 'environment' } }));
    } catch (cause) {
      throw new LanecastError('INVALID_IMAGE', `the camera is not available (${cause})`);
    }
  }
  const canvas = new OffscreenCanvas(viewfinder.videoWidth, viewfinder.videoHeight);
  canvas.getContext('2d')?.drawImage(viewfinder, 0, 0);
  film(null);
  if (canvas.width > 0) attach([new File([await canvas.convertToBlob()], 'photo', { type: 'image/png' })]);
}

export function setUpAttachments(): void {
  button('camera').addEventListener('click', () => reporting(byId('chat-error'), useCamera));
  const input = field('image-files');
  button('attach').addEventListener('click', () => input.click());
  input.addEventListener('change', () => {
    attach(input.files);
    input.value = '';
  });
  byId('prompt').addEventListener('paste', (event) => attach(event.clipboardData?.files) && event.preventDefault());
  document.addEventListener('drop', (event) => attach(event.dataTransfer?.files));
}
