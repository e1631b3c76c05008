#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace engram::cli {

/// Ends the command with this message on standard error.
template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw std::runtime_error(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace engram::cli
