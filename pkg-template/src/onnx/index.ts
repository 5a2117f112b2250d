import { env } from './env.js';
import { InferenceSession } from './session.js';
import { Tensor } from './tensor.js';

export { type ErrorCode, LanecastError } from '../error.js';
export type { TypedTensor } from './tensor.js';
export { env, InferenceSession, Tensor };

export default { env, InferenceSession, Tensor };
