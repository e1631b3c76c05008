// The four bytes from any byte on. Those past the array's end are anything: WebGPU keeps a read
// inside its binding.
fn ${self}_word(byte: u32) -> u32 {
  let at = params.${self}_view.x % 4u + byte;
  let shift = at % 4u * 8u;
  let low = ${self}_get(at / 4u);
  if shift == 0u { return low; }
  return (low >> shift) | (${self}_get(at / 4u + 1u) << (32u - shift));
}
