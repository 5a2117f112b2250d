// In the worker of `codecs.ts`.

import type { Pixels } from '../node.js';
import { starter } from '../starter.js';
import init, { decodeImage, decodeSound } from '../wasm/codecs.js';
import type { Decoding } from './codecs.js';

const start = starter(init, () => new URL('../wasm/codecs_bg.wasm', import.meta.url));

export async function answer(call: Decoding): Promise<Pixels | Float32Array> {
  await start();
  if (call.kind === 'sound') return decodeSound(call.file, call.rate);
  const image = decodeImage(call.file);
  return { width: image.width, height: image.height, rgb: image.rgb() };
}
