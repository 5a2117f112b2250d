import { LanecastError } from './error.js';
import { node } from './node.js';
import type { Guarded } from './traps.js';
import { BUILD } from './wasm/build.js';

type Init = (options: { module_or_path: WebAssembly.Module }) => Promise<unknown>;

/** The flags of a memory that has a maximum and is shared. */
const SHARED = 3;

/** Whether the threads of the CPU backend could have a module's memory. */
export const canShare = (): boolean =>
  typeof SharedArrayBuffer !== 'undefined' && globalThis.crossOriginIsolated !== false;

export const isShared = ({ memory }: WebAssembly.Exports): boolean =>
  !((memory as WebAssembly.Memory).buffer instanceof ArrayBuffer);

async function compile(url: URL, shares: boolean): Promise<WebAssembly.Module> {
  const file = node && url.protocol === 'file:' ? node.open(url) : await fetch(url);
  if ('ok' in file) {
    if (!file.ok) throw new Error(`${url} gave status ${file.status}`);
    // Only with this type may it be compiled while it downloads.
    if (!shares && file.headers.get('content-type') === 'application/wasm') return WebAssembly.compileStreaming(file);
  }
  const bytes = new Uint8Array(await file.arrayBuffer());
  // The build ends each file with the place of those flags.
  if (shares) bytes[new DataView(bytes.buffer).getUint32(bytes.length - 4)] = SHARED;
  return WebAssembly.compile(bytes);
}

async function start(init: Init, url: URL, shares: boolean): Promise<WebAssembly.Module> {
  const module = await compile(url, shares);
  const [stamp] = WebAssembly.Module.customSections(module, 'lanecast');
  const build = stamp ? new TextDecoder().decode(stamp) : 'unknown';
  if (build !== BUILD) {
    const remedy = 'serve both from one install of the package, and clear what caches them';
    throw new LanecastError('VERSION_MISMATCH', `the script is of build ${BUILD}, and ${url} of ${build}; ${remedy}`);
  }
  return init({ module_or_path: module }).then(
    () => module,
    // A shared memory reserves all its 4 GiB of addresses at once, which a phone may not have.
    (thrown) => (shares && thrown instanceof RangeError ? start(init, url, false) : Promise.reject(thrown)),
  );
}

/**
 * Makes a function that starts a wasm module once, or again if that failed.
 * `locate` is `new URL('…', import.meta.url)`, which bundlers look for.
 */
export function starter(
  init: Init,
  locate: () => URL,
  shares = (): boolean => false,
): () => Promise<WebAssembly.Module> {
  let started: Promise<WebAssembly.Module> | undefined;
  return () => {
    node?.completeWebGpu();
    started ??= start(init, locate(), shares()).catch((cause: unknown) => {
      started = undefined;
      if (cause instanceof LanecastError) throw cause;
      throw new LanecastError('ENGINE_UNAVAILABLE', `lanecast's wasm module did not load: ${cause}`);
    });
    return started;
  };
}

/** Makes the function that a wasm module calls to have one of its parts fetched and linked to it. */
export function partFetcher<Name extends string>(
  parts: Record<Name, () => URL>,
): (name: Name, module: Guarded) => Promise<WebAssembly.Module> {
  const starters = new Map<Name, () => Promise<WebAssembly.Module>>();
  return (name, { unguarded }) => {
    const link: Init = ({ module_or_path }) => WebAssembly.instantiate(module_or_path, { main: unguarded });
    const startPart = starters.get(name) ?? starter(link, parts[name], () => isShared(unguarded));
    starters.set(name, startPart);
    return startPart();
  };
}
