#pragma once

#include <cstdint>
#include <fstream>
#include <optional>
#include <string>

namespace engram {

/// In a file under /proc or /sys: the number after the word `key`, or with no key the first word as
/// a number. Absent for a missing file, and for a word such as "max".
inline std::optional<int64_t> number_in(const std::string& path, std::string_view key = {}) {
  std::ifstream file(path);
  file.imbue(std::locale::classic());
  std::string word;
  while (word != key && file >> word) continue;
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

}  // namespace engram
