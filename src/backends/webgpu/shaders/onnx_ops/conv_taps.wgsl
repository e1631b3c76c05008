// Chunked and whole runs agree bit for bit, because history and input go through the same fma().
#include lib/gate
#include onnx_ops/conv
#bind weight floats
#bind bias floats
#bind result ${ACCESS}
#param first_row u32  // of the output's window
#param taps u32
#param dilation u32
#param activates u32

fn tap_position(position: u32, j: u32) -> i32 {
  return i32(position - (params.taps - 1u - j) * params.dilation);
}

fn finished(sums: vec4f) -> vec4u {
  return encode(select(sums, silu(sums), params.activates != 0u));
}
