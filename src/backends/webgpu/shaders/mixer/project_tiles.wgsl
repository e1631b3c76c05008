// The projection of many tokens, whose time is that of the arithmetic. A group takes 128 outputs
// of 128 tokens, and each lane 8 by 8 of them, so that 4 reads of the tiles feed 64 products.
#include mixer/projection
#include lib/each_group
const THREADS = 256u;

// 16 inputs by 32 quads of outputs, then of tokens: all the 16 KiB that every device offers.
var<workgroup> tiles: array<vec4f, 1024>;
const TOKEN_TILE = 512u;

// Half the lanes bring weights and half inputs, a block each, with a column for each input.
fn fetch(lane: u32, outputs: u32, tokens: u32, first_quad: u32) -> mat4x4f {
  let quad = first_quad + lane / 32u % 4u;
  if quad >= params.input_quads { return mat4x4f(); }
  if lane < 128u { return weight_block(min(outputs + lane % 32u, params.output_quads - 1u), quad); }
  return transpose(input_block(tokens + lane % 32u * 4u, quad));
}

fn accumulate(sums: mat4x4f, w: vec4f, x: vec4f) -> mat4x4f {
  return mat4x4f(fma(w, x.xxxx, sums[0]), fma(w, x.yyyy, sums[1]), fma(w, x.zzzz, sums[2]),
                 fma(w, x.wwww, sums[3]));
}

fn store_block(token: u32, quad: u32, sums: mat4x4f) {
  store_outputs(token, quad, sums[0]);
  store_outputs(token + 1u, quad, sums[1]);
  store_outputs(token + 2u, quad, sums[2]);
  store_outputs(token + 3u, quad, sums[3]);
}

fn work(item: u32, lane: u32) {
  let token_tiles = (params.tokens + 127u) / 128u;
  let tokens = item % token_tiles * 128u;
  let outputs = item / token_tiles * 32u;
  let across = lane % 16u;
  let down = lane / 16u;
  var sums00 = mat4x4f();
  var sums01 = mat4x4f();
  var sums10 = mat4x4f();
  var sums11 = mat4x4f();
  var next = fetch(lane, outputs, tokens, 0u);
  for (var quad = 0u; quad < params.input_quads; quad += 4u) {
    let at = lane / 32u * 128u + lane % 32u;
    tiles[at] = next[0];
    tiles[at + 32u] = next[1];
    tiles[at + 64u] = next[2];
    tiles[at + 96u] = next[3];
    workgroupBarrier();
    next = fetch(lane, outputs, tokens, quad + 4u);  // in flight during the products
    for (var k = 0u; k < TOKEN_TILE; k += 32u) {
      let w0 = tiles[k + across];
      let w1 = tiles[k + across + 16u];
      let x0 = tiles[TOKEN_TILE + k + down];
      let x1 = tiles[TOKEN_TILE + k + down + 16u];
      sums00 = accumulate(sums00, w0, x0);
      sums01 = accumulate(sums01, w1, x0);
      sums10 = accumulate(sums10, w0, x1);
      sums11 = accumulate(sums11, w1, x1);
    }
    workgroupBarrier();
  }
  let token = tokens + 4u * down;
  store_block(token, outputs + across, sums00);
  store_block(token, outputs + across + 16u, sums01);
  store_block(token + 64u, outputs + across, sums10);
  store_block(token + 64u, outputs + across + 16u, sums11);
}
