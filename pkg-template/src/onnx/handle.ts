// A session in the wasm module, whether that runs here or in a worker.

import type { Report } from '../engine.js';
import { abortable } from '../signals.js';
import * as wasm from '../wasm/onnx.js';
import { start } from './device.js';
import { type FileType, toSource } from './sources.js';
import type { Tensor } from './tensor.js';
import type { Feed, Output } from './transfer.js';

export interface Port {
  name: string;
  type: Tensor.Type;
  shape: (number | string)[] | null;
  optional: boolean;
}

export type Ports = { inputs: Port[]; outputs: Port[] };
export type ExternalFile = { path: string; data: FileType };
export type Signal = AbortSignal | undefined;

/** Its caller makes one call at a time. `fetches` is JSON: for each output, its name and its place. */
export interface Handle {
  ports: Ports;
  prepare(fetches: string, signal: Signal): Promise<void>;
  run(feeds: Feed[], fetches: string, signal: Signal): Promise<Output[]>;
  free(): unknown;
}

export type Opener = (
  model: FileType,
  external: ExternalFile[],
  request: string,
  onReport: (report: Report) => void,
  signal: Signal,
) => Promise<Handle>;

export const openHere: Opener = async (model, external, request, onReport, signal) => {
  const files = external.map(async ({ path, data }) => ({ path, source: await toSource(data) }));
  const [source, others] = await Promise.all([toSource(model), Promise.all(files), start()]);
  const session = await abortable(signal, (cancel) => wasm.create(source, others, request, onReport, cancel));
  return {
    ports: session.ports(),
    prepare: (fetches, signal) => abortable(signal, (cancel) => session.prepare(fetches, cancel)),
    run: (feeds, fetches, signal) => abortable(signal, (cancel) => session.run(feeds, fetches, cancel)),
    free: () => session.free(),
  };
};

export let openerForCpu = openHere;

export function setOpenerForCpu(opener: Opener): void {
  openerForCpu = opener;
}
