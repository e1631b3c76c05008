// A kernel that reads a table runs once for each window of its rows. The first run also writes
// zeros for the rows that no window has.
#include lib/int64
#param strides vec4u
#param share_first vec2u
#param share_rows vec2u
#param window_first vec2u
#param window_rows u32
#param is_first u32

fn in_table_window(id: Int64) -> bool {
  return is_below(subtract64(id, params.window_first), Int64(params.window_rows, 0u));
}

fn writes_zeros(id: Int64) -> bool {
  return params.is_first != 0u && !is_below(subtract64(id, params.share_first), params.share_rows);
}

// The byte at which the row starts in each plane.
fn row_start(id: Int64) -> vec3u { return (id.x - params.window_first.x) * params.strides.xyz; }
