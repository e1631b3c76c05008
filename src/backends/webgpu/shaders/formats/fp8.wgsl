fn row_quad(row: Row, i: u32) -> vec4f { return from_e4m3(packed_codes(row.codes, 8u, i)); }
