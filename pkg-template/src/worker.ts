// The worker's entry: it runs the calls of a WorkerEngine on a WasmEngine.

import { callsOf, serve } from './serve.js';
import { WasmEngine } from './wasm-engine.js';

serve(globalThis, callsOf(new WasmEngine()));
