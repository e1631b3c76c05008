// Dequantizes rows straight from their stored bytes, a quad to a thread. It runs once for each
// window of the table; the first run also checks the ids, and zeroes the rows that no window has.
#include lib/activations
#include lib/each_thread
#include layer/faults
#include formats/planes
#option FORMAT f32 f16 bf16 fp8 fp8_blocks fp4_blocks affine
#option FORMAT q4_0 q4_1 q5_0 q5_1 q8_0 iq4_nl mxfp4
#include formats/${FORMAT}
#bind ids ints
#bind rows ${ACCESS}
#param strides vec4u
#param table_rows vec2u
#param share_first vec2u
#param share_rows vec2u
#param window_first vec2u
#param window_rows u32
#param is_first u32
#param gathered u32
#param first_index u32  // of this run's rows among the call's
#param width u32
#param tensor_scale u32  // float32 bits

fn work(item: u32) {
  let quads = (params.width + 3u) / 4u;
  let r = item / quads;
  let i = item % quads * 4u;
  var id = ids_int(r);
  if ids_given() && params.is_first != 0u && i == 0u && narrow(id) != -1 &&
     !is_below(id, params.table_rows) {
    report64(ROW_RANGE, params.first_index + r, id, params.table_rows);
  }
  if params.gathered != 0u { id = Int64(params.first_index + r, 0u); }
  let local = subtract64(id, params.window_first);
  var x = vec4f();
  if is_below(local, Int64(params.window_rows, 0u)) {
    x = row_quad(local.x * params.strides.xyz, i);
    if params.tensor_scale != 0x3F800000u {
      x = exact_product(x, floats_of(vec4u(params.tensor_scale)));
    }
  } else if params.is_first == 0u ||
            is_below(subtract64(id, params.share_first), params.share_rows) {
    return;
  }
  rows_store(r * params.width + i, params.width - i, encode(x));
}
