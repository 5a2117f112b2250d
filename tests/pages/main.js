// Written for onnxruntime-web. The test runs it as it is, and again with only the next line changed.
import * as ort from 'onnxruntime-web/webgpu';

ort.env.wasm.numThreads = 1;
ort.env.logLevel = 'error';

const report = {};
const wave = (count, step) => Float32Array.from({ length: count }, (_, index) => Math.sin(index * step));
const describe = (tensor, data = tensor.data) => ({
  kind: [tensor.type, tensor.dims, tensor.size, tensor.location, data.constructor.name],
  values: Array.from(data, Number),
});
const describeAll = (outputs) => Object.entries(outputs).map(([name, tensor]) => [name, describe(tensor)]);
const fails = (work) =>
  new Promise((resolve) => resolve(work())).then(() => false).catch((error) => error instanceof Error);

const options = { executionProviders: ['webgpu'], externalData: [{ path: 'weights.bin', data: 'elsewhere.bin' }] };
const session = await ort.InferenceSession.create('classifier.onnx', options);
const { inputNames, outputNames, inputMetadata, outputMetadata } = session;
report.ports = { inputNames, outputNames, inputMetadata, outputMetadata };

const feeds = (batch) => ({
  image: new ort.Tensor('float32', wave(batch * 3 * 8 * 8, 0.7), [batch, 3, 8, 8]),
  hint: new ort.Tensor('int64', [4n, 1n, 2n].slice(0, batch)),
});
report.all = describeAll(await session.run(feeds(2)));
report.listed = describeAll(await session.run(feeds(3), ['label']));
report.named = describeAll(await session.run(feeds(1), { confident: null }, { logSeverityLevel: 3 }));
report.withRunOptions = Object.keys(await session.run(feeds(1), { tag: 'x' }));

report.refusals = [
  await fails(() => session.run({ image: feeds(1).image })),
  await fails(() => session.run({ ...feeds(1), hint: new ort.Tensor('float32', [1]) })),
  await fails(() => session.run({ ...feeds(1), unused: feeds(1).hint })),
  await fails(() => session.run(feeds(1), ['nothing'])),
  await fails(() => new ort.Tensor('float32', [1, 2, 3], [2, 2])),
  await fails(() => new ort.Tensor('int32', new Float32Array(1))),
];
report.afterRefusals = describeAll(await session.run(feeds(1)));
await session.release();
report.released = await fails(() => session.run(feeds(1)));

// From bytes, with a fixed batch, and with tensors that stay on the GPU.
const [model, data] = await Promise.all(
  ['classifier.onnx', 'elsewhere.bin'].map(async (url) => (await fetch(url)).bytes()),
);
const resident = await ort.InferenceSession.create(model, {
  executionProviders: ['webgpu'],
  externalData: [{ path: 'weights.bin', data }],
  freeDimensionOverrides: { batch: 2 },
  preferredOutputLocation: { scores: 'gpu-buffer' },
});
report.fixedShape = resident.inputMetadata[0].shape;
const device = await ort.env.webgpu.device;
const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
const buffer = device.createBuffer({ size: 2 * 3 * 8 * 8 * 4, usage });
device.queue.writeBuffer(buffer, 0, wave(2 * 3 * 8 * 8, 0.3));
const image = ort.Tensor.fromGpuBuffer(buffer, { dataType: 'float32', dims: [2, 3, 8, 8] });
const { scores, label } = await resident.run({ ...feeds(2), image });
report.onGpu = [image.location, scores.location, scores.gpuBuffer instanceof GPUBuffer, await fails(() => scores.data)];
report.downloaded = [describe(scores, await scores.getData()), describe(label)];
scores.dispose();
report.disposed = [scores.location, await fails(() => scores.getData())];
await resident.release();

report.tensors = [
  new ort.Tensor([true, false]),
  new ort.Tensor(new Uint8ClampedArray([1, 2]), [1, 2]),
  new ort.Tensor('uint64', [7]),
  new ort.Tensor('float16', new Uint16Array([0x3c00]), []),
  new ort.Tensor('int16', [1, -2, 3, 4]).reshape([2, 2]),
].map((tensor) => describe(tensor));

document.querySelector('output').textContent = JSON.stringify(report);
