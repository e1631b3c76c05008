// The twin of base/gate.hpp.

// exp() need not give infinity when it overflows. The select keeps a NaN, which min() may drop.
fn sigmoid(x: vec4f) -> vec4f {
  return 1.0 / (1.0 + exp(select(-x, vec4f(87.0), x < vec4f(-87.0))));
}

fn silu(x: vec4f) -> vec4f { return x * sigmoid(x); }

// One quad's part of the sums of key squares, query squares, products and value squares.
fn gate_terms(keys: vec4f, queries: vec4f, weights: vec4f, values: vec4f) -> vec4f {
  return vec4f(dot(keys, keys), dot(queries, queries), dot(keys * queries, weights),
               dot(values, values));
}

fn gate_of(sums: vec4f, width: f32, epsilon: f32) -> f32 {
  let product = sums.z / sqrt(sums.x / width + epsilon) / sqrt(sums.y / width + epsilon) /
                sqrt(width);
  let root = sqrt(select(abs(product), 1e-6, abs(product) < 1e-6));
  return select(sigmoid(vec4f(select(root, -root, product < 0.0))).x, 0.5, product == 0.0);
}

fn inverse_rms(squares: f32, width: f32, epsilon: f32) -> f32 {
  return 1.0 / sqrt(squares / width + epsilon);
}

fn norm_scale_of(gate: f32, sums: vec4f, width: f32, epsilon: f32) -> f32 {
  return gate / sqrt(gate * gate * (sums.w / width) + epsilon);
}
