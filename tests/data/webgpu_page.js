// Compiles each of `variants`, hashes `hash`, and logs one line. The test defines both.

const PARAMS_BINDING = 8;

function layoutOf(device) {
  const entries = Array.from({ length: PARAMS_BINDING + 1 }, (_, binding) => ({
    binding,
    visibility: GPUShaderStage.COMPUTE,
    buffer: { type: binding < PARAMS_BINDING ? "storage" : "uniform" },
  }));
  return device.createPipelineLayout({
    bindGroupLayouts: [device.createBindGroupLayout({ entries })],
  });
}

// The browser checks a module whole. Only a kernel's last variant goes on to the driver.
async function compileAll(device) {
  const layout = layoutOf(device);
  const kernels = {};
  const problems = [];
  for (const variant of variants) {
    const module = device.createShaderModule({ code: variant.code });
    for (const { lineNum, message } of (await module.getCompilationInfo()).messages) {
      const line = variant.code.split("\n")[lineNum - 1];
      problems.push(`${variant.kernel} ${variant.choices}: ${message}: ${line}`);
    }
    kernels[variant.kernel] = { ...variant, module };
  }
  for (const kernel of problems.length ? [] : Object.values(kernels)) {
    const compute = { module: kernel.module };
    kernel.pipeline = await device.createComputePipelineAsync({ layout, compute });
  }
  return { kernels, problems };
}

function bufferOf(device, array, usage = GPUBufferUsage.STORAGE) {
  usage |= GPUBufferUsage.COPY_DST | GPUBufferUsage.COPY_SRC;
  const buffer = device.createBuffer({ size: array.byteLength, usage });
  device.queue.writeBuffer(buffer, 0, array);
  return buffer;
}

// `arrays` are buffers of int64, and `values` the params. One group is enough.
function run(device, kernel, arrays, values) {
  const params = new Uint32Array(128);
  const buffers = Array.from({ length: PARAMS_BINDING }, () => bufferOf(device, params));
  for (const [name, buffer] of Object.entries(arrays)) {
    buffers[kernel.bindings[name]] = buffer;
    params.set([0, 8], kernel.offsets[`${name}_view`] / 4);
  }
  for (const [name, value] of Object.entries(values)) params[kernel.offsets[name] / 4] = value;
  buffers.push(bufferOf(device, params, GPUBufferUsage.UNIFORM));
  const entries = buffers.map((buffer, binding) => ({ binding, resource: { buffer } }));
  const encoder = device.createCommandEncoder();
  const pass = encoder.beginComputePass();
  pass.setPipeline(kernel.pipeline);
  const layout = kernel.pipeline.getBindGroupLayout(0);
  pass.setBindGroup(0, device.createBindGroup({ layout, entries }));
  pass.dispatchWorkgroups(1);
  pass.end();
  device.queue.submit([encoder.finish()]);
}

async function hashIds(device, kernels) {
  const given = (name) => bufferOf(device, BigInt64Array.from(hash[name], BigInt));
  const [order, heads, tokens] = [hash.multipliers.length, hash.sizes.length, hash.ids.length];
  const constants = bufferOf(device, new BigInt64Array(1 + order + 3 * heads));
  const hash_ids = bufferOf(device, new BigInt64Array(tokens * heads));
  const inputs = ["multipliers", "sizes", "head_offsets", "eos"].map((name) => [name, given(name)]);
  run(device, kernels["onnx_ops/hash_setup"], { ...Object.fromEntries(inputs), constants }, {
    order,
    items: heads + 1,
  });
  run(device, kernels["onnx_ops/hash"], { constants, ids: given("ids"), hash_ids }, {
    order,
    heads_per_order: heads / (order - 1),
    reset_on_eos: 1,
    sequences: 1,
    dense_length: tokens,
    items: tokens * heads,
  });
  const usage = GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST;
  const result = device.createBuffer({ size: hash_ids.size, usage });
  const encoder = device.createCommandEncoder();
  encoder.copyBufferToBuffer(hash_ids, 0, result, 0, hash_ids.size);
  device.queue.submit([encoder.finish()]);
  await result.mapAsync(GPUMapMode.READ);
  return Array.from(new BigInt64Array(result.getMappedRange()), String);
}

async function main() {
  const device = await (await navigator.gpu.requestAdapter()).requestDevice();
  const { kernels, problems } = await compileAll(device);
  return { problems, ids: problems.length ? [] : await hashIds(device, kernels) };
}

main()
  .catch((error) => ({ problems: [String(error)] }))
  .then((result) => console.log(`RESULT ${encodeURIComponent(JSON.stringify(result))} END`));
