// Local models.

import { readdirSync, type Stats, statSync } from 'node:fs';
import { open } from 'node:fs/promises';
import { parse, resolve } from 'node:path';
import { fileURLToPath } from 'node:url';
import type { DiskFolder } from '../engine.js';
import { LanecastError } from '../error.js';

const stat = (path: string): Stats | undefined => statSync(path, { throwIfNoEntry: false });
const namesIn = (path: string): string[] => readdirSync(path).filter((name) => !name.startsWith('.'));

/** As much of a blob as the wasm modules use. Node's own keeps its size in 32 bits. */
export class DiskFile extends Blob {
  readonly #path: string;
  readonly #start: number;
  readonly #end: number;

  constructor(path: string, start = 0, end = statSync(path).size) {
    super([]);
    this.#path = path;
    this.#start = start;
    this.#end = end;
  }

  override get size(): number {
    return this.#end - this.#start;
  }

  override slice(start = 0, end = this.size): Blob {
    return new DiskFile(this.#path, this.#start + start, this.#start + end);
  }

  override async arrayBuffer(): Promise<ArrayBuffer> {
    const bytes = new Uint8Array(this.size);
    const file = await open(this.#path);
    try {
      for (let at = 0; at < bytes.length; ) {
        const { bytesRead } = await file.read(bytes, at, Math.min(bytes.length - at, 2 ** 30), this.#start + at);
        if (bytesRead === 0) throw new Error('it has become shorter');
        at += bytesRead;
      }
    } finally {
      await file.close();
    }
    return bytes.buffer;
  }
}

export function openWithin(root: string, path: string): Blob | undefined {
  return stat(`${root}/${path}`)?.isFile() ? new DiskFile(`${root}/${path}`) : undefined;
}

/** Repositories keep their ONNX exports one folder down. */
export function listFolder(root: string): string[] {
  return namesIn(root).flatMap((name) => {
    try {
      return namesIn(`${root}/${name}`).map((inner) => `${name}/${inner}`);
    } catch {
      return name;
    }
  });
}

export function folderOf(model: string | URL): DiskFolder | undefined {
  const name = String(model);
  if (/^https?:/i.test(name)) return undefined;
  const path = name.startsWith('file:') ? fileURLToPath(name) : name;
  const isRepository = /^\w[\w.-]*\/[\w.-]+([@:].*)?$|^(hf|(www\.)?huggingface)\.co\//.test(name);
  if (isRepository && !stat(path)) return undefined;
  if (!stat(path)) throw new LanecastError('NOT_FOUND', `${path} does not exist`);
  if (!stat(path)?.isFile()) return { root: resolve(path) };
  const { dir, base } = parse(resolve(path));
  return parse(dir).base === 'onnx'
    ? { root: parse(dir).dir, selector: `onnx/${base}` }
    : { root: dir, selector: base };
}
