// Makes each token's entry from its keys, its value and the hidden state. A group for each stream.
#include lib/activations
#include lib/each_group
#include lib/gate
#include lib/group_sum
#include mixer/entry
#include hash/plan
#option THREADS 16 128
const THREADS = ${THREADS}u;
#bind plan words
#bind projected vectors    // [tokens, streams + 1, quads]
#bind gate_weight vectors  // [streams, quads]
#bind hidden ${ACCESS}
#bind entries words
#bind entry_values aligned  // the same memory
#bind gates words
#param epsilon f32
#param conv_epsilon f32
#param norms_value u32

fn work(item: u32, lane: u32) {
  let local = item / params.streams;
  let token = params.first_entry + local;
  let stream = item % params.streams;
  let quads = (params.width + 3u) / 4u;
  let keys = local * (params.streams + 1u) * quads;
  let counts = is_live(sequence_of(token)) && id_of(token) != NONE && !is_skipped(token);
  var terms = vec4f();
  for (var quad = lane; quad < quads; quad += THREADS) {
    let d = 4u * quad;
    // A gate of zero would not cancel a NaN.
    let value = select(vec4u(), encode(projected_get(keys + params.streams * quads + quad)), counts);
    terms += gate_terms(projected_get(keys + stream * quads + quad),
                        decode(hidden_load(item * params.width + d, params.width - d)),
                        gate_weight_get(stream * quads + quad), decode(value));
    if stream == 0u { entry_values_store(value_start(token) / ELEMENT_BYTES + d, 4u, value); }
  }
  let sums = group_sum(lane, terms);
  if lane != 0u { return; }
  var gate = 0.0;
  var scale = 0.0;
  if counts {
    gate = gate_of(sums, f32(params.width), params.epsilon);
    scale = norm_scale_of(gate, sums, f32(params.width), params.conv_epsilon);
    if params.norms_value != 0u { scale = inverse_rms(sums.w, f32(params.width), params.epsilon); }
  }
  entries_set(scale_word(token, stream), bitcast<u32>(scale));
  entries_set(gate_word(token, stream), bitcast<u32>(gate));
  if gates_given() {
    gates_set(item, select(bitcast<u32>(gate), 0x7FFFFFFFu, has_failed(sequence_of(token))));
  }
}
