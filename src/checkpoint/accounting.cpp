#include "checkpoint/accounting.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace engram {
namespace {

/// How an engine rounds a projection's input, which we never round, and leftovers of training that
/// vLLM's loader skips too.
bool is_harmless_tensor(std::string_view name) {
  const std::string_view leaf = name.substr(name.rfind('.') + 1);
  constexpr std::array kLeaves = {"input_scale",      "input_scale_ub",   "input_global_scale",
                                  "input_zero_point", "activation_scale", "token_lookup"};
  return std::ranges::find(kLeaves, leaf) != kLeaves.end() || leaf.starts_with("hashstats_");
}

bool concerns_the_layer(const std::string& key) {
  // Options of text generation, which transformers used to write into every config.
  if (key.ends_with("no_repeat_ngram_size") || key == "max_matching_ngram_size") return false;
  if (key.starts_with("flash_engram")) return false;  // the library's name, as in synth's mark
  std::string words = '_' + key + '_';
  std::ranges::replace(words, '.', '_');
  return std::ranges::any_of(std::array{"_ple_", "_ngram_", "_engram_", "_oe_"},
                             [&](const char* word) { return words.find(word) != words.npos; });
}

bool same(const Json& a, const Json& b) {
  if (a.is_list() != b.is_list() || a.is_text() != b.is_text()) return false;
  if (a.is_list()) return a.integers(INT64_MIN, INT64_MAX) == b.integers(INT64_MIN, INT64_MAX);
  return a.is_text() ? a.text() == b.text() : a.number() == b.number();
}

}  // namespace

void expect_all_taken(const Container& container, const std::string& prefix,
                      FunctionRef<bool(const std::string& name)> excused) {
  for (const std::string& name : container.names(prefix)) {
    if (container.was_taken(name) || is_harmless_tensor(name) || excused(name)) continue;
    bad_checkpoint(
        "{}: the tensor {:.200} is not one that FlashEngram can apply here, and leaving it out "
        "could give wrong results",
        container.path, name);
  }
}

void expect_all_taken(const Container& container, const std::string& prefix) {
  expect_all_taken(container, prefix, [](const std::string&) { return false; });
}

void expect_known_settings(const Container& container, const std::string& prefix,
                           std::span<const Setting> known, unsigned parts) {
  const auto check = [&](const std::string& key, const Json& value) {
    if (!value || !key.starts_with(prefix) || !concerns_the_layer(key)) return;
    const std::string name = key.substr(prefix.size());
    const auto setting = std::ranges::find(known, name, &Setting::key);
    if (setting == known.end()) {
      bad_checkpoint(
          "{} is a setting of the Engram layer that FlashEngram does not know; remove it if it "
          "changes no result",
          value.where());
    }
    if ((setting->refused_for & parts) != 0) {
      bad_checkpoint("{} says that {}, which is not supported{}", value.where(), setting->meaning,
                     setting->refused_for == kTablePart ? std::string(". ") + kJoinAdvice : "");
    }
  };
  container.config.for_each(check);
  if (const Json text = container.config["text_config"]) text.for_each(check);
}

Json either(const Json& first, const Json& second) {
  if (first && second && !same(first, second)) {
    bad_checkpoint("{} and {} differ, but must say the same", first.where(), second.where());
  }
  return first || !second ? first : second;
}

}  // namespace engram
