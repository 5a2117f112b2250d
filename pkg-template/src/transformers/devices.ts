import type * as Library from '@huggingface/transformers';
import { invalid } from '../error.js';
import { env } from '../onnx/env.js';

const DEVICES = ['webgpu', 'wasm', 'cpu'];

/** No other code looks for this in a list. */
const MARKER = 'a device of lanecast';

/**
 * For a runtime that it is given, transformers.js leaves its private list of devices empty, and so refuses all but
 * `auto`: https://github.com/huggingface/transformers.js/pull/1743. A load that asks for the marker shows which list
 * that is. It fails there, within a few microtasks, and before it has read a file.
 */
export function offerDevices(library: typeof Library): void {
  if (library.env.backends.onnx.wasm !== env.wasm) {
    throw invalid("transformers.js has already chosen onnxruntime; import 'lanecast/transformers' before it");
  }
  const { includes } = Array.prototype;
  Array.prototype.includes = function (this: unknown[], ...query: [unknown, number?]): boolean {
    if (query[0] === MARKER && this.length === 0) this.push(...DEVICES);
    return includes.apply(this, query);
  };
  const load = library.BertModel.from_pretrained('', { config: { model_type: 'bert' }, device: MARKER });
  load.catch(() => {}).finally(() => Object.assign(Array.prototype, { includes }));
}
