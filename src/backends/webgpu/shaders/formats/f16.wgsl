fn row_quad(row: vec3u, i: u32) -> vec4f { return from_float16(half_codes(row.x + 2u * i)); }
