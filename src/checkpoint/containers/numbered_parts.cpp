#include "checkpoint/containers/numbered_parts.hpp"

#include <charconv>
#include <map>

namespace engram {
namespace {

struct PartName {
  std::pair<std::string, std::string> set;  // the name before the number, and after it
  size_t digits = 0;
  int64_t number = 0;
  int64_t count = 0;
};

std::optional<PartName> parse(const std::string& name) {
  constexpr std::string_view kOf = "-of-";
  const size_t end = name.rfind(kOf);
  if (!name.ends_with(".safetensors") || end == name.npos || end == 0) return {};
  const size_t begin = name.find_last_not_of("0123456789", end - 1) + 1;
  PartName part{{name.substr(0, begin), name.substr(end)}, end - begin};
  const auto read = [&](size_t from, int64_t& number) {
    return std::from_chars(&name[from], &name.back(), number).ec == std::errc{};
  };
  if (begin == end || !read(begin, part.number) || !read(end + kOf.size(), part.count)) return {};
  return part;
}

}  // namespace

bool is_numbered_part(const std::string& name) { return parse(name).has_value(); }

Names parts_like(const std::string& name, const Names& names) {
  const auto set = parse(name)->set;
  Names parts = names;
  std::erase_if(parts, [&](const std::string& other) {
    const auto part = parse(other);
    return !part || part->set != set;
  });
  return parts;
}

void expect_whole_sets(const std::string& folder, const Names& names) {
  std::map<decltype(PartName::set), std::map<int64_t, PartName>> sets;
  for (const std::string& name : names) {
    if (const auto part = parse(name)) sets[part->set][part->number] = *part;
  }
  for (const auto& [set, numbers] : sets) {
    const PartName& part = numbers.begin()->second;
    const int64_t first = numbers.contains(0) ? 0 : 1;
    for (int64_t number = first; number - first < part.count; ++number) {
      if (numbers.contains(number)) continue;
      bad_checkpoint(
          "{}{}{:0{}}{}: this file of the checkpoint is missing, and there is no index to tell "
          "that the layer can do without it; put that file or the model's index in the folder",
          folder, set.first, number, part.digits, set.second);
    }
  }
}

}  // namespace engram
