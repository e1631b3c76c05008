// The command's readers: token ids, .npy files and a tokenizer's vocabulary.
#include <cstdlib>
#include <stdexcept>

#include "formats/ids.hpp"
#include "formats/npy.hpp"
#include "formats/vocabulary.hpp"

namespace engram::cli {
namespace {

void expect_round_trip(const Array& array) {
  const Array again = parse_npy(npy_header(array) + array.bytes);
  if (again.dtype != array.dtype || again.shape != array.shape || again.bytes != array.bytes) {
    std::abort();
  }
}

/// A reader may refuse its input with a message. What it accepts must survive being saved.
void read_array(Array (*parse)(std::string), const std::string& contents) {
  Array array;
  try {
    array = parse(contents);
  } catch (const std::runtime_error&) {
    return;
  }
  expect_round_trip(array);
}

}  // namespace
}  // namespace engram::cli

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace engram::cli;
  const std::string contents(data, data + size);
  read_array(parse_ids, contents);
  read_array(parse_npy, contents);
  try {
    parse_vocabulary(contents);
  } catch (const std::runtime_error&) {
  }
  return 0;
}
