#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>

namespace engram::cli {

/// Each token's text. Bytes that are no whole UTF-8 characters are written as \xNN.
using Vocabulary = std::unordered_map<int64_t, std::string>;

/// Throws if no tokenizer.json starts like this.
void expect_vocabulary_start(std::string_view start);

/// From the contents of a tokenizer.json.
Vocabulary parse_vocabulary(std::string_view contents);

}  // namespace engram::cli
