// Where the weight cache is: in the origin private file system, under `lanecast/`, or on Node's disk.

import { node } from './node.js';

/** `src/web/store.rs` calls it, and `Store` in `src/io/source/cache.rs` says what each call must do. */
export interface Store {
  get(path: string): Promise<Uint8Array>;
  put(path: string, parts: Uint8Array<ArrayBuffer>[]): Promise<void>;
  list(folder: string): Promise<[name: string, size: number][]>;
  remove(path: string): Promise<void>;
  lock?(path: string, released: Promise<void>): Promise<unknown>;
}

interface SyncAccess {
  createSyncAccessHandle?(): Promise<{ truncate(size: number): void; write(bytes: Uint8Array): number; close(): void }>;
}

/** For a lock. The tab that has it may be frozen. */
const LONGEST_WAIT = 15_000;

/** The folder that holds `path`, and its last segment. */
async function parent(path: string, create = false): Promise<[FileSystemDirectoryHandle, string]> {
  let folder = await navigator.storage.getDirectory();
  let name = 'lanecast';
  for (const segment of path.split('/')) {
    folder = await folder.getDirectoryHandle(name, { create });
    name = segment;
  }
  return [folder, name];
}

/** A writable stream shows its content only once it is closed. */
async function write(file: FileSystemFileHandle & SyncAccess, parts: Uint8Array<ArrayBuffer>[]): Promise<void> {
  if (file.createWritable) {
    const stream = await file.createWritable();
    for (const part of parts) await stream.write(part);
    return stream.close();
  }
  // All that Safari has before version 26, and only in a worker. An entry that is cut short fails its checksum.
  const handle = await file.createSyncAccessHandle?.();
  if (!handle) throw new Error('this browser can write files only in a worker');
  try {
    handle.truncate(0);
    if (parts.some((part) => handle.write(part) < part.length)) throw new Error('there is no room');
  } finally {
    handle.close();
  }
}

const opfs: Store = {
  async get(path) {
    const [folder, name] = await parent(path);
    return new Uint8Array(await (await (await folder.getFileHandle(name)).getFile()).arrayBuffer());
  },

  async put(path, parts) {
    try {
      await write(
        await parent(path, true).then(([folder, name]) => folder.getFileHandle(name, { create: true })),
        parts,
      );
    } catch (thrown) {
      await opfs.remove(path).catch(() => {});
      throw new Error(`the browser's storage refused it: ${thrown}`);
    }
  },

  async list(path) {
    const found: [string, number][] = [];
    for await (const handle of (await parent(`${path}/`))[0].values()) {
      const file = handle.kind === 'file' ? await handle.getFile().catch(() => {}) : undefined;
      found.push([handle.name, file?.size ?? 0]);
    }
    return found;
  },

  async remove(path) {
    try {
      const [folder, name] = await parent(path);
      await folder.removeEntry(name, { recursive: true });
    } catch (thrown) {
      if ((thrown as Error).name !== 'NotFoundError') throw new Error(`${path} cannot be removed: ${thrown}`);
    }
  },

  lock: (path, released) =>
    new Promise<void>((granted, refused) => {
      const hold = (): Promise<void> => {
        granted();
        return released;
      };
      navigator.locks.request(`lanecast/${path}`, hold).catch(refused);
      setTimeout(granted, LONGEST_WAIT);
    }),
};

export const store = (): Store => node?.store ?? opfs;
