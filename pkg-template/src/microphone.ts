// A live stream of sound, as the pieces of a WAV.

import { header } from './wav.js';

/** Each piece is all that has come since the last. It ends when the stream's tracks have. */
export async function* listen(stream: MediaStream): AsyncGenerator<Uint8Array> {
  const context = new AudioContext();
  try {
    // Bundlers look for exactly this expression.
    await context.audioWorklet.addModule(new URL('./microphone-worklet.js', import.meta.url));
    const node = new AudioWorkletNode(context, 'lanecast', {
      numberOfOutputs: 0,
      channelCount: 1,
      channelCountMode: 'explicit',
    });
    const isLive = (): boolean => stream.getAudioTracks().some((track) => track.readyState === 'live');
    const blocks: Float32Array<ArrayBuffer>[] = [];
    let [wake, hasEnded] = [(): void => {}, false];
    node.port.onmessage = ({ data }) => {
      if (!hasEnded) blocks.push(data);
      hasEnded ||= !isLive();
      wake();
    };
    context.createMediaStreamSource(stream).connect(node);
    yield header(context.sampleRate);
    while (!hasEnded || blocks.length > 0) {
      if (blocks.length > 0) yield new Uint8Array(await new Blob(blocks.splice(0)).arrayBuffer());
      else {
        await new Promise<void>((resolve) => {
          wake = resolve;
        });
      }
    }
  } finally {
    await context.close();
  }
}
