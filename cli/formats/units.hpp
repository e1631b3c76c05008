// Quantities as people read them.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <initializer_list>
#include <string>

namespace engram::cli {

/// Three digits, in the first of the units (each a thousand of the one before) that allows it.
inline std::string scaled_text(double value, std::initializer_list<const char*> units) {
  const auto* unit = units.begin();
  for (; value >= 999.5 && unit + 1 != units.end(); ++unit) value /= 1000;
  return fmt::format("{:.3g} {}", value, *unit);
}

inline std::string bytes_text(int64_t bytes) {
  return scaled_text(bytes, {"bytes", "kB", "MB", "GB", "TB"});
}

inline std::string seconds_text(double seconds) {
  return scaled_text(seconds * 1e6, {"µs", "ms", "s"});
}

/// With commas between thousands, whatever the locale.
inline std::string count_text(int64_t count) {
  std::string text = std::to_string(count);
  for (int64_t at = std::ssize(text) - 3; at > 0; at -= 3) text.insert(at, 1, ',');
  return text;
}

}  // namespace engram::cli
