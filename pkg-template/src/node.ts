// Local files in Node. Its modules are not imported, so that no bundler sees them.

import { LanecastError } from './error.js';

interface Builtins {
  'node:fs': {
    openAsBlob(path: string): Promise<Blob>;
    readdirSync(path: string, options: { recursive: true }): string[];
    statSync(path: string, options: { throwIfNoEntry: false }): { isFile(): boolean } | undefined;
  };
  'node:url': { fileURLToPath(url: string): string; pathToFileURL(path: string): URL };
}

interface Process {
  getBuiltinModule<Name extends keyof Builtins>(name: Name): Builtins[Name];
}

function inNode(process: Process) {
  const [fs, url] = [process.getBuiltinModule('node:fs'), process.getBuiltinModule('node:url')];
  const stat = (path: string) => fs.statSync(path, { throwIfNoEntry: false });
  const named = async (path: string, name: string): Promise<File> => new File([await fs.openAsBlob(path)], name);
  return {
    workingFolder: (): string => url.pathToFileURL('./').href,

    /** Nothing is read until it is asked for. */
    open: (file: URL): Promise<Blob> => fs.openAsBlob(url.fileURLToPath(file.href)),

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
