#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <string>

#include "engram/base.h"

namespace engram {

/// The one exception of the library. The C interface turns it into a status and a message.
class Error : public std::runtime_error {
 public:
  Error(engram_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  engram_status status() const { return status_; }

 private:
  engram_status status_;
};

[[noreturn]] void throw_error(engram_status status, fmt::string_view format, fmt::format_args args);

/// A message names the thing, what was found and what was expected.
template <class... Args>
[[noreturn]] void fail(engram_status status, fmt::format_string<Args...> format, Args&&... args) {
  throw_error(status, format, fmt::make_format_args(args...));
}

template <class... Args>
[[noreturn]] void bad_value(fmt::format_string<Args...> format, Args&&... args) {
  throw_error(ENGRAM_ERROR_VALUE, format, fmt::make_format_args(args...));
}

template <class... Args>
[[noreturn]] void bad_checkpoint(fmt::format_string<Args...> format, Args&&... args) {
  throw_error(ENGRAM_ERROR_CHECKPOINT, format, fmt::make_format_args(args...));
}

/// The text of an errno value.
std::string system_message(int error);

}  // namespace engram
