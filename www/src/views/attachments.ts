// The images that go with the next message: picked, pasted, dropped or taken with the camera.

import { chatSlot } from '../models/slot.js';
import { closeDevice, openDevice } from '../ui/devices.js';
import { byId, make, makeButton, onClick, onPick } from '../ui/dom.js';
import { Refusal } from '../ui/errors.js';
import { Job } from '../ui/job.js';
import { isShown, onShow } from '../ui/tabs.js';

const viewfinder = byId<HTMLVideoElement>('viewfinder');
const job = new Job('image-job', 'camera');
const chips = new Map<File, HTMLElement>();

export const isImage = (file: File): boolean => file.type.startsWith('image/');

export function thumbnail(image: Blob): HTMLElement {
  const element = Object.assign(make('img', 'thumbnail'), { src: URL.createObjectURL(image), alt: 'Your image' });
  for (const end of ['load', 'error']) element.addEventListener(end, () => URL.revokeObjectURL(element.src));
  return element;
}

export function takeAttached(): File[] {
  const images = [...chips.keys()];
  chips.clear();
  byId('attached').replaceChildren();
  return images;
}

export function attach(images: File[]): void {
  for (const image of images) {
    const chip = makeButton('', () => {
      chips.delete(image);
      chip.remove();
      byId('toggle-settings').focus();
    });
    chip.ariaLabel = chip.title = `Remove ${image.name}`;
    chip.append(thumbnail(image), '×');
    chips.set(image, chip);
    byId('attached').append(chip);
  }
}

/** Attaches them if the model can see. */
export function offerImages(images: File[]): void {
  if (chatSlot.model?.takesImages) attach(images);
  else job.fail(new Refusal('No model that takes images is loaded.', 'Choose SmolVLM under Model.'));
}

/** Null turns the camera off. */
function film(stream: MediaStream | null): void {
  if (viewfinder.srcObject) closeDevice(viewfinder.srcObject as MediaStream);
  viewfinder.srcObject = stream;
  viewfinder.hidden = byId('close-camera').hidden = !stream;
  byId('camera').textContent = stream ? 'Take photo' : 'Camera';
}

async function useCamera(): Promise<void> {
  job.say('Starting the camera…', null);
  if (!viewfinder.srcObject) return film(await openDevice('camera'));
  const canvas = new OffscreenCanvas(viewfinder.videoWidth, viewfinder.videoHeight);
  canvas.getContext('2d')?.drawImage(viewfinder, 0, 0);
  film(null);
  if (canvas.width > 0) attach([new File([await canvas.convertToBlob()], 'photo', { type: 'image/png' })]);
}

export function setUpAttachments(): void {
  chatSlot.onChange(() => {
    byId('attach').hidden = byId('camera').hidden = !chatSlot.model?.takesImages;
    film(null);
    job.dismiss();
  });
  onClick('camera', () => job.run('', useCamera));
  onClick('close-camera', () => {
    film(null);
    byId('camera').focus();
  });
  // It must not stay on where nobody sees its picture.
  onShow('views', () => isShown('chat') || film(null));
  onPick('attach', { accept: 'image/*', multiple: true }, attach);
  byId('prompt').addEventListener('paste', (event) => {
    const images = [...(event.clipboardData?.files ?? [])].filter(isImage);
    // A word processor copies its text together with a picture of it.
    if (images.length === 0 || event.clipboardData?.getData('text/plain')) return;
    event.preventDefault();
    offerImages(images);
  });
}
