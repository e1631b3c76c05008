// One struct of options and one function for each command. main.cpp describes the fields.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engram/layer.h"

namespace engram::cli {

struct Source {
  std::string path;
  std::optional<int32_t> layer;
  std::optional<int32_t> zero_centered_norms;

  engram_source get() const {
    return {.struct_size = sizeof(engram_source),
            .path = path.c_str(),
            .layer = layer ? &*layer : nullptr,
            .zero_centered_norms = zero_centered_norms ? &*zero_centered_norms : nullptr};
  }
};

struct LayerOptions {
  Source source;
  std::string device = "cpu";
  std::string dtype;  // empty for the checkpoint's
  std::string table = "auto";
  std::string projection = "default";
  int32_t threads = 0;
  std::vector<std::string> overlays;
  std::string table_from;    // empty for the checkpoint's own table
  std::string table_tensor;  // its name there, if that has other matrices
};

struct InspectOptions {
  Source source;
  bool json = false;
};

struct RunOptions {
  LayerOptions layer;
  std::string ids;
  std::string hidden;
  std::optional<uint32_t> hidden_seed;
  std::string output;
  std::string report;
  std::string tokenizer;
  int32_t repeat = 1;
  bool compare = false;
};

struct SynthOptions {
  std::string folder;
  std::string family = "qwen";
  std::string shape = "real";
  std::string table_type;  // empty for the family's
  int64_t table_bytes = 0;
  uint64_t seed = 0;
};

struct ConvertOptions {
  Source source;
  std::string target;
  std::string table_type;  // empty for the source's
  std::optional<std::string> tensor;
  std::string device = "cpu";
  bool overwrite = false;
  std::vector<std::string> overlays;
};

struct OverlayOptions {
  std::string overlay;
  Source source;  // its path may be empty
  std::string ids;
  std::string tokenizer;
  bool json = false;
};

struct BenchOptions {
  LayerOptions layer;
  std::vector<int64_t> decode = {1, 8, 64, 256};
  std::vector<int64_t> prefill = {2048};
  double seconds = 0.5;
  bool json = false;
};

void inspect(const InspectOptions& options);
void run(const RunOptions& options);
void synth(const SynthOptions& options);
void convert(const ConvertOptions& options);
void show_overlay(const OverlayOptions& options);
void bench(const BenchOptions& options);

}  // namespace engram::cli
