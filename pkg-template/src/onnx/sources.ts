import type { Source } from '../engine.js';
import { invalid, LanecastError } from '../error.js';
import { baseUrl } from '../location.js';
import { node } from '../node.js';

export type FileType = string | URL | Blob | ArrayBufferLike | ArrayBufferView;

/** As much of a blob as the module uses. A browser's own share a quota, which is 500 MB in a private window of Chrome. */
class Bytes extends Blob {
  readonly #bytes: Uint8Array<ArrayBuffer>;

  constructor(bytes: Uint8Array<ArrayBuffer>) {
    super();
    this.#bytes = bytes;
  }

  override get size(): number {
    return this.#bytes.length;
  }

  override slice(start: number, end: number): Blob {
    return new Bytes(this.#bytes.subarray(start, end));
  }

  override async arrayBuffer(): Promise<ArrayBuffer> {
    return this.#bytes.slice().buffer;
  }
}

/** An absolute URL, a blob or a file on disk, which is what the module reads by range. */
export async function toSource(file: FileType): Promise<Source | Blob> {
  if (file instanceof Blob) return file;
  if (typeof file === 'string' || file instanceof URL) return resolve(file);
  const bytes = ArrayBuffer.isView(file) ? new Uint8Array(file.buffer, file.byteOffset, file.byteLength) : undefined;
  if (!bytes && typeof file?.byteLength !== 'number') throw invalid('a model or its data is a URL, bytes or a Blob');
  // A copy, since a later run may read a weight, and the caller may reuse its own.
  return new Bytes((bytes ?? new Uint8Array(file as ArrayBufferLike)).slice());
}

async function resolve(address: string | URL): Promise<Source | Blob> {
  const base = baseUrl();
  if (!URL.canParse(address, base)) throw invalid(`${address} is not a URL`);
  const url = new URL(address, base);
  if (url.protocol === 'http:' || url.protocol === 'https:') return url.href;
  try {
    return (url.protocol === 'file:' && node?.folderOf(url)) || (await (await fetch(url)).blob());
  } catch (cause) {
    throw new LanecastError('NOT_FOUND', `a ${url.protocol} URL cannot be read: ${cause}`);
  }
}
