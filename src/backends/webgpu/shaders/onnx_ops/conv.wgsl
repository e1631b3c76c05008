// What the convolution's kernels share. Each runs once for each window of the input and of the
// sequences' states. Indices into the whole input are taken modulo 2^32.
#include lib/activations
#include lib/each_thread
#include onnx_ops/spans
#bind past floats
#param channels u32
#param input_width u32  // with channels last
#param history u32
#param state_channels_last u32
#param first_input u32  // element
#param first_sequence u32
#param window_sequences u32

fn in_window(b: u32) -> bool { return b - params.first_sequence < params.window_sequences; }

fn state_index(b: u32, i: u32, c: u32) -> u32 {
  let within = select(c * params.history + i, i * params.channels + c,
                      params.state_channels_last != 0u);
  return (b - params.first_sequence) * params.channels * params.history + within;
}

// At a position from -history to -1.
fn past_code(b: u32, position: i32, c: u32) -> u32 {
  if !past_given() { return 0u; }
  return past_element(state_index(b, params.history + u32(position), c));
}
