// Dequantizes rows straight from their stored bytes, a quad to a thread. The first run also
// checks the ids.
#include lib/activations
#include lib/each_thread
#include lib/faults
#include table/table_window
#include formats/planes
#option FORMAT f32 f16 bf16 fp8 fp8_blocks fp4_blocks affine
#option FORMAT q4_0 q4_1 q5_0 q5_1 q8_0 iq4_nl mxfp4
#include formats/${FORMAT}
#bind ids ints
#bind rows ${ACCESS}
#param table_rows vec2u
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
  var x = vec4f();
  if in_table_window(id) {
    x = row_quad(row_start(id), i);
    if params.tensor_scale != 0x3F800000u {
      x = exact_product(x, floats_of(vec4u(params.tensor_scale)));
    }
  } else if !writes_zeros(id) {
    return;
  }
  rows_store(r * params.width + i, params.width - i, encode(x));
}
