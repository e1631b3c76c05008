// Protobuf's wire format, read from a file. Libraries want the whole message in memory, and most of
// an ONNX file can be weights that are not needed.
#pragma once

#include "checkpoint/containers/file_window.hpp"

namespace engram::protobuf {

// A field's number with its wire type. A field of another wire type is skipped like an unknown one.
constexpr uint64_t integer(uint64_t number) { return number << 3; }
constexpr uint64_t bytes(uint64_t number) { return (number << 3) | 2; }
constexpr uint64_t single(uint64_t number) { return (number << 3) | 5; }

/// Where a field's contents are in the file.
struct Span {
  int64_t offset = 0;
  int64_t bytes = 0;
};

/// Walks through a message, or through a packed list. After next(), call skip() or the one getter
/// that suits the field. Throws ENGRAM_ERROR_CHECKPOINT for anything that leaves the message.
class Reader {
 public:
  Reader(FileWindow& window, Span span)
      : window_(window), at_(span.offset), end_(span.offset + span.bytes) {}

  bool at_end() const { return at_ == end_; }

  /// False at the end.
  bool next();
  uint64_t tag_and_type() const { return tag_; }

  int64_t get_int64();
  int32_t get_int32() { return static_cast<int32_t>(get_int64()); }
  float get_float();
  Span get_span();
  Reader get_message() { return {window_, get_span()}; }
  /// No more than its first limits::kTextBytes.
  std::string get_value_text();
  /// Throws for one that is longer than that.
  std::string get_string();
  void skip();

 private:
  Span take(uint64_t count);
  [[noreturn]] void refuse(const char* cause) const;

  FileWindow& window_;
  int64_t at_;
  int64_t end_;
  uint64_t tag_ = 0;
};

}  // namespace engram::protobuf
