import './index.js';

export * from '../../onnx/wasm.js';
export { default } from '../../onnx/wasm.js';
