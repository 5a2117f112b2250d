import type { Model } from 'lanecast';
import type { Job } from '../ui/job.js';

const BATCH = 256;

/** A vector for each text. A query that is too long is cut, since only documents are split beforehand. */
export async function embed(
  model: Model,
  texts: string[],
  kind: 'query' | 'document',
  job: Job,
): Promise<Float32Array[]> {
  const vectors: Float32Array[] = [];
  const onProgress = ({ loaded }: { loaded: number }): void => {
    const done = vectors.length + loaded;
    if (texts.length > 1) job.advance(done / texts.length, `${done} of ${texts.length} passages`);
  };
  while (vectors.length < texts.length) {
    const request = { input: texts.slice(vectors.length, vectors.length + BATCH), prompt_name: kind, truncate: true };
    const { data } = await model.embeddings.create(request, { signal: job.signal, onProgress });
    vectors.push(...data.map(({ embedding }) => Float32Array.from(embedding)));
  }
  return vectors;
}
