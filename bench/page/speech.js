// Times Whisper and Kokoro, from what a page has on the CPU to what it gets there.
import { milliseconds, sample } from './job.js';
import { library, open } from './session.js';

/** @import { Tensor } from 'onnxruntime-web/webgpu' */
/** @import { Job } from './job.js' */

/** Of the multilingual Whispers: English, transcribed, with no timestamps. */
const PROMPT = [50258, 50259, 50359, 50363];
const END = 50257;
const CONTEXT = 448;
const HEADS = 6;
const HEAD_WIDTH = 64;

/** @type {(job: Job, name: string) => URL} */
const beside = (job, name) => new URL(name, job.url);

/** @type {(job: Job, name: string) => Promise<Float32Array>} */
const floats = async (job, name) => new Float32Array(await (await fetch(beside(job, name))).arrayBuffer());

/** @param {Job} job */
export async function transcribe(job) {
  const { load } = await import('lanecast');
  const model = await load(job.url, { backend: job.cpu ? 'cpu' : 'webgpu', threads: job.cpu });
  const file = await floats(job, 'samples');
  let text = '';
  const run = async () => ({ text } = await model.audio.transcriptions.create({ file, language: 'en' }));
  const times = await sample(job.runs, () => milliseconds(run));
  return { times, seconds: file.length / 16000, more: `, in ${text.split(' ').length} words` };
}

/**
 * Greedy decoding of Optimum's two graphs. Only the logits leave the GPU.
 * @param {Job} job
 */
export async function transcribeExport(job) {
  const { Tensor } = await library(job);
  const options = job.cpu ? {} : { preferredOutputLocation: /** @type {const} */ ('gpu-buffer') };
  const encoder = await open(job, options);
  const decoder = await open({ ...job, url: beside(job, 'decoder_model_merged.onnx').href }, options);
  const wanted = decoder.outputNames.filter((name) => !name.includes('attentions'));
  const input_features = new Tensor(await floats(job, 'features'), [1, 80, 3000]);
  const ids = (tokens = PROMPT) => new Tensor(BigInt64Array.from(tokens, BigInt), [1, tokens.length]);
  /** @type {number[]} */
  let tokens = [];

  async function run() {
    const encoder_hidden_states = /** @type {Tensor} */ (
      (await encoder.run({ input_features }, ['last_hidden_state'])).last_hidden_state
    );
    const names = decoder.inputNames.filter((name) => name.startsWith('past'));
    /** @type {Record<string, Tensor>} */
    const cache = Object.fromEntries(names.map((name) => [name, new Tensor('float32', [], [1, HEADS, 0, HEAD_WIDTH])]));
    for (tokens = []; ; ) {
      const isLater = tokens.length > 0;
      const input_ids = ids(isLater ? tokens.slice(-1) : PROMPT);
      const use_cache_branch = new Tensor([isLater]);
      const feeds = { input_ids, encoder_hidden_states, use_cache_branch, ...cache };
      const { logits, ...present } = await decoder.run(feeds, wanted);
      for (const [name, tensor] of Object.entries(present)) {
        // After the first step, it gives nothing of the encoder's keys and values.
        const past = name.replace('present', 'past_key_values');
        const isEmpty = isLater && name.includes('encoder');
        (isEmpty ? tensor : cache[past])?.dispose();
        if (!isEmpty) cache[past] = tensor;
      }
      const all = /** @type {Float32Array} */ (await logits?.getData(true));
      const row = all.subarray(all.length - Number(logits?.dims[2]));
      let best = 0;
      for (let token = 1; token <= END; token++) if (Number(row[token]) > Number(row[best])) best = token;
      if (best === END || tokens.push(best) + PROMPT.length === CONTEXT) break;
    }
    for (const tensor of [encoder_hidden_states, ...Object.values(cache)]) tensor.dispose();
  }

  const times = await sample(job.runs, () => milliseconds(run));
  const { vocab } = (await (await fetch(beside(job, 'tokenizer.json'))).json()).model;
  const startsWord = new Set(Object.keys(vocab).flatMap((piece) => (piece.startsWith('Ġ') ? vocab[piece] : [])));
  const words = tokens.filter((token) => startsWord.has(token)).length;
  return { times, seconds: (await floats(job, 'samples')).length / 16000, more: `, in ${words} words` };
}

/** @param {Job} job */
export async function speak(job) {
  const { Tensor } = await library(job);
  const session = await open(job);
  const { input_ids, style, speed } = await (await fetch(beside(job, 'feeds.json'))).json();
  const feeds = {
    input_ids: new Tensor(BigInt64Array.from(input_ids, BigInt), [1, input_ids.length]),
    style: new Tensor('float32', style, [1, style.length]),
    speed: new Tensor('float32', speed),
  };
  let samples = 0;
  const run = async () => (samples = Number(Object.values(await session.run(feeds))[0]?.size));
  return { times: await sample(job.runs, () => milliseconds(run)), seconds: samples / 24000, more: '' };
}
