// Copies rows as they are stored, with their planes side by side. A thread takes a word of a plane.
#include lib/each_thread
#include table/table_window
#bind codes bytes
#bind scales bytes
#bind biases bytes
#bind rows writable_bytes
#param plane_bytes vec4u
#param bad_word u32

fn work(item: u32) {
  let sizes = params.plane_bytes;
  let words = (sizes + 3u) / 4u;
  let r = item / (words.x + words.y + words.z);
  var i = item % (words.x + words.y + words.z);
  let found = find_row(r, i == 0u);
  if found.what == SKIP { return; }
  var plane = 0u;
  var to = r * (sizes.x + sizes.y + sizes.z);
  for (; i >= words[plane]; plane++) {
    i -= words[plane];
    to += sizes[plane];
  }
  var word = select(0u, params.bad_word, found.what == BAD);
  if found.what == READ {
    let at = vec3u(found.row.codes, found.row.scales, found.row.biases) + 4u * i;
    word = vec3u(codes_word(at.x), scales_word(at.y), biases_word(at.z))[plane];
  }
  rows_put(to + 4u * i, word, min(sizes[plane] - 4u * i, 4u));
}
