// Runs pipelines of transformers.js, on whichever runtime the library has.

import { env, pipeline, RawImage } from '@huggingface/transformers';
import { InferenceSession } from 'lanecast/onnx';

env.allowRemoteModels = false;
env.allowLocalModels = true;
env.useBrowserCache = false;

function decoded(input) {
  if (input.image) return RawImage.read(env.localModelPath + input.image);
  return input.samples ? Float32Array.from(input.samples) : input;
}

/** Notes each run's tokens and some elements of its first output, since few of those show in a pipeline's result. */
function record(session, runs) {
  const run = session.run.bind(session);
  session.run = async (feeds) => {
    const results = await run(feeds);
    const { data } = results[session.outputNames[0]];
    const step = Math.ceil(data.length / 1000) | 1;
    runs.push({ tokens: feeds.input_ids?.data.join() ?? '', output: [...data.filter((_, at) => at % step === 0)] });
    return results;
  };
}

/** Each call is the arguments of one run. */
export async function answer({ root, task, options, calls }) {
  env.localModelPath = root;
  const run = await pipeline(task, `models/${task}`, options);
  const sessions = Object.values(run.model.sessions);
  const runs = [];
  for (const session of sessions) record(session, runs);
  const results = [];
  for (const [input, ...rest] of calls) {
    const result = await run(await decoded(input), ...rest);
    results.push(result.tolist?.() ?? result);
  }
  const isOnLanecast = sessions.every((session) => session instanceof InferenceSession);
  await run.dispose();
  const isReleased = isOnLanecast && (await sessions[0].run({}).catch(({ code }) => code === 'DISPOSED'));
  return { results, runs, isOnLanecast, isReleased, dtype: sessions[0].config.dtype };
}
