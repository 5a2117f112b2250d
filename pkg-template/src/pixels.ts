// What the text module imports to have the browser decode an image.

export async function decodeImage(
  file: Uint8Array<ArrayBuffer>,
): Promise<{ width: number; height: number; rgb: Uint8Array }> {
  if (typeof createImageBitmap === 'undefined') throw new Error('only a browser has a decoder for it');
  // Processors turn an image upright, and ignore its colour profile.
  const bitmap = await createImageBitmap(new Blob([file]), { colorSpaceConversion: 'none' });
  const { width, height } = bitmap;
  const context = new OffscreenCanvas(width, height).getContext('2d', { willReadFrequently: true });
  if (!context) throw new Error('there is no canvas to draw it on');
  context.fillStyle = 'white';
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0);
  bitmap.close();
  const { data } = context.getImageData(0, 0, width, height);
  const rgb = new Uint8Array(width * height * 3);
  for (let at = 0; at < rgb.length; at++) rgb[at] = data[at + Math.floor(at / 3)] as number;
  return { width, height, rgb };
}
