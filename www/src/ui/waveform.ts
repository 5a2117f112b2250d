/** The samples of one peak, at this rate: 20 ms. */
const [RATE, BLOCK] = [8000, 160];

const peakOf = (samples: Float32Array): number => samples.reduce((most, it) => Math.max(most, Math.abs(it)), 0);

/** Draws a recording's loudness over time, and brightly as far as it has been transcribed. */
export class Waveform {
  readonly #canvas: HTMLCanvasElement;
  #peaks: number[] = [];
  #seconds = 0;
  #heard = 0;

  constructor(canvas: HTMLCanvasElement) {
    this.#canvas = canvas;
  }

  clear(): void {
    [this.#peaks, this.#seconds, this.#heard, this.#canvas.hidden] = [[], 0, 0, true];
  }

  /** A file that the browser cannot decode has no picture. */
  async show(file: Blob): Promise<void> {
    const decoding = new OfflineAudioContext(1, 1, RATE).decodeAudioData(await file.arrayBuffer());
    const samples = (await decoding.catch(() => undefined))?.getChannelData(0) ?? new Float32Array();
    for (let at = 0; at < samples.length; at += BLOCK) this.#peaks.push(peakOf(samples.subarray(at, at + BLOCK)));
    this.#seconds = samples.length / RATE;
    this.#draw();
  }

  /** Grows until the stream ends. */
  follow(stream: MediaStream): void {
    const context = new AudioContext();
    const analyser = context.createAnalyser();
    const samples = new Float32Array(analyser.fftSize);
    context.createMediaStreamSource(stream).connect(analyser);
    const timer = setInterval(() => {
      if (!stream.active) {
        clearInterval(timer);
        return void context.close();
      }
      analyser.getFloatTimeDomainData(samples);
      this.#peaks.push(peakOf(samples));
      this.#seconds = context.currentTime;
      this.#draw();
    }, 40);
  }

  reach(seconds: number): void {
    this.#heard = seconds;
    this.#draw();
  }

  #draw(): void {
    const [{ width, height }, pen, peaks] = [this.#canvas, this.#canvas.getContext('2d'), this.#peaks];
    this.#canvas.hidden = peaks.length === 0;
    if (!pen) return;
    pen.clearRect(0, 0, width, height);
    pen.fillStyle = getComputedStyle(this.#canvas).color;
    for (let x = 0; x < width; x += 4) {
      const first = Math.floor((x / width) * peaks.length);
      const bar = 2 + height * Math.max(0, ...peaks.slice(first, first + Math.ceil((4 / width) * peaks.length)));
      pen.globalAlpha = (x / width) * this.#seconds < this.#heard ? 1 : 0.3;
      pen.fillRect(x, (height - bar) / 2, 3, bar);
    }
  }
}
