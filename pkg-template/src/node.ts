// Local files in Node. Its modules are not imported, so that no bundler sees them.

import { LanecastError } from './error.js';

/** `src/web/disk.rs` reads it. Its paths are relative to `root`. */
export interface DiskFolder {
  root: string;
  /** The model's file, if that was named. */
  selector: string | undefined;
  open(path: string): Promise<Blob | undefined>;
  list(): Promise<string[]>;
}

interface Builtins {
  'node:fs': {
    openAsBlob(path: string): Promise<Blob>;
    readdirSync(path: string): string[];
    statSync(path: string, options: { throwIfNoEntry: false }): { isFile(): boolean; size: number } | undefined;
  };
  'node:path': { parse(path: string): { dir: string; base: string }; resolve(path: string): string };
  'node:url': { fileURLToPath(url: string): string; pathToFileURL(path: string): URL };
}

interface Process {
  getBuiltinModule<Name extends keyof Builtins>(name: Name): Builtins[Name];
}

function inNode(process: Process) {
  const [fs, url] = [process.getBuiltinModule('node:fs'), process.getBuiltinModule('node:url')];
  const { parse, resolve } = process.getBuiltinModule('node:path');
  const stat = (path: string) => fs.statSync(path, { throwIfNoEntry: false });
  const namesIn = (path: string): string[] => fs.readdirSync(path).filter((name) => !name.startsWith('.'));

  async function open(path: string): Promise<Blob> {
    const [blob, size] = [await fs.openAsBlob(path), stat(path)?.size ?? 0];
    // Node keeps a blob's size in 32 bits, so the file would pass for a truncated one.
    if (size >= 2 ** 32 && blob.size !== size) {
      throw new LanecastError('OUT_OF_MEMORY', `${path} has ${size} bytes, more than Node reads or wasm memory holds`);
    }
    return blob;
  }

  function folder(root: string, selector?: string): DiskFolder {
    // Repositories keep their ONNX exports one folder down.
    const pathsAt = (name: string): string[] => {
      try {
        return namesIn(`${root}/${name}`).map((inner) => `${name}/${inner}`);
      } catch {
        return [name];
      }
    };
    return {
      root,
      selector,
      open: async (path) => (stat(`${root}/${path}`)?.isFile() ? open(`${root}/${path}`) : undefined),
      list: async () => namesIn(root).flatMap(pathsAt),
    };
  }

  return {
    workingFolder: (): string => url.pathToFileURL('./').href,

    /** Nothing is read until it is asked for. */
    open: (file: URL): Promise<Blob> => open(url.fileURLToPath(file.href)),

    /** Undefined for a web address or a repository. */
    folderOf(model: string | URL): DiskFolder | undefined {
      const name = String(model);
      if (/^https?:/i.test(name)) return undefined;
      const path = name.startsWith('file:') ? url.fileURLToPath(name) : name;
      const isRepository = /^\w[\w.-]*\/[\w.-]+([@:].*)?$|^(hf|(www\.)?huggingface)\.co\//.test(name);
      if (isRepository && !stat(path)) return undefined;
      if (!stat(path)) throw new LanecastError('NOT_FOUND', `${path} does not exist`);
      if (!stat(path)?.isFile()) return folder(resolve(path));
      const { dir, base } = parse(resolve(path));
      return parse(dir).base === 'onnx' ? folder(parse(dir).dir, `onnx/${base}`) : folder(dir, base);
    },
  };
}

const { process } = globalThis as { process?: Partial<Process> };

export const node = process?.getBuiltinModule ? inNode(process as Process) : undefined;
