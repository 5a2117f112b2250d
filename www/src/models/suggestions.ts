/** Chat models, with the bytes of their download. The other views name theirs in the page. */
export const SUGGESTIONS = [
  { name: 'SmolLM2 135M', note: 'Quick, and runs anywhere', repository: 'SmolLM2-135M-Instruct', bytes: 271e6 },
  { name: 'SmolVLM 256M', note: 'Answers about pictures', repository: 'SmolVLM-256M-Instruct', bytes: 517e6 },
  { name: 'SmolLM2 360M', note: 'For phones with a GPU', repository: 'SmolLM2-360M-Instruct', bytes: 726e6 },
  { name: 'SmolLM2 1.7B', note: 'The best answers', repository: 'SmolLM2-1.7B-Instruct-GGUF', bytes: 1056e6 },
].map(({ repository, ...others }) => ({ ...others, source: `HuggingFaceTB/${repository}` }));

/** Short enough for a phone. A URL goes by its file, with the folder if the file is only called `model`. */
export function nameOf(source: string | File[]): string {
  if (typeof source !== 'string') return source.map(({ name }) => name).join(', ');
  const file = /^https?:.*?([^/]+(?:\/model\.[^/]*)?)\/?$/.exec(source.replace(/\?.*/, ''))?.[1];
  return SUGGESTIONS.find((it) => it.source === source)?.name ?? file ?? source;
}
