// Writes `present`, or with a capacity, state_update, as raw bits. Four channels have `entries`
// quads. If present is past, one thread takes all of those from old to new, so that each is read
// before it is written; if not, each has a thread, and neighbours touch neighbouring memory.
#include onnx_ops/conv
#include onnx_ops/captures
#bind samples floats
#bind present ${ACCESS}
#param window_inputs u32  // elements
#param channels_last u32
#param unseen u32  // the last tokens of each sequence, which an earlier state has not seen
#param entries u32
#param thread_entries u32  // 1 or `entries`

// A sample that another window of the input has, or that the first has written, stays as it is.
fn new_code(s: Span, i: u32, c: u32, before: u32) -> u32 {
  if params.unseen > 0u && params.unseen >= s.count { return 0u; }
  var position = i32(s.count - params.unseen + i - params.history);
  if params.capacity > 0u {
    if i >= captured_tokens(s) { return 0u; }
    position = i32(i);
  }
  if position < 0 {
    return select(before, past_code(s.index, position, c), params.first_input == 0u);
  }
  let at = select(s.begin * params.channels + c * s.count + u32(position),
                  (s.begin + u32(position)) * params.input_width + c, params.channels_last != 0u);
  if at - params.first_input >= params.window_inputs { return before; }
  return samples_element(at - params.first_input);
}

fn write_quad(s: Span, c: u32, entry: u32) {
  let channels = min(params.channels - c, 4u);
  var within = entry * params.channels + c;
  var count = channels;
  var i = vec4u(entry);
  var channel = LANES + c;
  if params.state_channels_last == 0u {
    if 4u * entry >= channels * params.entries { return; }
    within = c * params.entries + 4u * entry;
    count = channels * params.entries - 4u * entry;
    i = (LANES + 4u * entry) % params.entries;
    channel = (LANES + 4u * entry) / params.entries + c;
  }
  let at = (s.index - params.first_sequence) * params.channels * params.entries + within;
  var lanes = vec4u();
  if params.first_input != 0u { lanes = present_load(at, count); }
  present_store(at, count,
                vec4u(new_code(s, i.x, channel.x, lanes.x), new_code(s, i.y, channel.y, lanes.y),
                      new_code(s, i.z, channel.z, lanes.z), new_code(s, i.w, channel.w, lanes.w)));
}

fn work(item: u32) {
  let quads = (params.channels + 3u) / 4u;
  let parts = params.entries / params.thread_entries;
  let within = item % (quads * parts);
  let place = select(vec2u(within / parts, within % parts), vec2u(within % quads, within / quads),
                     params.state_channels_last != 0u);
  let s = span_at(params.first_sequence + item / (quads * parts));
  for (var k = 0u; k < params.thread_entries; k++) { write_quad(s, 4u * place.x, place.y + k); }
}
