#include "base/error.hpp"

#include <system_error>

namespace engram {

void throw_error(engram_status status, fmt::string_view format, fmt::format_args args) {
  throw Error(status, fmt::vformat(format, args));
}

std::string system_message(int error) { return std::generic_category().message(error); }

}  // namespace engram
