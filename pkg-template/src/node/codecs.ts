// Decodes images and sound, for which Node has nothing of its own. Each file gets a worker, whose end frees its memory.

import { Channel } from '../channel.js';
import { aborted, disposed } from '../error.js';
import type { Pixels } from '../node.js';
import { onAbort } from '../signals.js';
import { spawn } from './workers.js';

export type Decoding = { kind: 'image'; file: Uint8Array } | { kind: 'sound'; file: Uint8Array; rate: number };

async function decode<Result>(call: Decoding, signal?: AbortSignal): Promise<Result> {
  const worker = spawn('codecs');
  if (!worker) throw new Error('lanecast decodes it in a worker, which a bundle lacks; keep the package external');
  const channel = new Channel<Decoding>(worker);
  const stopListening = onAbort(signal, () => channel.end(aborted()));
  try {
    return await channel.call(call);
  } finally {
    stopListening();
    channel.end(disposed());
  }
}

export const decodeImage = (file: Uint8Array): Promise<Pixels> => decode({ kind: 'image', file });

export async function decodeSound(file: Blob, rate: number, signal?: AbortSignal): Promise<Float32Array<ArrayBuffer>> {
  return decode({ kind: 'sound', file: new Uint8Array(await file.arrayBuffer()), rate }, signal);
}
