// What a checkpoint may ask of us. Each is far above any real file's need; docs/checkpoints.md
// lists them.
#pragma once

#include <cstdint>

namespace engram::limits {

constexpr int64_t kHeaderBytes = 100'000'000;  // also of a JSON file; safetensors' own limit
constexpr int64_t kValues = 8'000'000;         // in a JSON text or a GGUF list
constexpr int64_t kTextBytes = 65536;  // of an ONNX name; a longer GGUF or ONNX value is cut
constexpr int kNesting = 64;
constexpr int64_t kKeys = 65536;             // of a GGUF file
constexpr int64_t kGraphFields = 1'000'000;  // an ONNX graph's nodes, inputs and attributes
constexpr int64_t kFiles = 4096;             // parts of a split GGUF file
constexpr int64_t kTensors = 1'000'000;
constexpr int64_t kRank = 8;
constexpr int64_t kElements = int64_t{1} << 48;
constexpr int64_t kShards = 65536;
constexpr int64_t kLayers = 4096;
constexpr int64_t kHeadSize = int64_t{1} << 32;  // of a head whose prime size is to be derived
constexpr int64_t kDerivedHeads = 4096;          // of all layers together
constexpr int64_t kCompressedIds = 1 << 24;
constexpr int64_t kTokenBytes = 4096;

}  // namespace engram::limits
