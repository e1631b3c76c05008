fn row_quad(row: vec3u, i: u32) -> vec4f {
  return exact_product(from_e2m1(packed_codes(row.x, 4u, i)), group_scales(row, i));
}
