// What every fresh project runs. It uses all three wasm modules.
import { load } from 'lanecast';
import { InferenceSession, Tensor } from 'lanecast/onnx';

export async function answer({ model: name, graph, schema, options }) {
  const model = await load(name, { kvCache: 'f32', ...options });
  const request = { messages: [{ role: 'user', content: 'hi' }], temperature: 0, max_tokens: 12 };
  let text = '';
  for await (const { choices } of await model.chat.completions.create({ ...request, stream: true })) {
    text += choices[0].delta.content ?? '';
  }
  const response_format = { type: 'json_schema', json_schema: { schema } };
  const json = (await model.chat.completions.create({ ...request, response_format })).choices[0].message.content;
  await model.dispose();
  const { y } = await (await InferenceSession.create(graph)).run({ x: new Tensor('float32', [-1, 2]) });
  return { text, json, y: [...y.data], backend: model.device.backend };
}
