// Finds speech with vad-web, on whichever runtime the bundler has given it.

import { MicVAD, NonRealTimeVAD } from '@ricky0123/vad-web';

async function inRecording(samples, assets) {
  const ortConfig = (ort) => Object.assign(ort.env.wasm, { wasmPaths: assets });
  const vad = await NonRealTimeVAD.new({ modelURL: `${assets}silero_vad_legacy.onnx`, ortConfig });
  const segments = [];
  for await (const { start, end } of vad.run(samples, 16000)) segments.push([start, end]);
  return segments;
}

/** No microphone is started, so that the frames are the same in every run. */
async function frameByFrame(samples, assets, model) {
  const chances = [];
  const vad = await MicVAD.new({
    model,
    baseAssetPath: assets,
    onnxWASMBasePath: assets,
    startOnLoad: false,
    onFrameProcessed: ({ isSpeech }) => chances.push(isSpeech),
  });
  vad.frameProcessor.resume();
  for (let at = 0; at + vad.frameSamples <= samples.length; at += vad.frameSamples) {
    await vad.processFrame(samples.slice(at, at + vad.frameSamples));
  }
  return chances;
}

/** The seconds of the first speech that it hears from a microphone that plays the samples. */
async function live(samples, assets) {
  const context = new AudioContext();
  await context.resume();
  const buffer = context.createBuffer(1, samples.length, 16000);
  buffer.copyToChannel(samples, 0);
  const voice = new AudioBufferSourceNode(context, { buffer });
  const microphone = voice.connect(context.createMediaStreamDestination());
  const { promise, resolve } = Promise.withResolvers();
  const getStream = async () => microphone.stream;
  const options = { model: 'v5', baseAssetPath: assets, onnxWASMBasePath: assets, redemptionMs: 300 };
  const vad = await MicVAD.new({ ...options, getStream, onSpeechEnd: resolve });
  voice.start();
  const speech = await promise;
  await vad.destroy();
  return speech.length / 16000;
}

export async function answer({ samples: list, assets }) {
  const samples = Float32Array.from(list);
  const chances = {};
  for (const model of ['legacy', 'v5', 'v6']) chances[model] = await frameByFrame(samples, assets, model);
  return { chances, segments: await inRecording(samples, assets), heard: await live(samples, assets) };
}
