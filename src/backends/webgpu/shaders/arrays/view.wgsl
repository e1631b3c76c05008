// Every binding is writable, since WebGPU refuses a buffer that is bound both ways, and a caller's
// inputs and outputs may share one. A binding starts at an aligned offset and is never empty, so
// the view says where the array starts in it, in bytes, and its element's size: 0 if it is absent.
#param ${self}_view vec2u
fn ${self}_given() -> bool { return params.${self}_view.y != 0u; }
