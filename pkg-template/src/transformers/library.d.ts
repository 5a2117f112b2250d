// What is used of the optional peer, which is too large to install for its types.

declare module '@huggingface/transformers' {
  export const env: { backends: { onnx: { wasm?: object } } };
  export const BertModel: { from_pretrained(name: string, options: object): Promise<unknown> };
}
