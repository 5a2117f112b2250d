import { invalid, toError } from './error.js';
import { baseUrl } from './location.js';
import { started } from './wasm-engine.js';

export interface CachedModel {
  /** A repository, or a URL without its query. `cache.remove` takes it. */
  model: string;
  bytes: number;
  /** `bytes` of each file's `size` are there. */
  files: { url: string; bytes: number; size: number }[];
  /** What `prefill` has stored. One that was not written to its end has no tokens. */
  prefixes: { tokens: number; bytes: number }[];
}

async function inWasm<T>(call: (wasm: Awaited<ReturnType<typeof started>>) => Promise<T>): Promise<T> {
  try {
    return await call(await started());
  } catch (thrown) {
    throw toError(thrown);
  }
}

/** The weights and prefixes that this origin has stored. */
export const cache = {
  /** Downloads that were cut short are listed too. */
  list: (): Promise<CachedModel[]> => inWasm((wasm) => wasm.listCache()),

  /** Resolves to the bytes freed. With `prefixes`, the weights stay. A model that is loaded goes on working. */
  async remove(model: string | URL, options?: { prefixes?: boolean }): Promise<number> {
    if (typeof model !== 'string' && !(model instanceof URL)) throw invalid('a cached model is a repository or a URL');
    return inWasm((wasm) => wasm.removeFromCache(String(model), Boolean(options?.prefixes), baseUrl()));
  },
};
