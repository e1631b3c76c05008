// Copies between any strides, a unit of 1 to 4 bytes to a thread. Without a source it writes zeros.
#include lib/each_thread
#bind source bytes
#bind destination writable_bytes
#param axes array<vec4u,17>  // innermost first: size, and the source's and destination's strides
#param rank u32
#param starts vec2u  // where element 0 lies, since a stride may be negative
#param unit u32

fn work(item: u32) {
  var at = params.starts;
  var rest = item;
  for (var i = 0u; i < params.rank; i++) {
    let axis = params.axes[i];
    at += rest % axis.x * axis.yz;
    rest /= axis.x;
  }
  destination_put(at.y, select(0u, source_word(at.x), source_given()), params.unit);
}
