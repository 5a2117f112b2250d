// What `load` and `finetune` do alike before a model is read.

import type { Engine, Report, Source, Sources } from './engine.js';
import { invalid } from './error.js';
import type { LoadOptions, LoadProgress, ModelSource } from './index.js';
import { toJson } from './json.js';
import { baseUrl } from './location.js';
import { node } from './node.js';
import { WasmEngine } from './wasm-engine.js';
import { WorkerEngine } from './worker-engine.js';

type EngineOptions = Omit<LoadOptions, 'onProgress' | 'signal' | 'mmproj' | 'lora' | 'phonemize'>;

export function toSource(model: ModelSource): Source {
  if (model instanceof URL || (typeof model === 'string' && model !== '')) {
    return node?.folderOf(model) ?? String(model);
  }
  const files = model instanceof Blob ? [model] : Array.from<unknown>(model ?? []);
  if (files.length > 0 && files.every((file) => file instanceof Blob)) return files;
  throw invalid('a model is a Hub repository, a URL, a Blob or a list of files');
}

export const reporting =
  (onProgress: ((progress: LoadProgress) => void) | undefined) =>
  (report: Report): void => {
    if (report.kind === 'progress') {
      onProgress?.({ loaded: report.loaded, total: report.total, downloaded: report.downloaded });
    } else if (report.kind === 'warning') console.warn(`lanecast: ${report.message}`);
    else if (report.kind === 'note' && !node) console.info(`lanecast: ${report.message}`);
  };

/** An engine, and the request that opens a model in it. */
export async function start(sources: Sources, all: EngineOptions): Promise<[Engine, string]> {
  const { worker, hfEndpoint, hfToken, threads, task, ...options } = all;
  // A server with no GPU is nothing to warn of.
  if (node && (options.backend ?? 'auto') === 'auto' && !options.baseline && !(await node.hasGpu()))
    options.backend = 'cpu';
  const request = toJson({ baseUrl: baseUrl(), hfEndpoint, hfToken, threads, task, options });
  return [(worker === false ? undefined : inWorker(sources, options.backend !== 'cpu')) ?? new WasmEngine(), request];
}

function inWorker(sources: Sources, mayUseGpu: boolean): Engine | undefined {
  if (node) return node.startEngine(sources, mayUseGpu);
  return typeof Worker === 'undefined' ? undefined : new WorkerEngine();
}
