import { toError } from '../error.js';
import { canShare, starter } from '../starter.js';
import init, { openDevice } from '../wasm/onnx.js';
import { onReport } from './log.js';

export const start = starter(init, () => new URL('../wasm/onnx_bg.wasm', import.meta.url), canShare);

let opening: Promise<GPUDevice> | undefined;
let opened: GPUDevice | undefined;

async function open(): Promise<GPUDevice> {
  const forget = (): void => {
    opening = opened = undefined;
  };
  try {
    await start();
    const device: GPUDevice = await openDevice(onReport);
    void device.lost.then(forget);
    opened = device;
    return device;
  } catch (thrown) {
    forget();
    throw toError(thrown);
  }
}

/** The device that all sessions share, or the promise of it. One that was lost is replaced. */
export function sharedDevice(): GPUDevice | Promise<GPUDevice> {
  opening ??= open();
  return opened ?? opening;
}
