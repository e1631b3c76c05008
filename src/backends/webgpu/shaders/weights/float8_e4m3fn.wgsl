// After the codes come the scales: a vector for each quad of outputs and group of inputs.
fn weight_block(outputs: u32, inputs: u32) -> mat4x4f {
  let words = weights_bits(outputs * params.input_quads + inputs);
  let groups = (params.input_quads + params.group_quads - 1u) / params.group_quads;
  let scale = weights_get(params.output_quads * params.input_quads + outputs * groups +
                          inputs / params.group_quads);
  return mat4x4f(column(words.x) * scale, column(words.y) * scale, column(words.z) * scale,
                 column(words.w) * scale);
}

fn column(word: u32) -> vec4f { return from_e4m3(split_codes(word, 8u)); }
