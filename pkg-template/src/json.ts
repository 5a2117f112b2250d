import { invalid, toError } from './error.js';

/** A request for the engine. Null means "left out", as it does for OpenAI. */
export function toJson(request: object): string {
  const prepare = (key: string, value: unknown): unknown => {
    if (typeof value === 'number' && !Number.isFinite(value)) throw invalid(`${key} is ${value}`);
    // Text that was cut inside an emoji has half a surrogate pair, which UTF-8 cannot hold.
    return typeof value === 'string' ? value.replace(/\p{Surrogate}/gu, '\uFFFD') : (value ?? undefined);
  };
  try {
    return JSON.stringify(request, prepare);
  } catch (thrown) {
    throw invalid(toError(thrown).message);
  }
}
