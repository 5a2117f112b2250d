import '../install.js';
import { setOpenerForCpu } from '../../onnx/handle.js';
import { openInWorker } from './remote.js';

export * from '../../onnx/index.js';
export { default } from '../../onnx/index.js';

setOpenerForCpu(openInWorker);
