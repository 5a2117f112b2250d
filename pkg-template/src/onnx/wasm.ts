// In place of `onnxruntime-web/wasm`: a session that names no provider runs on the CPU.

import { env, InferenceSession as Session, Tensor } from './index.js';

function create(model: unknown, ...rest: unknown[]): Promise<Session> {
  const range = rest.filter((argument) => typeof argument === 'number');
  const options: Session.SessionOptions = Object(rest.find((argument) => typeof argument === 'object'));
  const executionProviders = options.executionProviders ?? ['wasm'];
  return Reflect.apply(Session.create, Session, [model, ...range, { ...options, executionProviders }]);
}

export type InferenceSession = Session;
export const InferenceSession: Pick<typeof Session, 'create'> = { create };

export * from './index.js';
export default { env, InferenceSession, Tensor };
