// The entry of every worker in Node. It imports only what its role needs.

import { type MessagePort, parentPort, workerData } from 'node:worker_threads';
import { callsOf, serve } from '../serve.js';
import type { Role } from './workers.js';

const parent = parentPort as MessagePort;

const ROLES: Record<Role, () => Promise<unknown>> = {
  engine: async () => serve(parent, callsOf(new (await import('../wasm-engine.js')).WasmEngine())),
  onnx: async () => (await import('./onnx/calls.js')).serveSessions(parent),
  codecs: async () => serve(parent, (await import('./codecs-module.js')).answer),
  thread: async () => parent.once('message', (await import('../thread.js')).help),
};

if (workerData !== 'thread') await import('./install.js');
await ROLES[workerData as Role]();
