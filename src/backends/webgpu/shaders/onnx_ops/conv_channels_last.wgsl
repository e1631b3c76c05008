// The output for [tokens, channels]. A thread takes four channels of a token.
#include onnx_ops/conv_taps
#bind samples ${ACCESS}

fn sample_quad(s: Span, position: i32, c: u32) -> vec4u {
  if position >= 0 {
    let at = (s.begin + u32(position)) * params.input_width + c - params.first_input;
    return samples_load(at, params.channels - c);
  }
  return vec4u(past_code(s.index, position, c), past_code(s.index, position, c + 1u),
               past_code(s.index, position, c + 2u), past_code(s.index, position, c + 3u));
}

// A column for each of four taps from j on. A channel's taps lie together, so they are read so.
fn tap_block(c: u32, j: u32) -> mat4x4f {
  let at = (LANES + c) * params.taps + j;
  return transpose(mat4x4f(decode(weight_load(at.x, 4u)), decode(weight_load(at.y, 4u)),
                           decode(weight_load(at.z, 4u)), decode(weight_load(at.w, 4u))));
}

fn work(item: u32) {
  let quads = (params.channels + 3u) / 4u;
  let row = item / quads;
  let c = item % quads * 4u;
  let count = params.channels - c;
  if is_void() {
    result_store(row * params.channels + c, count, NAN_LANES);
    return;
  }
  let s = span_holding(params.first_row + row);
  if !in_window(s.index) { return; }
  var sums = vec4f();
  if bias_given() { sums = decode(bias_load(c, count)); }
  for (var j = 0u; j < params.taps; j += 4u) {
    let block = tap_block(c, j);
    for (var k = 0u; k < 4u; k++) {
      if j + k >= params.taps { break; }
      let position = tap_position(params.first_row + row - s.begin, j + k);
      sums = fma(block[k], decode(sample_quad(s, position, c)), sums);
    }
  }
  result_store(row * params.channels + c, count, finished(sums));
}
