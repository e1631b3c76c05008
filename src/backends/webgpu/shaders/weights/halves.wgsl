fn weight_block(outputs: u32, inputs: u32) -> mat4x4f {
  let at = (outputs * params.input_quads + inputs) * 2u;
  let low = weights_bits(at);
  let high = weights_bits(at + 1u);
  return mat4x4f(column(low.xy), column(low.zw), column(high.xy), column(high.zw));
}
