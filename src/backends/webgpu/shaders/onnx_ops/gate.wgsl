// EngramGate. A group for each stream of each token; the value's second read comes from cache.
#include lib/activations
#include lib/each_group
#include lib/gate
#include lib/group_sum
#option THREADS 16 128
const THREADS = ${THREADS}u;
#bind key ${ACCESS}
#bind query ${ACCESS}
#bind value ${ACCESS}
#bind key_scale ${ACCESS}
#bind query_scale ${ACCESS}
#bind conv_scale ${ACCESS}
#bind gated ${ACCESS}
#bind normed ${ACCESS}
#param streams u32
#param width u32
#param epsilon f32

fn work(item: u32, lane: u32) {
  let row = item * params.width;
  let value_row = item / params.streams * params.width;
  let scale_row = item % params.streams * params.width;
  var terms = vec4f();
  for (var d = 4u * lane; d < params.width; d += 4u * THREADS) {
    let count = params.width - d;
    let weights = decode(key_scale_load(scale_row + d, count)) *
                  decode(query_scale_load(scale_row + d, count));
    terms += gate_terms(decode(key_load(row + d, count)), decode(query_load(row + d, count)),
                        weights, decode(value_load(value_row + d, count)));
  }
  let sums = group_sum(lane, terms);
  let gate = gate_of(sums, f32(params.width), params.epsilon);
  let scale = norm_scale_of(gate, sums, f32(params.width), params.epsilon);
  for (var d = 4u * lane; d < params.width; d += 4u * THREADS) {
    let count = params.width - d;
    let x = decode(value_load(value_row + d, count));
    if normed_given() {
      let weights = decode(conv_scale_load(scale_row + d, count));
      normed_store(row + d, count, encode(scale * x * weights));
    }
    gated_store(row + d, count, encode(gate * x));
  }
}
