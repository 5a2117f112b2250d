// `lanecast/check`. It is part of the ONNX module, which has every kernel, so that a chat page does not download it.

import { toError } from './error.js';
import { start } from './onnx/device.js';
import { onReport } from './onnx/log.js';
import * as wasm from './wasm/onnx.js';

export interface CheckOptions {
  /** Keep to WebGPU's default limits, with no optional feature. */
  baseline?: boolean;
  /** Keep to the checks whose names contain this. */
  only?: string;
  /** Called with a line of the report as each check ends. */
  onProgress?: (line: string) => void;
}

export interface DeviceCheck {
  passed: boolean;
  /** Plain text, to paste into a bug. */
  report: string;
}

/** Holds every kernel and weight format to known answers on this browser's GPU, even an emulated one. */
export async function checkDevice({
  baseline = false,
  only = '',
  onProgress,
}: CheckOptions = {}): Promise<DeviceCheck> {
  try {
    await start();
    const [passed, report] = await wasm.checkDevice(baseline, only, onReport, (line: string) => onProgress?.(line));
    return { passed, report: `${navigator.userAgent}\n${report}` };
  } catch (thrown) {
    throw toError(thrown);
  }
}
