// Gives each image and recording of a chat request in base64, which is all that the engine takes.

import type { AudioSource } from './audio-types.js';
import { LanecastError, toError } from './error.js';
import { fetched, fromBase64, isAddress, toBase64 } from './files.js';
import { node } from './node.js';
import type { ImageSource } from './openai-types.js';
import { toWav } from './wav.js';

type Part = { image_url?: { url?: ImageSource }; input_audio?: { data?: AudioSource } } | null;
type Message = { content?: unknown } | null;
type Signal = AbortSignal | undefined;

/** A conversation has its files again at each turn, and a Blob cannot change. */
const converted = new WeakMap<Blob, Part>();

const partsOf = (message: Message): Part[] => (Array.isArray(message?.content) ? message.content : []);
const sourceOf = (part: Part): unknown => part?.image_url?.url ?? part?.input_audio?.data;

export function hasFiles(body: unknown): body is { messages: Message[] } {
  const messages = (body as { messages?: unknown } | undefined)?.messages;
  return Array.isArray(messages) && messages.flatMap(partsOf).some(sourceOf);
}

/** The request itself stays as it is. */
export async function withBase64(body: { messages: Message[] }, signal: Signal): Promise<object> {
  const convert = async (part: Part): Promise<Part> => {
    const source = sourceOf(part);
    if (!source) return part;
    const known = source instanceof Blob ? converted.get(source) : undefined;
    const fields = known ?? (await encoded(part, signal));
    if (source instanceof Blob) converted.set(source, fields);
    return { ...part, ...fields };
  };
  const messages = body.messages.map(async (message) =>
    partsOf(message).length > 0 ? { ...message, content: await Promise.all(partsOf(message).map(convert)) } : message,
  );
  return { ...body, messages: await Promise.all(messages) };
}

async function encoded(part: Part, signal: Signal): Promise<Part> {
  if (part?.image_url?.url) return { image_url: { url: await dataUrl(part.image_url.url, signal) } };
  let source = part?.input_audio?.data ?? '';
  try {
    if (typeof source === 'string') source = fromBase64(source);
  } catch {
    // The engine says what is wrong with it.
    return part;
  }
  return { input_audio: { data: await toBase64(await toWav(source, 16000, signal)) } };
}

async function dataUrl(source: ImageSource, signal: Signal): Promise<string> {
  if (typeof source === 'string' && source.startsWith('data:')) return source;
  if (node && typeof source === 'string') {
    // A server may pass on its users' messages, and they must not make it fetch from its own network.
    throw new LanecastError('INVALID_IMAGE', 'in Node, an image is a data URL, a Blob, or a URL object to fetch');
  }
  const given = isAddress(source) ? await fetched(source, signal) : source;
  try {
    return `data:;base64,${await toBase64(given instanceof Blob ? given : await drawn(given))}`;
  } catch (thrown) {
    throw new LanecastError('INVALID_IMAGE', `an image cannot be read: ${toError(thrown).message}`);
  }
}

async function drawn(source: CanvasImageSource): Promise<Blob> {
  const bitmap = await createImageBitmap(source);
  const canvas = new OffscreenCanvas(bitmap.width, bitmap.height);
  canvas.getContext('2d')?.drawImage(bitmap, 0, 0);
  bitmap.close();
  return canvas.convertToBlob();
}
