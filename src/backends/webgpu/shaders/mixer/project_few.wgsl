// The projection of few tokens, whose time is that of reading the weights. A group takes four
// outputs of four tokens, and divides the inputs among its lanes so that many reads are in flight.
#include mixer/projection
#include lib/each_group
#include lib/group_sum
#option THREADS 16 64
const THREADS = ${THREADS}u;

fn work(item: u32, lane: u32) {
  // Groups that run together have the same weights, which then come from memory once.
  let token_quads = (params.tokens + 3u) / 4u;
  let first = item % token_quads * 4u;
  let outputs = item / token_quads;
  var sums = mat4x4f();
  for (var quad = lane; quad < params.input_quads; quad += THREADS) {
    sums += weight_block(outputs, quad) * input_block(first, quad);
  }
  for (var i = 0u; i < min(params.tokens - first, 4u); i++) {
    let total = group_sum(lane, sums[i]);
    if lane == 0u { store_outputs(first + i, outputs, total); }
  }
}
