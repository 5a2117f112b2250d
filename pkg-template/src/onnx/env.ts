import { invalid } from '../error.js';
import { sharedDevice } from './device.js';
import { type LogLevel, log } from './log.js';

/** Settings that a page may make, and that have no effect here. */
type Ignored = Record<string, unknown>;

export interface Env extends Ignored {
  /** From `error` up, warnings stay off the console. At `verbose`, it tells how long optimizing takes. */
  logLevel?: LogLevel | undefined;
  readonly versions: Readonly<Record<string, string>>;
  readonly wasm: Ignored & {
    /** The most threads on the CPU, if it is set before the first session there. 0 is the default: one for each core. */
    numThreads?: number | undefined;
  };
  readonly webgl: Ignored;
  readonly webgpu: Ignored & {
    /** Await it. As in onnxruntime-web, it is the device itself once a session exists. */
    readonly device: Promise<GPUDevice>;
    profiling: Ignored;
  };
}

export const env: Env = {
  get logLevel() {
    return log.level;
  },
  set logLevel(level) {
    log.level = level;
  },
  versions: {},
  wasm: {},
  webgl: {},
  webgpu: {
    profiling: {},
    get device(): Promise<GPUDevice> {
      return sharedDevice() as Promise<GPUDevice>;
    },
    set device(_: unknown) {
      throw invalid("lanecast cannot use a page's device; read env.webgpu.device, and use that one in the page");
    },
  },
};
