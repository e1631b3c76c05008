// A token's entry is the convolution's input in its rank-one form: a norm scale and a gate for each
// stream, and then the value in the layer's dtype. Scales and value are the bytes that a slot gets.
// In a layer that normalizes its value, the scale is that norm's.
#param streams u32
#param width u32
#param first_entry u32  // the token whose entry is the first that is bound
#param entry_bytes u32
#param entry_value_at u32

fn entry_start(token: u32) -> u32 { return (token - params.first_entry) * params.entry_bytes; }
fn scale_word(token: u32, stream: u32) -> u32 { return entry_start(token) / 4u + stream; }
fn gate_word(token: u32, stream: u32) -> u32 { return scale_word(token, stream) + params.streams; }
fn value_start(token: u32) -> u32 { return entry_start(token) + params.entry_value_at; }
