fn row_quad(row: Row, i: u32) -> vec4f {
  return exact_product(signed_bytes(packed_codes(row.codes, 8u, i)), group_scales(row, i));
}
