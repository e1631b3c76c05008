// Cuts an input into a checkpoint's files and opens them. Anything but a refusal, or a layer whose
// bytes are all there, is a finding.
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/error.hpp"
#include "base/function_ref.hpp"
#include "checkpoint/checkpoint.hpp"
#include "formats/read_plane.hpp"

extern const char* const kFuzzedFiles;  // names, with spaces between them

namespace {

using namespace engram;

constexpr std::string_view kSeparator = "\n--next file--\n";

struct Folder {
  std::filesystem::path path =
      std::filesystem::temp_directory_path() / fmt::format("engram-fuzz-{}", getpid());

  Folder() { std::filesystem::create_directory(path); }
  ~Folder() { std::filesystem::remove_all(path); }

  /// A file without contents is left out.
  void fill(std::string_view input) const {
    std::istringstream names(kFuzzedFiles);
    for (std::string name; names >> name;) {
      const std::string_view contents = input.substr(0, input.find(kSeparator));
      input.remove_prefix(std::min(input.size(), contents.size() + kSeparator.size()));
      std::filesystem::remove(path / name);
      if (!contents.empty()) std::ofstream(path / name, std::ios::binary) << contents;
    }
  }
};

void check_row(const StoredMatrix& matrix, int64_t index) {
  std::vector<float> values(matrix.format.width);
  decode_rows(matrix, index, 1, DType::kF32, values.data());
}

void check_matrix(const StoredMatrix& stored) {
  StoredMatrix matrix;
  try {
    matrix = in_memory(stored);
  } catch (const Error&) {
    std::abort();  // rows that leave their file are a finding, not a refusal
  }
  for (int64_t first = 0; first < matrix.rows; first += matrix.locate(first).rows_left) {
    check_row(matrix, first);
    check_row(matrix, first + matrix.locate(first).rows_left - 1);
  }
}

void unless_refused(FunctionRef<void()> read) {
  try {
    read();
  } catch (const Error& error) {
    if (error.status() != ENGRAM_ERROR_CHECKPOINT && error.status() != ENGRAM_ERROR_VALUE) throw;
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Folder folder;
  folder.fill({reinterpret_cast<const char*>(data), size});
  // Seeds with several layers have the layer 1 among them.
  for (const std::optional<int32_t> number : {std::optional<int32_t>(), std::optional(1)}) {
    const CheckpointSource source{folder.path, number};
    unless_refused([&] {
      const LayerDescription layer = read_checkpoint(source);
      check_matrix(layer.table);
      for (const StoredMatrix& part : layer.mixer.projection) check_matrix(part);
    });
    unless_refused([&] { read_hash(source); });
    unless_refused([&] { check_matrix(read_table(source).matrix); });
  }
  // The seeds' tables. Most inputs have one of these names, so the others reach the suggestions.
  for (const char* name : {"model.layers.1.ple.ple_embedding.ngram_embedding", "table",
                           "per_layer_token_embd.weight"}) {
    unless_refused([&] { check_matrix(read_table({.path = folder.path, .tensor = name}).matrix); });
  }
  return 0;
}
