// Fetches files, and carries them in JSON.

import { aborted, LanecastError, toError } from './error.js';

export const isAddress = (source: unknown): source is string | URL =>
  typeof source === 'string' || source instanceof URL;

export async function fetched(address: string | URL, signal: AbortSignal | undefined): Promise<Blob> {
  try {
    const response = await fetch(address, { signal: signal ?? null });
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    return await response.blob();
  } catch (thrown) {
    if (signal?.aborted) throw aborted();
    const name = String(address).replace(/\?.*/, '').slice(0, 200);
    throw new LanecastError('NETWORK', `${name} cannot be fetched: ${toError(thrown).message}`);
  }
}

export async function toBase64(file: Blob): Promise<string> {
  const bytes = new Uint8Array(await file.arrayBuffer());
  let text = '';
  for (let at = 0; at < bytes.length; at += 8192) text += String.fromCharCode(...bytes.subarray(at, at + 8192));
  return btoa(text);
}

export const fromBase64 = (text: string): Uint8Array<ArrayBuffer> =>
  Uint8Array.from(atob(text), (it) => it.charCodeAt(0));
