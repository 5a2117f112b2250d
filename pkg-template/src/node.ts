// What Node, Deno and Bun add. Their entries in `node/` install it, so no page downloads it.

import type { Phonemize } from './audio-types.js';
import type { Port } from './channel.js';
import type { Engine, Source, Sources } from './engine.js';
import type { Store } from './store.js';

/** Red, green and blue, on white. */
export interface Pixels {
  width: number;
  height: number;
  rgb: Uint8Array;
}

export interface Node {
  store: Store;
  cacheRoom(): Promise<number | null>;
  cores: number;
  workingFolder(): string;
  /** Nothing is read until it is asked for. */
  open(file: URL): Blob;
  /** Undefined for a web address or a repository. */
  folderOf(model: string | URL): Source | undefined;
  /** `src/web/disk.rs` reads a folder with these. */
  openWithin(root: string, path: string): Blob | undefined;
  listFolder(root: string): string[];
  hasGpu(): Promise<boolean>;
  /** Before a wasm module may ask for an adapter. */
  completeWebGpu(): void;
  /** Undefined if the engine must run on this thread. */
  startEngine(sources: Sources, mayUseGpu: boolean): Engine | undefined;
  startThread(): Port | undefined;
  decodeImage(file: Uint8Array): Promise<Pixels>;
  phonemize: Phonemize;
  /** As one channel. */
  decodeSound(file: Blob, rate: number, signal: AbortSignal | undefined): Promise<Float32Array<ArrayBuffer>>;
}

export let node: Node | undefined;

export function install(own: Node): void {
  node = own;
}

export const inNode = (): Node | undefined => node;
