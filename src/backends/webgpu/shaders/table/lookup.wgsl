// Dequantizes rows straight from their stored bytes, a quad to a thread.
#include lib/activations
#include lib/each_thread
#include table/table_window
#include table/planes
#include table/overlay
#option FORMAT formats/*
#include formats/${FORMAT}
#bind rows ${ACCESS}
#param width u32
#param tensor_scale u32  // float32 bits

fn work(item: u32) {
  let quads = (params.width + 3u) / 4u;
  let r = item / quads;
  let i = item % quads * 4u;
  let found = find_row(r, i == 0u);
  if found.what == SKIP { return; }
  var x = vec4f();
  if found.what == READ {
    x = row_quad(found.row, i);
    if params.tensor_scale != 0x3F800000u {
      x = exact_product(x, floats_of(vec4u(params.tensor_scale)));
    }
    x = with_overlay(x, found.row.id, i, params.width);
  }
  rows_store(r * params.width + i, params.width - i, select(encode(x), NAN_LANES, found.what == BAD));
}
