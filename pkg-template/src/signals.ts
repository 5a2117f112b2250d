import { toError } from './error.js';

/** Calls `listener` when the signal aborts, or now if it has. Returns a function that stops listening. */
export function onAbort(signal: AbortSignal | undefined, listener: () => void): () => void {
  if (signal?.aborted) listener();
  signal?.addEventListener('abort', listener);
  return () => signal?.removeEventListener('abort', listener);
}

/** Gives `call` the signal as a promise, which is what a wasm module can wait for. */
export async function abortable<T>(
  signal: AbortSignal | undefined,
  call: (cancel: Promise<void>) => Promise<T>,
): Promise<T> {
  let settle = (): void => {};
  const cancel = new Promise<void>((resolve) => {
    settle = resolve;
  });
  const stopListening = onAbort(signal, settle);
  try {
    return await call(cancel);
  } catch (thrown) {
    throw toError(thrown);
  } finally {
    stopListening();
    // The module holds on to its callbacks until the promise settles.
    settle();
  }
}
