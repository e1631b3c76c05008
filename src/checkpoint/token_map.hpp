// DeepSeek's compressed ids: tokens that differ only in case, accents or spacing share one.
#pragma once

#include "checkpoint/containers/folder.hpp"
#include "description/layer.hpp"

namespace engram {

constexpr const char* kTokenizerFile = "tokenizer.json";
constexpr const char* kTokenMapFile = "engram_token_map.json";  // a ready map, as a JSON list

/// Which of the two a map is made from.
const char* token_map_file(const Folder& folder);

/// Gives `hash` the map onto `compressed_size` ids, and maps its fill. The map is `given`, or if
/// that is empty, comes from one of the two files above in `folder`.
void add_token_map(HashDescription& hash, int64_t compressed_size,
                   const std::vector<int32_t>& given, const std::string& folder);

}  // namespace engram
