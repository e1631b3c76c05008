#include "settings.hpp"

#include <charconv>

#include "engram/tensor.hpp"

namespace engram::ort {
namespace {

std::optional<std::string> option_in(const KeyValuePairs* entries, const std::string& name) {
  const char* value = GetKeyValue(entries, ("ep.flashengramexecutionprovider." + name).c_str());
  return value == nullptr ? std::nullopt : std::optional<std::string>(value);
}

}  // namespace

Settings::Settings(const SessionOptions* options)
    : Settings(get<KeyValuePairs*>(GetSessionOptionsConfigEntries, options)) {}

Settings::Settings(const KernelInfo* node)
    : Settings(get<KeyValuePairs*>(KernelInfo_GetConfigEntries, node)) {}

Settings::Settings(KeyValuePairs* configuration) {
  const auto entries = own(configuration, ReleaseKeyValuePairs);
  table = option_in(entries.get(), "table");
  const std::string flag = option_in(entries.get(), "only_tables").value_or("0");
  if (flag != "0" && flag != "1") {
    throw Error(ENGRAM_ERROR_VALUE, "only_tables: '" + flag + "' is not 0 or 1");
  }
  only_tables = flag == "1";
  const std::string count = option_in(entries.get(), "threads").value_or("0");
  const auto [end, error] = std::from_chars(count.data(), count.data() + count.size(), threads);
  if (error != std::errc() || *end != '\0') {
    throw Error(ENGRAM_ERROR_VALUE, "threads: '" + count + "' is not a count");
  }
}

}  // namespace engram::ort
