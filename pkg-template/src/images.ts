// Gives each image of a request as a data URL, which is all that the engine takes.

import { aborted, LanecastError, toError } from './error.js';
import type { ImageSource } from './openai-types.js';

type Part = { image_url?: { url?: ImageSource } } | null;
type Message = { content?: unknown } | null;

const partsOf = (message: Message): Part[] => (Array.isArray(message?.content) ? message.content : []);

export function hasImages(body: unknown): body is { messages: Message[] } {
  const messages = (body as { messages?: unknown } | undefined)?.messages;
  return Array.isArray(messages) && messages.flatMap(partsOf).some((part) => part?.image_url?.url);
}

/** The request itself stays as it is. */
export async function withDataUrls(body: { messages: Message[] }, signal: AbortSignal | undefined): Promise<object> {
  const convert = async (part: Part): Promise<Part> =>
    part?.image_url?.url ? { ...part, image_url: { url: await dataUrl(part.image_url.url, signal) } } : part;
  const messages = body.messages.map(async (message) =>
    partsOf(message).length > 0 ? { ...message, content: await Promise.all(partsOf(message).map(convert)) } : message,
  );
  return { ...body, messages: await Promise.all(messages) };
}

async function dataUrl(source: ImageSource, signal: AbortSignal | undefined): Promise<string> {
  if (typeof source === 'string' && source.startsWith('data:')) return source;
  const isAddress = typeof source === 'string' || source instanceof URL;
  try {
    const file = isAddress ? await fetched(source, signal) : source instanceof Blob ? source : await drawn(source);
    const bytes = new Uint8Array(await file.arrayBuffer());
    let text = '';
    for (let at = 0; at < bytes.length; at += 8192) text += String.fromCharCode(...bytes.subarray(at, at + 8192));
    return `data:;base64,${btoa(text)}`;
  } catch (thrown) {
    if (signal?.aborted) throw aborted();
    const problem = isAddress ? `${String(source).replace(/\?.*/, '')} cannot be fetched` : 'an image cannot be read';
    throw new LanecastError(isAddress ? 'NETWORK' : 'INVALID_IMAGE', `${problem}: ${toError(thrown).message}`);
  }
}

async function fetched(address: string | URL, signal: AbortSignal | undefined): Promise<Blob> {
  const response = await fetch(address, { signal: signal ?? null });
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  return response.blob();
}

async function drawn(source: CanvasImageSource): Promise<Blob> {
  const bitmap = await createImageBitmap(source);
  const canvas = new OffscreenCanvas(bitmap.width, bitmap.height);
  canvas.getContext('2d')?.drawImage(bitmap, 0, 0);
  bitmap.close();
  return canvas.convertToBlob();
}
