// Which family a container belongs to, and which of its layers is meant.
#pragma once

#include "checkpoint/families/family.hpp"

namespace engram {

/// Null if no family finds an Engram layer in it.
const Family* find_family(const Container& container);

/// Throws then.
const Family& family_of(const Container& container);

/// Throws if the family lacks one of these Parts.
void expect_parts(const Container& container, const Family& family, unsigned parts);

/// `wanted`, or the only layer. Throws with the list otherwise.
int32_t choose_layer(const std::vector<int64_t>& layers, std::optional<int32_t> wanted);

}  // namespace engram
