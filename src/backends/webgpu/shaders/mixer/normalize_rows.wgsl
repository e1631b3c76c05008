// The norm of each row by itself, before the projection. A group for each row.
#include lib/activations
#include lib/each_group
#include lib/gate
#include lib/group_sum
#option THREADS 16 128
const THREADS = ${THREADS}u;
#bind rows ${ACCESS}
#bind weight vectors  // [heads, quads]
#bind out ${ACCESS}   // may be rows
#param heads u32
#param width u32
#param epsilon f32

fn row_quad(row: u32, i: u32) -> vec4f {
  return decode(rows_load(row * params.width + i, params.width - i));
}

fn work(row: u32, lane: u32) {
  let quads = (params.width + 3u) / 4u;
  var squares = vec4f();
  for (var quad = lane; quad < quads; quad += THREADS) {
    let x = row_quad(row, 4u * quad);
    squares += x * x;
  }
  let sum = dot(group_sum(lane, squares), vec4f(1.0));
  let scale = inverse_rms(sum, f32(params.width), params.epsilon);
  for (var quad = lane; quad < quads; quad += THREADS) {
    let i = 4u * quad;
    let x = row_quad(row, i) * scale * weight_get(row % params.heads * quads + quad);
    out_store(row * params.width + i, params.width - i, encode(x));
  }
}
