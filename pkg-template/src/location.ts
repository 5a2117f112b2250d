import { node } from './node.js';

/** What a relative URL is relative to, in the calling context. */
export function baseUrl(): string {
  return globalThis.document?.baseURI ?? globalThis.location?.href ?? node?.workingFolder() ?? 'about:blank';
}
