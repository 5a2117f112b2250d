const here = import.meta.url;
const importers = new Map<string, string>();

/** A worker's script must be of the page's origin, so one on a CDN is imported by a script that is. */
export function foreignWorker(name: string): Worker | undefined {
  if (!here.startsWith('http') || here.startsWith(`${globalThis.location?.origin}/`)) return undefined;
  const script = `import ${JSON.stringify(here.replace(/[^/]*$/, name))};`;
  const url = importers.get(name) ?? URL.createObjectURL(new Blob([script], { type: 'text/javascript' }));
  importers.set(name, url);
  return new Worker(url, { type: 'module' });
}
