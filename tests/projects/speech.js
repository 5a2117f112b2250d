// Speaks with kokoro-js, on whichever runtime the library has.

import { env } from '@huggingface/transformers';
import { KokoroTTS } from 'kokoro-js';
import { InferenceSession } from 'lanecast/onnx';

env.allowRemoteModels = false;
env.allowLocalModels = true;
env.useBrowserCache = false;

export async function answer({ root, text, options }) {
  env.localModelPath = root;
  const tts = await KokoroTTS.from_pretrained('models/kokoro', options);
  const { audio } = await tts.generate(text);
  return { samples: [...audio], isOnLanecast: tts.model.sessions.model instanceof InferenceSession };
}
