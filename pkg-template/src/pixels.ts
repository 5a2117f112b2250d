// What the text module imports to have the browser decode an image.

/** Safari has no canvas of over 2^24 pixels, and a photograph is not copied whole. */
const STRIP = 1 << 22;

export async function decodeImage(file: Uint8Array<ArrayBuffer>): Promise<ImageBitmap> {
  if (typeof createImageBitmap === 'undefined') throw new Error('only a browser has a decoder for it');
  // Processors turn an image upright, and ignore its colour profile.
  return createImageBitmap(new Blob([file]), { colorSpaceConversion: 'none' });
}

/** As RGB, on white. */
export function readPixels(bitmap: ImageBitmap): Uint8Array {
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
