// The message for a tensor's name that the checkpoint does not have.
#include <algorithm>
#include <bitset>

#include "base/error.hpp"
#include "checkpoint/matrix.hpp"

namespace engram {
namespace {

using LetterPairs = std::bitset<65536>;

/// Nearly every name ends in .weight, so that says nothing about likeness.
std::string_view stem_of(std::string_view name) {
  constexpr std::string_view kLeaf = ".weight";
  return name.ends_with(kLeaf) ? name.substr(0, name.size() - kLeaf.size()) : name;
}

size_t pair_at(std::string_view text, size_t i) {
  return static_cast<uint8_t>(text[i]) * size_t{256} + static_cast<uint8_t>(text[i + 1]);
}

/// Dice's coefficient of the pairs of letters, plus 1 if the name only has outer modules more.
double likeness(std::string_view wanted, const LetterPairs& pairs, std::string_view name) {
  size_t shared = 0;
  for (size_t i = 0; i + 1 < name.size(); ++i) shared += pairs[pair_at(name, i)] ? 1 : 0;
  return (name.ends_with(wanted) ? 1 : 0) +
         2.0 * static_cast<double>(std::min(shared, wanted.size())) /
             static_cast<double>(wanted.size() + name.size() + 1);
}

}  // namespace

void refuse_tensor_name(const Container& container, const std::string& name) {
  constexpr size_t kShown = 5;
  const std::string_view wanted = stem_of(name);
  LetterPairs pairs;
  for (size_t i = 0; i + 1 < wanted.size(); ++i) pairs.set(pair_at(wanted, i));
  std::vector<std::pair<double, std::string>> ranked;
  for (const std::string& other : container.names("")) {
    ranked.emplace_back(-likeness(wanted, pairs, stem_of(other)), other);
  }
  const auto end = ranked.begin() + static_cast<ptrdiff_t>(std::min(kShown, ranked.size()));
  std::ranges::partial_sort(ranked, end);
  std::string list;
  for (auto at = ranked.begin(); at != end; ++at) {
    list += fmt::format("{}{:.200}", list.empty() ? "; the nearest names are " : ", ", at->second);
  }
  bad_checkpoint("{}: there is no tensor {:.200}{}{}", container.path, name, list,
                 container.unread);
}

}  // namespace engram
