// transformers.js looks for a runtime here, once, when it is first imported.

// Its own small graphs, such as top-k, name no provider, and their data is on the CPU.
import runtime from '../onnx/wasm.js';

Reflect.set(globalThis, Symbol.for('onnxruntime'), runtime);
