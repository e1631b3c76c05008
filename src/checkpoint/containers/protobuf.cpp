#include "checkpoint/containers/protobuf.hpp"

#include <protozero/varint.hpp>

#include "base/error.hpp"
#include "base/portable.hpp"
#include "checkpoint/limits.hpp"

namespace engram::protobuf {

void Reader::refuse(const char* cause) const {
  bad_checkpoint("{}: this is not an ONNX file, or it is cut short ({} at byte {})",
                 window_.file().path(), cause, at_);
}

Span Reader::take(uint64_t count) {
  if (count > static_cast<uint64_t>(end_ - at_)) refuse("a field that is too long");
  const Span span{at_, static_cast<int64_t>(count)};
  at_ += span.bytes;
  return span;
}

bool Reader::next() {
  if (at_end()) return false;
  tag_ = get_int64();
  if (tag_ >> 3 == 0 || tag_ > UINT32_MAX) refuse("an invalid tag");
  return true;
}

int64_t Reader::get_int64() {
  const std::string_view text =
      window_.view(at_, std::min<int64_t>(protozero::max_varint_length, end_ - at_));
  const char* rest = text.data();
  try {
    const uint64_t value = protozero::decode_varint(&rest, rest + text.size());
    at_ += rest - text.data();
    return static_cast<int64_t>(value);
  } catch (const protozero::exception&) {
    refuse("an invalid varint");
  }
}

float Reader::get_float() {
  const Span span = take(sizeof(float));
  return load<float>(window_.view(span.offset, span.bytes).data());
}

Span Reader::get_span() { return take(get_int64()); }

std::string Reader::get_value_text() {
  const Span span = get_span();
  return std::string(window_.view(span.offset, std::min(span.bytes, limits::kTextBytes)));
}

std::string Reader::get_string() {
  const Span span = get_span();
  if (span.bytes > limits::kTextBytes) {
    bad_checkpoint("{}: the name at byte {} has {} bytes, more than the limit of {}",
                   window_.file().path(), span.offset, span.bytes, limits::kTextBytes);
  }
  return std::string(window_.view(span.offset, span.bytes));
}

void Reader::skip() {
  switch (tag_ & 7) {
    case 0: get_int64(); break;
    case 1: take(8); break;
    case 2: get_span(); break;
    case 5: take(4); break;
    default: refuse("an unknown wire type");
  }
}

}  // namespace engram::protobuf
