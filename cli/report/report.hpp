#pragma once

#include <string>
#include <vector>

#include "formats/array.hpp"
#include "formats/vocabulary.hpp"
#include "layer/call.hpp"

namespace engram::cli {

struct Report {
  std::string title;
  bool real_hidden;  // false if the command made the hidden state up
  const Array& ids;  // (T) or (B,S)
  Array gates;       // the ids' shape plus (C)
  std::vector<Stage> stages;
  const Vocabulary& vocabulary;  // a token that it lacks is shown as its id
};

/// One HTML page that needs no other file and runs no script.
std::string render(const Report& report);

}  // namespace engram::cli
