fn row_quad(row: Row, i: u32) -> vec4f {
  let levels = vec4f(packed_codes(row.codes, params.code_bits, i));
  let scale = group_scales(row, i);
  let bias = group_biases(row, i);
  // A code times a 16-bit scale needs no rounding, so the sum is rounded once either way.
  if params.scale_type != FLOAT32 && min(least_exponent(scale), least_exponent(bias)) > 32u {
    return levels * scale + bias;
  }
  return exact_fma(levels, scale, bias);
}
