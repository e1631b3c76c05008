// The gather of whole rows. Rows are random, so the time is latency: a thread starts the reads of
// two quads before it uses either. Scales and zero points are bound from the window's first row.
#include onnx_ops/gather
#param scale_stride u32
#param zero_stride u32
#param block_shift u32

fn store_quad(r: u32, row: u32, i: u32, stream: u32) {
  var lanes = vec4u();
  if row != NONE {
    let local = row - params.first_slice;
    let block = i >> params.block_shift;
    let scale = decode(vec4u(scales_element(local * params.scale_stride + block)));
    lanes = dequantize(stream, vec4f(zero_point_at(local * params.zero_stride + block)), scale);
  }
  gathered_store(r * params.inner + i, params.inner - i, lanes);
}

fn work(item: u32) {
  let threads = (params.inner + 7u) / 8u;
  let r = item / threads;
  let row = row_at(r);
  if !takes(row) { return; }
  let start = slice_start(select(row, params.first_slice, row == NONE));
  let i = 4u * (item % threads + vec2u(0u, threads));
  let streams = vec2u(codes_at(start, i.x), codes_at(start, i.y));
  store_quad(r, row, i.x, streams.x);
  if i.y < params.inner { store_quad(r, row, i.y, streams.y); }
}
