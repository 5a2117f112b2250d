// The weight cache on disk, which the binary shares. `src/lanecast/native/disk.rs` is its side.

import { randomUUID } from 'node:crypto';
import { mkdir, readdir, readFile, rename, rm, stat, statfs, writeFile } from 'node:fs/promises';
import { homedir } from 'node:os';
import { dirname, isAbsolute, join } from 'node:path';
import { env, platform } from 'node:process';
import type { Store } from '../store.js';

/** A stored prefix has a conversation in it, and a checkpoint what it has learned. Other users must not read those. */
const PRIVATE = ['prefixes/v1', 'training'];

/** No entry takes as long to write. */
const DRAFT_LIFETIME = 3_600_000;

function userCache(): string {
  if (platform === 'win32') return env.LOCALAPPDATA ?? join(homedir(), 'AppData', 'Local');
  if (platform === 'darwin') return join(homedir(), 'Library', 'Caches');
  return env.XDG_CACHE_HOME && isAbsolute(env.XDG_CACHE_HOME) ? env.XDG_CACHE_HOME : join(homedir(), '.cache');
}

const locate = (path: string): string => join(env.LANECAST_CACHE || join(userCache(), 'lanecast'), path);

export async function cacheRoom(): Promise<number | null> {
  const disk = await statfs(locate('')).catch(() => statfs(homedir()).catch(() => {}));
  return disk ? disk.bavail * disk.bsize : null;
}

export const store: Store = {
  get: (path) => readFile(locate(path)),

  async put(path, parts) {
    const folder = dirname(locate(path));
    // The binary prunes drafts that have no lock, but for these.
    const draft = join(folder, `.tmp${randomUUID()}.unlocked`);
    try {
      for (const own of PRIVATE.filter((own) => path.startsWith(own))) {
        await mkdir(locate(''), { recursive: true });
        await mkdir(locate(own), { recursive: true, mode: 0o700 });
      }
      await mkdir(folder, { recursive: true });
      await writeFile(draft, parts);
      await rename(draft, locate(path));
    } catch (thrown) {
      await rm(draft, { force: true }).catch(() => {});
      throw thrown;
    }
  },

  async list(folder) {
    const found: [string, number][] = [];
    for (const name of await readdir(locate(folder))) {
      const path = locate(`${folder}/${name}`);
      const own = await stat(path).catch(() => {});
      // A killed process, or a load that was aborted, leaves its draft.
      if (own && !name.startsWith('.tmp')) found.push([name, own.size]);
      else if (own && Date.now() - own.mtimeMs > DRAFT_LIFETIME) await rm(path).catch(() => {});
    }
    return found;
  },

  remove: (path) => rm(locate(path), { recursive: true, force: true }),
};
