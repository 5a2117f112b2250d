import { LanecastError } from './error.js';

/** Makes a function that starts a wasm module once, or again if that failed. */
export function starter(init: () => Promise<unknown>): () => Promise<unknown> {
  let started: Promise<unknown> | undefined;
  return () => {
    started ??= init().catch((cause: unknown) => {
      started = undefined;
      throw new LanecastError('ENGINE_UNAVAILABLE', `lanecast's wasm module did not load: ${cause}`);
    });
    return started;
  };
}
