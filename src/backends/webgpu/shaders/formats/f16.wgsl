fn row_quad(row: Row, i: u32) -> vec4f { return from_float16(half_codes(row.codes + 2u * i)); }
