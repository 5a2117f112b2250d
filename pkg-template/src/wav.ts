// Makes WAV of any sound, which is all that the engine decodes in a page.

import type { AudioSource } from './audio-types.js';
import { aborted, invalid, LanecastError, toError } from './error.js';
import { fetched, isAddress } from './files.js';
import { node } from './node.js';

/** Integers, floats, and the extensible header that may have either. */
const PLAIN_FORMATS = [1, 3, 0xfffe];

/** That of a stream of one channel of floats. */
export function header(rate: number): Uint8Array<ArrayBuffer> {
  const format = [16, 3 | (1 << 16), rate, 4 * rate, 4 | (32 << 16)];
  const bytes = new Uint8Array(Int32Array.of(0, -1, 0, 0, ...format, 0, -1).buffer);
  for (const [at, name] of [
    [0, 'RIFF'],
    [8, 'WAVEfmt '],
    [36, 'data'],
  ] as const)
    bytes.set(new TextEncoder().encode(name), at);
  return bytes;
}

function fromBuffer(buffer: AudioBuffer): Blob {
  const { length, numberOfChannels, sampleRate } = buffer;
  const mono = new Float32Array(length);
  for (let channel = 0; channel < numberOfChannels; channel++) {
    buffer.getChannelData(channel).forEach((sample, at) => {
      mono[at] = (mono[at] as number) + sample / numberOfChannels;
    });
  }
  return new Blob([header(sampleRate), mono]);
}

async function isPlain(file: Blob): Promise<boolean> {
  const start = new Uint8Array(await file.slice(0, 512).arrayBuffer());
  const text = String.fromCharCode(...start);
  const format = text.indexOf('fmt ') + 8;
  const kind = (start[format] ?? 0) | ((start[format + 1] ?? 0) << 8);
  return /^(RIFF|RF64)/.test(text) && (format < 8 || PLAIN_FORMATS.includes(kind));
}

/** What is decoded here is resampled to `rate`. A worker has no decoder, so there the engine gets the file as it is. */
export async function toWav(source: AudioSource, rate: number, signal: AbortSignal | undefined): Promise<Blob> {
  if (source instanceof Float32Array) return new Blob([header(16000), source.slice()]);
  if (typeof AudioBuffer !== 'undefined' && source instanceof AudioBuffer) return fromBuffer(source);
  const given = isAddress(source) ? await fetched(source, signal) : source;
  const file = given instanceof ArrayBuffer || given instanceof Uint8Array ? new Blob([given.slice(0)]) : given;
  if (!(file instanceof Blob))
    throw invalid('audio is a Blob, an address, the bytes of a file, an AudioBuffer or a Float32Array');
  try {
    if (file.size === 0 || (await isPlain(file))) return file;
    if (node) return new Blob([header(rate), await node.decodeSound(file, rate, signal)]);
    if (typeof OfflineAudioContext === 'undefined') return file;
    return fromBuffer(await new OfflineAudioContext(1, 1, rate).decodeAudioData(await file.arrayBuffer()));
  } catch (thrown) {
    if (signal?.aborted) throw aborted();
    const cause = toError(thrown).message;
    throw new LanecastError(
      'INVALID_AUDIO',
      /^the audio/.test(cause) ? cause : `the audio cannot be decoded: ${cause}`,
    );
  }
}
