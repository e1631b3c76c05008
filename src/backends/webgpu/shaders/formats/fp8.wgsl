fn row_quad(row: vec3u, i: u32) -> vec4f { return from_e4m3(packed_codes(row.x, 8u, i)); }
