// Nothing that concerns a layer is passed over in silence. Each of its tensors and settings is
// applied, known to be harmless, or refused by name.
#pragma once

#include <span>

#include "checkpoint/containers/container.hpp"

namespace engram {

/// Throws for a tensor under `prefix` that nobody took from the container, unless it is harmless or
/// `excused` says that it is not the caller's concern.
void expect_all_taken(const Container& container, const std::string& prefix,
                      FunctionRef<bool(const std::string& name)> excused);
void expect_all_taken(const Container& container, const std::string& prefix);

/// What a caller reads of a layer, as a set of bits.
enum Parts : unsigned { kHashPart = 1, kTablePart = 2, kMixerPart = 4, kAllParts = 7 };

/// Ends a message about a table that cannot be read with its layer.
constexpr const char* kJoinAdvice =
    "Open the table with Table.load and give that to the layer, or use the command's --table-from";

/// A key that a family knows. Most are applied or harmless, and have only their name.
struct Setting {
  const char* key;
  unsigned refused_for = 0;  // the Parts that we cannot read rightly if it is set
  const char* meaning = "";  // of one that is refused
};

/// Throws for a key of the config, or of its text_config, that concerns the layer and is not among
/// `known`. It concerns the layer if it begins with `prefix` and has the word ple, ngram, engram or
/// oe.
void expect_known_settings(const Container& container, const std::string& prefix,
                           std::span<const Setting> known, unsigned parts);

/// A setting that has two places or two spellings. Throws if both are there and differ.
Json either(const Json& first, const Json& second);

}  // namespace engram
