// The projection is stored in blocks of 4 outputs by 4 inputs, a column for each input, so that
// weight_block(outputs, inputs) times a quad of inputs is its part of a quad of outputs.
fn weight_block(outputs: u32, inputs: u32) -> mat4x4f {
  let at = (outputs * params.input_quads + inputs) * 4u;
  return mat4x4f(weights_get(at), weights_get(at + 1u), weights_get(at + 2u), weights_get(at + 3u));
}
