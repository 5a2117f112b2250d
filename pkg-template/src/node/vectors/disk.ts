// An index on disk, which the Rust API shares. `src/lanecast/native/commits.rs` is its side, and says how it works.

import { existsSync } from 'node:fs';
import { chmod, type FileHandle, mkdir, readdir, rename, rm, rmdir, stat, writeFile } from 'node:fs/promises';
import { dirname, join, resolve } from 'node:path';
import { type Draft, firstNumber, numbersAmong, type Place } from '../../vectors/place.js';
import { DiskFile } from '../disk.js';
import { createFile, draftIn, ifFound, syncFolder } from './files.js';

const COMMITS = 'vector-commits';
const FILE = 'vectors';

const removeAll = (path: string): Promise<void> => rm(path, { recursive: true, force: true });

export class DiskPlace implements Place {
  readonly #root: string;
  readonly #commits: string;

  constructor(path: string) {
    this.#root = resolve(path);
    this.#commits = join(this.#root, COMMITS);
  }

  #folder(number: number): string {
    return join(this.#commits, String(number));
  }

  #isLast(number: number): boolean {
    return !existsSync(this.#folder(number + 1)) && existsSync(join(this.#folder(number), FILE));
  }

  /** Undefined in place of the error of work that another writer has overtaken. */
  #unlessOvertaken<T>(after: number, work: Promise<T>): Promise<T | undefined> {
    return work.catch((thrown) => (this.#isLast(after) ? Promise.reject(thrown) : undefined));
  }

  /** A folder for a draft, inside that commit and with its permissions. */
  async #folderWithin(number: number): Promise<string> {
    const folder = draftIn(this.#folder(number));
    const { mode } = await stat(this.#folder(number));
    await mkdir(folder);
    await chmod(folder, mode);
    return folder;
  }

  hold<T>(_mode: unknown, work: () => Promise<T>): Promise<T> {
    return work();
  }

  async list(): Promise<number[]> {
    return numbersAmong((await ifFound(readdir(this.#commits))) ?? []);
  }

  async create(snapshot: Uint8Array): Promise<void> {
    const commits = draftIn(this.#root);
    const first = join(commits, String(firstNumber()));
    try {
      await mkdir(first, { recursive: true });
      await writeFile(join(first, FILE), snapshot, { flush: true });
      await syncFolder(first);
      await syncFolder(commits);
      await rename(commits, this.#commits).catch((thrown) => existsSync(this.#commits) || Promise.reject(thrown));
    } finally {
      await removeAll(commits);
    }
    // Any of them may be new, and those that cannot be read are not.
    for (let at = this.#root; at !== dirname(at); at = dirname(at)) await syncFolder(dirname(at)).catch(() => {});
    await syncFolder(this.#root);
  }

  async open(number: number): Promise<Blob | undefined> {
    const path = join(this.#folder(number), FILE);
    const found = await ifFound(stat(path));
    return found && new DiskFile(path, 0, found.size);
  }

  draft(after: number): Promise<Draft | undefined> {
    return this.#unlessOvertaken(after, this.#startDraft(after));
  }

  async #startDraft(start: number): Promise<Draft> {
    const { mode } = await stat(join(this.#folder(start), FILE));
    let folder = await this.#folderWithin(start);
    const folders = [folder];
    let file: FileHandle | undefined = await createFile(join(folder, FILE), mode);

    const moveAfter = async (after: number): Promise<true> => {
      if (dirname(folder) !== this.#folder(after)) {
        // Only the file moves: whoever removes the old commit may be emptying its folder.
        const next = await this.#folderWithin(after);
        folders.push(next);
        await rename(join(folder, FILE), join(next, FILE));
        folder = next;
      }
      await syncFolder(folder);
      await rename(folder, this.#folder(after + 1));
      return true;
    };

    return {
      write: async (bytes) => file?.writeFile(bytes),
      publish: async (after) => {
        await file?.sync();
        await file?.close();
        file = undefined;
        if (!(await this.#unlessOvertaken(after, moveAfter(after)))) return false;
        await syncFolder(this.#commits);
        return true;
      },
      async close() {
        await file?.close();
        await Promise.all(folders.map(removeAll));
      },
    };
  }

  remove(number: number): Promise<void> {
    return removeAll(this.#folder(number));
  }

  /** The folder stays if anything else is in it. */
  async delete(): Promise<void> {
    const deleted = draftIn(this.#root);
    if (!(await ifFound(rename(this.#commits, deleted).then(() => true)))) return;
    await removeAll(deleted);
    await rmdir(this.#root).catch(() => {});
  }
}
