import { invalid, toError } from './error.js';

/** A request for the engine. A null option is left out; `keepNull` is for data, such as a schema's `const: null`. */
export function toJson(request: object, { keepNull = false } = {}): string {
  const prepare = (key: string, value: unknown): unknown => {
    if (typeof value === 'number' && !Number.isFinite(value)) throw invalid(`${key} is ${value}`);
    // Text that was cut inside an emoji has half a surrogate pair, which UTF-8 cannot hold.
    if (typeof value === 'string') return value.replace(/\p{Surrogate}/gu, '\uFFFD');
    return keepNull ? value : (value ?? undefined);
  };
  try {
    return JSON.stringify(request, prepare);
  } catch (thrown) {
    throw invalid(toError(thrown).message);
  }
}
