// The microphone and the camera.

import { Refusal } from './errors.js';

const CONSTRAINTS = { microphone: { audio: true }, camera: { video: { facingMode: 'environment' } } };

export async function openDevice(device: keyof typeof CONSTRAINTS): Promise<MediaStream> {
  if (!isSecureContext) {
    throw new Refusal(`Only a secure page may use the ${device}.`, 'Open this one over HTTPS, or on localhost.');
  }
  try {
    return await navigator.mediaDevices.getUserMedia(CONSTRAINTS[device]);
  } catch (thrown) {
    switch ((thrown as DOMException).name) {
      case 'NotAllowedError':
        throw new Refusal(`The ${device} is blocked.`, 'Allow it in this site’s settings, beside the address bar.');
      case 'NotFoundError':
        throw new Refusal(`There is no ${device}.`, 'Connect one, or open a file instead.');
      default:
        throw new Refusal(`The ${device} did not start: ${thrown}`, 'Close any other program that uses it.');
    }
  }
}

export function closeDevice(stream: MediaStream): void {
  for (const track of stream.getTracks()) track.stop();
}
