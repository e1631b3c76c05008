// Where a kernel that reads a table finds its rows. It runs once for each window of the view. The
// first run also checks the ids, and writes the rows that no window has.
#include lib/faults
#bind ids ints
#param strides vec4u
#param held_first vec2u
#param held_rows vec2u
#param table_rows vec2u
#param window_first vec2u
#param window_rows u32
#param is_first u32
#param gathered u32
#param first_index u32  // of this run's rows among the call's

// What this run does with a row.
const SKIP = 0u;
const READ = 1u;
const ZEROS = 2u;
const BAD = 3u;

struct Found {
  what: u32,
  start: vec3u,  // with READ: the byte at which the row starts in each plane
}

// One thread of each row `reports`.
fn find_row(r: u32, reports: bool) -> Found {
  var id = ids_int(r);
  if ids_given() && !is_below(subtract64(id, params.held_first), params.held_rows) {
    if params.is_first == 0u { return Found(SKIP, vec3u()); }
    if !faults_given() || narrow(id) == -1 || is_below(id, params.table_rows) {
      return Found(ZEROS, vec3u());
    }
    if reports { report64(ROW_RANGE, params.first_index + r, id, params.table_rows); }
    return Found(BAD, vec3u());
  }
  if params.gathered != 0u { id = Int64(params.first_index + r, 0u); }
  let local = subtract64(id, params.window_first);
  return Found(select(SKIP, READ, is_below(local, Int64(params.window_rows, 0u))),
               local.x * params.strides.xyz);
}
