#pragma once

#include "checkpoint/containers/container.hpp"
#include "checkpoint/containers/folder.hpp"

namespace engram {

struct OpenedContainer {
  Container container;
  std::string name;  // opens the same: the one asked for or, if that is awaited, what it stands for
};

/// As open_container(), for the file `name` of a folder or, with "", for the folder. Throws
/// MissingFiles for awaited files that the choice of the model depends on.
OpenedContainer open_in(const Folder& folder, const std::string& name);

}  // namespace engram
