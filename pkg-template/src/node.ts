// Local files in Node. Its modules are not imported, so that no bundler sees them.

import { LanecastError } from './error.js';

interface Builtins {
  'node:fs': {
    openAsBlob(path: string): Promise<Blob>;
    readdirSync(path: string, options: { recursive: true }): string[];
    statSync(path: string, options: { throwIfNoEntry: false }): { isFile(): boolean; size: number } | undefined;
  };
  'node:url': { fileURLToPath(url: string): string; pathToFileURL(path: string): URL };
}

interface Process {
  getBuiltinModule<Name extends keyof Builtins>(name: Name): Builtins[Name];
}

function inNode(process: Process) {
  const [fs, url] = [process.getBuiltinModule('node:fs'), process.getBuiltinModule('node:url')];
  const stat = (path: string) => fs.statSync(path, { throwIfNoEntry: false });
  const named = async (path: string, name: string): Promise<File> => new File([await open(path)], name);

  async function open(path: string): Promise<Blob> {
    const [blob, size] = [await fs.openAsBlob(path), stat(path)?.size ?? 0];
    // Node keeps a blob's size in 32 bits, so the file would pass for a truncated one.
    if (size >= 2 ** 32 && blob.size !== size) {
      throw new LanecastError('OUT_OF_MEMORY', `${path} has ${size} bytes, more than Node reads or wasm memory holds`);
    }
    return blob;
  }

  return {
    workingFolder: (): string => url.pathToFileURL('./').href,

    /** Nothing is read until it is asked for. */
    open: (file: URL): Promise<Blob> => open(url.fileURLToPath(file.href)),

    /** The file, or all in the folder. Undefined for a web address or a repository. */
    async filesAt(model: string | URL): Promise<File[] | undefined> {
      const name = String(model);
      if (/^https?:/i.test(name)) return undefined;
      const path = name.startsWith('file:') ? url.fileURLToPath(name) : name;
      if (/^\w[\w.-]*\/[\w.-]+([@:].*)?$/.test(name) && !stat(path)) return undefined;
      if (!stat(path)) throw new LanecastError('NOT_FOUND', `${path} does not exist`);
      if (stat(path)?.isFile()) return [await named(path, path.replace(/.*[/\\]/, ''))];
      const files = fs.readdirSync(path, { recursive: true }).filter((file) => stat(`${path}/${file}`)?.isFile());
      return Promise.all(files.map((file) => named(`${path}/${file}`, file.replaceAll('\\', '/'))));
    },
  };
}

const { process } = globalThis as { process?: Partial<Process> };

export const node = process?.getBuiltinModule ? inNode(process as Process) : undefined;
