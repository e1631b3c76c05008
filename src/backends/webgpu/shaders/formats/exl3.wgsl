// Where the bias of a row's head begins among the constants' bytes.
fn head_bias(id: Int64) -> u32 {
  var heads = params.constant_bytes / (4u * params.width + 8u);
  let offsets = heads * params.width / 2u;
  var head = 0u;
  for (; heads > 1u; heads -= heads / 2u) {
    let at = 8u * (offsets + head + heads / 2u);
    let first = Int64(constants_word(at), constants_word(at + 4u));
    if is_negative(first) || !is_below(id, first) { head += heads / 2u; }
  }
  return 4u * head * params.width;
}

fn row_quad(row: Row, i: u32) -> vec4f {
  let bits = params.code_bits;
  let older = 15u / bits;
  var states = vec4u();
  for (var j = 0u; j < older + 4u; j++) {
    let bit = (params.width + i + j - older) % params.width * bits;
    let code = extractBits(codes_word(row.codes + 2u + bit / 8u), bit % 8u, bits);
    states = vec4u(states.yzw, ((states.w << bits) | code) & 0xFFFFu);
  }
  let product = states * 0x83DCD12Du;
  let pairs = (product & vec4u(0x00FF00FFu)) + ((product >> vec4u(8u)) & vec4u(0x00FF00FFu));
  let sum = (pairs + (pairs >> vec4u(16u))) & vec4u(0xFFFFu);
  // In steps of 2^-18. No product below is rounded, and none is subnormal.
  let exact = vec4f(vec4i(sum * 1774u) - 905216) * 0x1p-18f;
  let values = floats_of(drop_bits(bits_of(exact), 13u) << vec4u(13u));
  let at = head_bias(row.id) + 4u * i;
  let bias = vec4u(constants_word(at), constants_word(at + 4u), constants_word(at + 8u),
                   constants_word(at + 12u));
  return values * from_float16(vec4u(codes_word(row.codes) & 0xFFFFu)) + floats_of(bias);
}
