// The output for [sequences, channels, length]. A thread takes four positions of a channel.
#include onnx_ops/conv_taps
#bind samples floats  // a tap's quad starts anywhere

fn sample_quad(row: u32, b: u32, position: i32, c: u32) -> vec4u {
  let start = row * params.dense_length;
  if position >= 0 { return samples_load(start + u32(position), 4u); }
  var lanes = vec4u();
  for (var lane = 0; lane < 4; lane++) {
    if position + lane >= 0 {
      lanes[lane] = samples_element(start + u32(position + lane));
    } else {
      lanes[lane] = past_code(b, position + lane, c);
    }
  }
  return lanes;
}

fn work(item: u32) {
  let quads = (params.dense_length + 3u) / 4u;
  let row = item / quads;
  let position = item % quads * 4u;
  let b = (params.first_row + row) / params.channels;
  let c = (params.first_row + row) % params.channels;
  if !in_window(b) { return; }
  var sums = vec4f();
  if bias_given() { sums = decode(vec4u(bias_element(c))); }
  for (var j = 0u; j < params.taps; j++) {
    let tap = decode(vec4u(weight_element(c * params.taps + j)));
    sums = fma(tap, decode(sample_quad(row, b, tap_position(position, j), c)), sums);
  }
  result_store(row * params.dense_length + position, params.dense_length - position,
               finished(sums));
}
