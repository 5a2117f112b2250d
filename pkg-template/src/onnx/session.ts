import { aborted, invalid, LanecastError, toError } from '../error.js';
import { toJson } from '../json.js';
import { node } from '../node.js';
import { onAbort } from '../signals.js';
import { sharedDevice } from './device.js';
import { env } from './env.js';
import { type Handle, openerForCpu, openHere, type Port, type Signal } from './handle.js';
import { onReport, warn } from './log.js';
import type { FileType } from './sources.js';
import { isTensor, type Tensor, type TensorLike } from './tensor.js';
import { type Feed, fill, type Output, toFeed, toTensor } from './transfer.js';

type OutputLocation = 'cpu' | 'cpu-pinned' | 'gpu-buffer';

export declare namespace InferenceSession {
  interface SessionOptions {
    /** With only `wasm` or `cpu`, the CPU is used, and with only `webgpu` the GPU. Otherwise the GPU, if there is one. */
    executionProviders?: readonly (string | { readonly name: string; [option: string]: unknown })[];
    externalData?: readonly (string | { path: string; data: FileType })[];
    freeDimensionOverrides?: Readonly<Record<string, number>>;
    preferredOutputLocation?: OutputLocation | Readonly<Record<string, OutputLocation>>;
    graphOptimizationLevel?: 'disabled' | 'basic' | 'extended' | 'layout' | 'all';
    /** Aborts the load. */
    signal?: AbortSignal;
    [ignored: string]: unknown;
  }
  interface RunOptions {
    /** Ends the run, which then fails with `ABORTED`. */
    signal?: AbortSignal;
    [ignored: string]: unknown;
  }
  type OnnxValueMapType = Readonly<Record<string, Tensor>>;
  type FeedsType = Readonly<Record<string, TensorLike>>;
  type FetchesType = readonly string[] | Readonly<Record<string, TensorLike | null>>;
  type ReturnType = OnnxValueMapType;
  interface ValueMetadata {
    readonly name: string;
    readonly isTensor: true;
    readonly type: Tensor.Type;
    /** A free size is given by its name. */
    readonly shape: readonly (number | string)[];
  }
}

function metadata(ports: Port[]): InferenceSession.ValueMetadata[] {
  const required = ports.filter((port) => !port.optional);
  return required.map(({ name, type, shape }) => ({ name, isTensor: true, type, shape: shape ?? [] }));
}

/** Undefined means the CPU. */
async function chooseDevice({
  executionProviders = [],
}: InferenceSession.SessionOptions): Promise<GPUDevice | undefined> {
  const names = executionProviders.map((provider) => (typeof provider === 'string' ? provider : provider.name));
  const isOnly = (...some: string[]): boolean => names.length > 0 && names.every((name) => some.includes(name));
  if (isOnly('wasm', 'cpu') || (node && !isOnly('webgpu') && !(await node.hasGpu()))) return undefined;
  try {
    return await sharedDevice();
  } catch (thrown) {
    if (toError(thrown).code !== 'NO_ADAPTER' || isOnly('webgpu')) throw thrown;
    warn('there is no GPU to use, so the model runs on the CPU, which is far slower');
    return undefined;
  }
}

function overrides({ freeDimensionOverrides: sizes }: InferenceSession.SessionOptions): object {
  for (const [name, size = 0] of Object.entries(sizes ?? {})) {
    if (!Number.isSafeInteger(size) || size < 0) throw invalid(`freeDimensionOverrides.${name}: ${size} is not a size`);
  }
  return sizes ?? {};
}

export class InferenceSession {
  readonly inputNames: readonly string[];
  readonly outputNames: readonly string[];
  readonly inputMetadata: readonly InferenceSession.ValueMetadata[];
  readonly outputMetadata: readonly InferenceSession.ValueMetadata[];
  readonly #session: Handle;
  readonly #device: GPUDevice | undefined;
  /** The outputs that stay on the GPU unless a run says otherwise. */
  readonly #staying = new Set<string>();
  #last: Promise<unknown> = Promise.resolve();
  #released = false;

  private constructor(session: Handle, device: GPUDevice | undefined) {
    const { ports } = session;
    this.inputMetadata = metadata(ports.inputs);
    this.outputMetadata = metadata(ports.outputs);
    this.inputNames = this.inputMetadata.map(({ name }) => name);
    this.outputNames = this.outputMetadata.map(({ name }) => name);
    this.#session = session;
    this.#device = device;
  }

  static create(model: FileType, options?: InferenceSession.SessionOptions): Promise<InferenceSession>;
  static create(
    buffer: ArrayBufferLike,
    byteOffset: number,
    byteLength?: number,
    options?: InferenceSession.SessionOptions,
  ): Promise<InferenceSession>;
  static async create(model: FileType, ...rest: unknown[]): Promise<InferenceSession> {
    let created: InferenceSession | undefined;
    try {
      const [offset, length] = rest.filter((argument) => typeof argument === 'number');
      const options: InferenceSession.SessionOptions = Object(rest.find((argument) => typeof argument === 'object'));
      const external = (options.externalData ?? []).map((file) =>
        typeof file === 'string' ? { path: file, data: file } : { path: String(file.path), data: file.data },
      );
      const part = offset === undefined ? model : new Uint8Array(model as ArrayBufferLike, offset, length);
      const device = await chooseDevice(options);
      const request = toJson({
        freeDimensionOverrides: overrides(options),
        threads: env.wasm.numThreads || undefined,
        options: {
          backend: device ? 'webgpu' : 'cpu',
          disablePass: options.graphOptimizationLevel === 'disabled' ? ['all'] : [],
        },
      });
      const open = device ? openHere : openerForCpu;
      created = new InferenceSession(await open(part, external, request, onReport, options.signal), device);
      created.#prefer(options.preferredOutputLocation ?? 'cpu');
      await created.#session.prepare(created.#places(created.#fetches(undefined)), options.signal);
      return created;
    } catch (thrown) {
      await created?.release();
      throw toError(thrown);
    }
  }

  /** Calls may overlap: each takes its feeds as they are now, and runs in its turn. */
  run(feeds: InferenceSession.FeedsType, options?: InferenceSession.RunOptions): Promise<InferenceSession.ReturnType>;
  run(
    feeds: InferenceSession.FeedsType,
    fetches: InferenceSession.FetchesType,
    options?: InferenceSession.RunOptions,
  ): Promise<InferenceSession.ReturnType>;
  async run(
    feeds: InferenceSession.FeedsType,
    second?: unknown,
    third?: unknown,
  ): Promise<InferenceSession.ReturnType> {
    if (this.#released) throw new LanecastError('DISPOSED', 'the session has been released');
    if (typeof feeds !== 'object' || feeds === null || isTensor(feeds) || Array.isArray(feeds)) {
      throw invalid(`the feeds must be an object with a Tensor for each of ${JSON.stringify(this.inputNames)}`);
    }
    const fed = Object.entries(feeds).map(([name, tensor]) => toFeed(name, tensor, this.#device));
    const fetches = this.#fetches(second);
    const { signal: given } = Object(third ?? second);
    const signal = given instanceof AbortSignal ? given : undefined;
    const result = this.#last.then(() => this.#execute(fed, fetches, signal));
    this.#last = result.catch(() => {});
    // It fails at once, even while it waits for its turn.
    return new Promise((resolve, reject) => {
      result.then(resolve, reject).finally(onAbort(signal, () => reject(aborted())));
    });
  }

  /** Lets the runs that have been asked for finish. Outputs on the GPU outlive it. */
  async release(): Promise<void> {
    if (!this.#released) this.#last = this.#last.then(() => this.#session.free());
    this.#released = true;
    await this.#last;
  }

  /** Version 3 of transformers.js releases a session through this private part of onnxruntime's. */
  get handler(): { dispose(): Promise<void> } {
    return { dispose: () => this.release() };
  }

  /** Does nothing. */
  startProfiling(): void {}

  /** Does nothing. */
  endProfiling(): void {}

  async #execute(
    feeds: Feed[],
    fetches: Map<string, TensorLike | null>,
    signal: Signal,
  ): Promise<InferenceSession.ReturnType> {
    try {
      if (signal?.aborted) throw aborted();
      const outputs = await this.#session.run(feeds, this.#places(fetches), signal);
      const tensors = [...fetches].map(async ([name, target], index) => {
        const tensor = toTensor(outputs[index] as Output, this.#device);
        return [name, target ? await fill(name, target, tensor, this.#device) : tensor];
      });
      return Object.fromEntries(await Promise.all(tensors));
    } catch (thrown) {
      throw toError(thrown);
    }
  }

  #prefer(preference: NonNullable<InferenceSession.SessionOptions['preferredOutputLocation']>): void {
    for (const name of this.outputNames) {
      const named = (all: Record<string, string>): string | undefined => (Object.hasOwn(all, name) ? all[name] : 'cpu');
      const location = typeof preference === 'string' ? preference : named(preference);
      if (location === 'gpu-buffer') this.#staying.add(name);
      else if (location !== 'cpu' && location !== 'cpu-pinned') {
        throw invalid(`the preferredOutputLocation of ${name} is ${location}; it must be cpu or gpu-buffer`);
      }
    }
  }

  /** Each output that is wanted, and the tensor to put it in. An object that names no output is the options. */
  #fetches(argument: unknown): Map<string, TensorLike | null> {
    if (Array.isArray(argument)) {
      if (argument.length === 0) throw invalid('the list of fetches is empty');
      return new Map(argument.map((name) => [String(name), null]));
    }
    const entries = Object.entries(argument ?? {}).filter(([, target]) => target === null || isTensor(target));
    const namesOutputs = entries.some(([name, target]) => target !== null || this.outputNames.includes(name));
    return new Map(namesOutputs ? entries : this.outputNames.map((name) => [name, null]));
  }

  #places(fetches: Map<string, TensorLike | null>): string {
    const stays = (name: string, target: TensorLike | null): boolean =>
      target ? target.location === 'gpu-buffer' : this.#staying.has(name);
    return toJson([...fetches].map(([name, target]) => [name, stays(name, target) ? 'device' : 'host']));
  }
}
