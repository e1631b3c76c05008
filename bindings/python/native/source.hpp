#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "array.hpp"
#include "engram/source.h"

namespace engram::python {

using Text = std::optional<std::string>;

inline const char* text_or_null(const Text& text) { return text ? text->c_str() : nullptr; }

template <class T>
const T* pointer_to(const std::optional<T>& value) {
  return value ? &*value : nullptr;
}

/// A `_source.Source` as an engram_source.
class Source {
 public:
  explicit Source(nb::handle given)
      : path_(given.attr("path")),
        layer_(nb::cast<std::optional<int32_t>>(given.attr("layer"))),
        token_map_("token_map", given.attr("token_map")),
        tensor_(nb::cast<Text>(given.attr("tensor"))),
        zero_centered_(nb::cast<std::optional<bool>>(given.attr("zero_centered_norms"))),
        listing_(nb::cast<std::optional<std::vector<std::string>>>(given.attr("listing"))),
        part_(nb::cast<std::string>(given.attr("part"))),
        source_{sizeof(engram_source), path_.c_str(),         pointer_to(layer_),
                token_map_.get(),      text_or_null(tensor_), pointer_to(zero_centered_)} {
    source_.part = part_.c_str();
    if (!listing_) return;
    for (const std::string& name : *listing_) names_.push_back(name.c_str());
    names_.push_back(nullptr);
    source_.listing = names_.data();
  }

  const engram_source* get() const { return &source_; }

 private:
  nb::bytes path_;
  std::optional<int32_t> layer_;
  Array token_map_;
  Text tensor_;
  std::optional<int32_t> zero_centered_;
  std::optional<std::vector<std::string>> listing_;
  std::string part_;
  std::vector<const char*> names_;
  engram_source source_;
};

}  // namespace engram::python
