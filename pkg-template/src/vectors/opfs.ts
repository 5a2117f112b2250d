// An index in the origin private file system, beside the weight cache. Each commit is a file in its folder.
//
// A browser's rename replaces what is there, so here writers do take a lock. It goes with its tab.

import { LanecastError } from '../error.js';
import { type Draft, firstNumber, numbersAmong, type Place } from './place.js';

const ROOT = 'lanecast-vectors';
const DRAFT = 'draft-';

/** What a worker has. Only this kind of handle can sync a file. */
interface WorkerFile extends FileSystemFileHandle {
  createSyncAccessHandle(): Promise<{ write(bytes: Uint8Array): number; flush(): void; close(): void }>;
  move(folder: FileSystemDirectoryHandle, name: string): Promise<void>;
}

function ifFound<T>(promise: Promise<T>): Promise<T | undefined> {
  return promise.catch((thrown) => (thrown?.name === 'NotFoundError' ? undefined : Promise.reject(thrown)));
}

async function root(create: boolean): Promise<FileSystemDirectoryHandle> {
  return (await navigator.storage.getDirectory()).getDirectoryHandle(ROOT, { create });
}

export class OpfsPlace implements Place {
  readonly #name: string;
  /** For the length of one call, since another tab may delete it. */
  #found: Promise<FileSystemDirectoryHandle> | undefined;

  constructor(name: string) {
    this.#name = `${encodeURIComponent(name)}.index`;
  }

  #folder(create = false): Promise<FileSystemDirectoryHandle> {
    if (create) this.#found = undefined;
    this.#found ??= root(create).then((root) => root.getDirectoryHandle(this.#name, { create }));
    return this.#found;
  }

  async hold<T>(mode: LockMode, work: () => Promise<T>): Promise<T> {
    if (!navigator.locks) throw new LanecastError('IO', 'a page can store an index only over HTTPS or on localhost');
    this.#found = undefined;
    return navigator.locks.request(`${ROOT}/${this.#name}`, { mode }, work);
  }

  async list(): Promise<number[]> {
    const folder = await ifFound(this.#folder());
    const names = [];
    for await (const name of folder?.keys() ?? []) names.push(name);
    // Nobody else is writing, so a draft is that of a tab that was killed.
    for (const name of names.filter((name) => name.startsWith(DRAFT))) await folder?.removeEntry(name).catch(() => {});
    return numbersAmong(names);
  }

  async create(snapshot: Uint8Array<ArrayBuffer>): Promise<void> {
    await this.#folder(true);
    const draft = await this.draft();
    try {
      await draft.write(snapshot);
      await draft.publish(firstNumber() - 1);
    } finally {
      await draft.close();
    }
  }

  open(number: number): Promise<Blob | undefined> {
    const file = this.#folder().then((folder) => folder.getFileHandle(String(number)));
    return ifFound(file.then((file) => file.getFile()));
  }

  async draft(): Promise<Draft> {
    const folder = await this.#folder();
    const name = DRAFT + crypto.randomUUID();
    const file = (await folder.getFileHandle(name, { create: true })) as WorkerFile;
    const handle = await file.createSyncAccessHandle();
    return {
      async write(bytes) {
        if (handle.write(bytes) !== bytes.length) throw new Error("the browser's storage is full");
      },
      async publish(after) {
        handle.flush();
        handle.close();
        await file.move(folder, String(after + 1));
        return true;
      },
      async close() {
        handle.close();
        await ifFound(folder.removeEntry(name));
      },
    };
  }

  async remove(number: number): Promise<void> {
    await ifFound(this.#folder().then((folder) => folder.removeEntry(String(number))));
  }

  async delete(): Promise<void> {
    await ifFound(root(false).then((root) => root.removeEntry(this.#name, { recursive: true })));
  }
}
