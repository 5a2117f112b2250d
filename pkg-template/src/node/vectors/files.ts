// Files that are whole or absent after a crash.

import { randomUUID } from 'node:crypto';
import { type FileHandle, open, realpath, rename, rm, stat } from 'node:fs/promises';
import { dirname, join, resolve } from 'node:path';
import { platform } from 'node:process';
import { LanecastError, toError } from '../../error.js';
import type { Sink } from '../../vectors/place.js';
import { DiskFile } from '../disk.js';

export function ifFound<T>(promise: Promise<T>): Promise<T | undefined> {
  return promise.catch((thrown) => (thrown.code === 'ENOENT' ? undefined : Promise.reject(thrown)));
}

export const draftIn = (folder: string): string => join(folder, `draft-${randomUUID()}`);

/** Windows cannot open a folder. */
export async function syncFolder(path: string): Promise<void> {
  if (platform === 'win32') return;
  const folder = await open(path);
  await folder.sync().finally(() => folder.close());
}

/** With exactly that mode, whatever the umask. */
export async function createFile(path: string, mode?: number): Promise<FileHandle> {
  const file = await open(path, 'wx', mode);
  try {
    if (mode !== undefined) await file.chmod(mode);
    return file;
  } catch (thrown) {
    await file.close();
    throw thrown;
  }
}

function failure(thrown: NodeJS.ErrnoException): LanecastError {
  if (!thrown.syscall) return toError(thrown);
  return new LanecastError(thrown.code === 'ENOENT' ? 'NOT_FOUND' : 'IO', thrown.message);
}

export async function openFile(path: string): Promise<Blob> {
  const { size } = await stat(path).catch((thrown) => Promise.reject(failure(thrown)));
  return new DiskFile(resolve(path), 0, size);
}

async function replace(path: string, fill: (write: Sink['write']) => Promise<unknown>): Promise<void> {
  const old = await ifFound(stat(path));
  if (old && !old.isFile()) throw new LanecastError('IO', `${path} is not a regular file`);
  const draft = draftIn(dirname(path));
  try {
    const file = await createFile(draft, old?.mode);
    await fill((bytes) => file.writeFile(bytes))
      .then(() => file.sync())
      .finally(() => file.close());
    await rename(draft, path);
    await syncFolder(dirname(path));
  } finally {
    await rm(draft, { force: true });
  }
}

export async function saveFile(path: string, fill: (write: Sink['write']) => Promise<unknown>): Promise<void> {
  try {
    // A link stays, and leads to the new file.
    await replace((await ifFound(realpath(path))) ?? resolve(path), fill);
  } catch (thrown) {
    throw failure(thrown as NodeJS.ErrnoException);
  }
}
