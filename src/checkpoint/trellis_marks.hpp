// What the files of the two trellis codes say of themselves. Their tensors alone would not show a
// later version, or another codebook.
#pragma once

#include "checkpoint/matrix.hpp"

namespace engram {

constexpr const char* kExl3File = "ngram_embedding.safetensors";
constexpr const char* kExl3Format = "exl3_ngram_trellis";

// Beside an EXL3 table, after its prefix.
constexpr const char* kExl3Multipliers = "layer_multipliers";
constexpr const char* kExl3Sizes = "head_vocab_sizes";
constexpr const char* kExl3Offsets = "head_offsets";

/// Throws if the parts are of a trellis code, and the marks are not those of the one that we read.
/// `prefix` is the table's.
void expect_known_trellis(const Container& container, const std::string& prefix,
                          const MatrixParts& parts);

}  // namespace engram
