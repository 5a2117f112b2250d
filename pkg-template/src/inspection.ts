/** What `model.inspect()` gives. The names of passes and the texts of steps are for people, and may change. */
export interface Inspection {
  /** What its GPU buffers hold now. */
  gpu_bytes: number;
  /** The wasm module's memory, which never shrinks. On the CPU it holds the weights. */
  wasm_bytes: number;
  /** Null for a model that embeds. */
  optimized: {
    /** In their order, each with the number of places that it changed. */
    passes: { name: string; fired: number }[];
    /** The steps in their order. Layers that are alike come once, with how many `times` they run. */
    graph: { times: number; steps: { title: string; detail: string }[] }[];
  } | null;
}
