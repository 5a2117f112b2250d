// Posts what it hears, in blocks. It posts silence when it hears nothing, so that its reader sees the stream end.

declare class AudioWorkletProcessor {
  readonly port: MessagePort;
}
declare function registerProcessor(name: string, kind: typeof AudioWorkletProcessor): void;

const [BLOCK, QUANTUM] = [4096, 128];

registerProcessor(
  'lanecast',
  class extends AudioWorkletProcessor {
    #block = new Float32Array(BLOCK);
    #filled = 0;

    process([input]: Float32Array[][]): boolean {
      this.#block.set(input?.[0] ?? [], this.#filled);
      this.#filled += QUANTUM;
      if (this.#filled === BLOCK) {
        this.port.postMessage(this.#block);
        [this.#block, this.#filled] = [new Float32Array(BLOCK), 0];
      }
      return true;
    }
  },
);
