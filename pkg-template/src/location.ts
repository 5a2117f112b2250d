/** What a relative URL is relative to, in the calling context. */
export function baseUrl(): string {
  return globalThis.document?.baseURI ?? globalThis.location?.href ?? '';
}
