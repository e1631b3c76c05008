fn row_quad(row: Row, i: u32) -> vec4f {
  return exact_product(from_e2m1(packed_codes(row.codes, 4u, i)), group_scales(row, i));
}
