// Gives the package what Node, Deno and Bun have in place of a browser's.

import { availableParallelism } from 'node:os';
import { fileURLToPath, pathToFileURL } from 'node:url';
import { install } from '../node.js';
import { WorkerEngine } from '../worker-engine.js';
import { cacheRoom, store } from './cache.js';
import { decodeImage, decodeSound } from './codecs.js';
import { completeWebGpu } from './dawn.js';
import { DiskFile, folderOf, listFolder, openWithin } from './disk.js';
import { phonemize } from './espeak.js';
import { spawn } from './workers.js';

install({
  store,
  cacheRoom,
  cores: availableParallelism(),
  workingFolder: () => pathToFileURL('./').href,
  open: (file) => new DiskFile(fileURLToPath(file.href)),
  folderOf,
  openWithin,
  listFolder,
  decodeImage,
  decodeSound,
  phonemize,
  completeWebGpu,
  startThread: () => spawn('thread'),

  async hasGpu() {
    const adapter = await globalThis.navigator?.gpu?.requestAdapter({ powerPreference: 'high-performance' });
    return Boolean(adapter) && !adapter?.info?.isFallbackAdapter;
  },

  startEngine(sources, mayUseGpu) {
    // A blob of a file cannot be sent to a worker, and the `webgpu` package is only on the thread that has set it up.
    const staysHere = Object.values(sources).some(Array.isArray) || (mayUseGpu && !('Deno' in globalThis));
    const worker = staysHere ? undefined : spawn('engine');
    return worker && new WorkerEngine(worker);
  },
});
