// The models that this browser has stored. The cache knows their bytes; what they were called and wanted for is kept here.

import { type CachedModel, cache, type LoadOptions } from 'lanecast';
import { size } from '../ui/units.js';

export type Task = NonNullable<LoadOptions['task']>;

interface Use {
  /** As it was entered. */
  source: string;
  task: Task;
}

export interface StoredModel {
  /** What the cache lists it under. */
  name: string;
  bytes: number;
  isPartial: boolean;
  /** The latest, if this page has loaded it. */
  use: Use | undefined;
}

const KEY = 'lanecast-demo-models-v1';
const MOST_USES = 50;
const changes = new EventTarget();

export const noteChange = (): boolean => changes.dispatchEvent(new Event('change'));
export const onStoredChange = (handle: () => unknown): void => changes.addEventListener('change', () => handle());

/** The latest first. A browser may forbid this storage. */
export function uses(): Use[] {
  try {
    return JSON.parse(localStorage.getItem(KEY) ?? '[]');
  } catch {
    return [];
  }
}

function save(all: Use[]): void {
  try {
    localStorage.setItem(KEY, JSON.stringify(all.slice(0, MOST_USES)));
  } catch {}
}

export const lastSource = (task: Task): string | undefined => uses().find((use) => use.task === task)?.source;

/** Returns a function that takes it back, for a name that proves wrong. */
export function remember(source: string, task: Task): () => void {
  const others = (): Use[] => uses().filter((use) => use.source !== source);
  const earlier = uses().filter((use) => use.source === source);
  save([{ source, task }, ...others()]);
  return () => save([...earlier, ...others()]);
}

/** The cache lists a model under its repository, or under its URL without the query. */
export function isListedAs(source: string, name: string): boolean {
  const address = URL.canParse(source, location.href) ? new URL(source, location.href).href : source;
  const [before, after] = address.split(name);
  return after !== undefined && /(^|\/)$/.test(before ?? '') && /^($|[/:@?#])/.test(after);
}

/** A download that was cut short may have brought only configs, or bytes of a file whose size is not yet known. */
function isPartial({ bytes, files, prefixes }: CachedModel): boolean {
  const known = [...files, ...prefixes].reduce((sum, part) => sum + part.bytes, 0);
  const hasWeights = files.some(({ url }) => !/\.(json|jinja|txt|md)$/.test(url));
  return !hasWeights || known < bytes || files.some((file) => file.bytes < file.size);
}

export const amountOf = ({ bytes, isPartial }: StoredModel): string =>
  isPartial ? `Partial, ${size(bytes)} so far` : size(bytes);

export async function storedModels(): Promise<StoredModel[]> {
  return (await cache.list()).map((cached) => ({
    name: cached.model,
    bytes: cached.bytes,
    isPartial: isPartial(cached),
    use: uses().find(({ source }) => isListedAs(source, cached.model)),
  }));
}

export async function deleteStored(name: string): Promise<void> {
  await cache.remove(name);
  save(uses().filter(({ source }) => !isListedAs(source, name)));
}
