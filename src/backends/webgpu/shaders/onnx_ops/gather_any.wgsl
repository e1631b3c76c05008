// The gather for any axes and any broadcast of the scales. A quad to a thread.
#include onnx_ops/gather
#param axes array<vec4u,8>     // divisor, size, shift, and whether it divides the slice's number
#param strides array<vec4u,8>  // of the scales and of the zero points
#param rank u32
#param count u32
#param first_output u32  // slice

fn work(item: u32) {
  let quads = (params.inner + 3u) / 4u;
  let r = item / quads;
  let i = item % quads * 4u;
  let whole = params.first_output + r;
  let row = row_at(whole % params.count);
  let slice = select(whole / params.count * params.rows + row, NONE, row == NONE);
  if !takes(slice) { return; }
  var lanes = vec4u();
  if slice != NONE {
    var s = vec4u();
    var z = vec4u();
    for (var k = 0u; k < params.rank; k++) {
      let axis = params.axes[k];
      let flat_index = select(LANES + i, vec4u(slice), axis.w != 0u);
      let block = (flat_index / axis.x % axis.y) >> vec4u(axis.z);
      s += block * params.strides[k].x;
      z += block * params.strides[k].y;
    }
    let scale = decode(
        vec4u(scales_element(s.x), scales_element(s.y), scales_element(s.z), scales_element(s.w)));
    let zeros =
        vec4f(zero_point_at(z.x), zero_point_at(z.y), zero_point_at(z.z), zero_point_at(z.w));
    lanes = dequantize(codes_at(slice_start(slice), i), zeros, scale);
  }
  gathered_store(r * params.inner + i, params.inner - i, lanes);
}
