// What the text module imports to have an image decoded.

import { node, type Pixels } from './node.js';

type Decoded = ImageBitmap | (Pixels & { close(): void });

/** Safari has no canvas of over 2^24 pixels, and a photograph is not copied whole. */
const STRIP = 1 << 22;

export async function decodeImage(file: Uint8Array<ArrayBuffer>): Promise<Decoded> {
  if (node) return { ...(await node.decodeImage(file)), close() {} };
  // Processors turn an image upright, and ignore its colour profile.
  return createImageBitmap(new Blob([file]), { colorSpaceConversion: 'none' });
}

/** As RGB, on white. */
export function readPixels(bitmap: Decoded): Uint8Array {
  if ('rgb' in bitmap) return bitmap.rgb;
  const { width, height } = bitmap;
  const rows = Math.min(height, Math.floor(STRIP / width));
  const context = new OffscreenCanvas(width, rows).getContext('2d', { willReadFrequently: true });
  if (!context) throw new Error('there is no canvas to draw it on');
  context.fillStyle = 'white';
  const rgb = new Uint8Array(width * height * 3);
  for (let top = 0; top < height; top += rows) {
    context.fillRect(0, 0, width, rows);
    context.drawImage(bitmap, 0, -top);
    const { data } = context.getImageData(0, 0, width, rows);
    const strip = rgb.subarray(top * width * 3, (top + rows) * width * 3);
    for (let at = 0; at < strip.length; at++) strip[at] = data[at + Math.floor(at / 3)] as number;
  }
  return rgb;
}
