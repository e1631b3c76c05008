// What the two kernels of the projection share. One dispatch has a part of the weights.
#include lib/activations
#option WEIGHTS float32 float16 bfloat16 float8_e4m3fn
#include weights/${WEIGHTS}
#bind rows ${ACCESS}      // [tokens, inputs]
#bind weights vectors
#bind bias vectors        // [all_quads]
#bind projected vectors   // [tokens, all_quads]
#param tokens u32
#param inputs u32
#param input_quads u32
#param group_quads u32    // of inputs that share a scale
#param first_quad u32     // of this part's outputs
#param output_quads u32
#param all_quads u32

// A column for each of four tokens. Past the last token it repeats that one.
fn input_block(first: u32, quad: u32) -> mat4x4f {
  let at = min(LANES + first, vec4u(params.tokens - 1u)) * params.inputs + 4u * quad;
  let count = params.inputs - 4u * quad;
  return mat4x4f(decode(rows_load(at.x, count)), decode(rows_load(at.y, count)),
                 decode(rows_load(at.z, count)), decode(rows_load(at.w, count)));
}

fn store_outputs(token: u32, quad: u32, sums: vec4f) {
  if token >= params.tokens || quad >= params.output_quads { return; }
  let at = params.first_quad + quad;
  projected_set(token * params.all_quads + at, sums + bias_get(at));
}
