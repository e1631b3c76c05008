// Cuts an input into a checkpoint's files and opens them. Anything but a refusal, or a layer whose
// bytes are all there, is a finding.
//
// Each reader parses all headers anew, so an input goes to only one. Its first byte says which, and
// its second which layer or tensor is asked for.
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/error.hpp"
#include "checkpoint/checkpoint.hpp"
#include "formats/read_plane.hpp"

extern const char* const kFuzzedFiles;  // names, with spaces between them

namespace {

using namespace engram;

constexpr std::string_view kSeparator = "\n--next file--\n";
constexpr std::string_view kEndOfHeader = "\n--data--\n";

/// A safetensors file may have a mark after its header in place of the length before it. A mutation
/// that makes the header longer or shorter then still gets past the JSON parser.
void write_file(const std::filesystem::path& path, std::string_view contents) {
  std::ofstream file(path, std::ios::binary);
  if (const uint64_t length = contents.find(kEndOfHeader); length != std::string_view::npos) {
    file.write(reinterpret_cast<const char*>(&length), sizeof length) << contents.substr(0, length);
    contents.remove_prefix(length + kEndOfHeader.size());
  }
  file << contents;
}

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
      if (!contents.empty()) write_file(path / name, contents);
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

/// seeds.py has these in the same order.
enum class Reader : uint8_t { kLayer, kHash, kTable, kInspect, kNamed, kCount };

// The seeds' tables. Most inputs have one of these names, so the others reach the suggestions.
constexpr std::array kNames = {"model.layers.1.ple.ple_embedding.ngram_embedding", "table",
                               "per_layer_token_embd.weight"};

void read(const std::string& path, Reader reader, uint8_t which) {
  // Seeds with several layers have the layer 1 among them.
  const CheckpointSource source{path, which % 2 == 0 ? std::nullopt : std::optional(1)};
  if (reader == Reader::kLayer) {
    const LayerDescription layer = read_checkpoint(source);
    check_matrix(layer.table);
    for (const StoredMatrix& part : layer.mixer.projection) check_matrix(part);
  } else if (reader == Reader::kHash) {
    read_hash(source);
  } else if (reader == Reader::kTable) {
    check_matrix(read_table(source).matrix);
  } else if (reader == Reader::kInspect) {
    inspect_checkpoint(source);
  } else {
    check_matrix(read_table({.path = path, .tensor = kNames[which % kNames.size()]}).matrix);
  }
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Folder folder;
  if (size < 2) return 0;
  folder.fill({reinterpret_cast<const char*>(data) + 2, size - 2});
  try {
    read(folder.path, static_cast<Reader>(data[0] % static_cast<int>(Reader::kCount)), data[1]);
  } catch (const Error& error) {
    if (error.status() != ENGRAM_ERROR_CHECKPOINT && error.status() != ENGRAM_ERROR_VALUE) throw;
  }
  return 0;
}
