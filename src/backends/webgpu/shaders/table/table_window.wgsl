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

// The byte at which a row starts in each plane, and its number in the whole table.
struct Row {
  codes: u32,
  scales: u32,
  biases: u32,
  id: Int64,
}

struct Found {
  what: u32,
  row: Row,  // with READ
}

// One thread of each row `reports`.
fn find_row(r: u32, reports: bool) -> Found {
  let id = ids_int(r);
  if ids_given() && !is_below(subtract64(id, params.held_first), params.held_rows) {
    if params.is_first == 0u { return Found(SKIP, Row()); }
    if !faults_given() || narrow(id) == -1 || is_below(id, params.table_rows) {
      return Found(ZEROS, Row());
    }
    if reports { report64(ROW_RANGE, params.first_index + r, id, params.table_rows); }
    return Found(BAD, Row());
  }
  let place = select(id, Int64(params.first_index + r, 0u), params.gathered != 0u);
  let local = subtract64(place, params.window_first);
  let start = local.x * params.strides.xyz;
  return Found(select(SKIP, READ, is_below(local, Int64(params.window_rows, 0u))),
               Row(start.x, start.y, start.z, id));
}
