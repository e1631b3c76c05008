#include "checkpoint/needed_files.hpp"

#include <set>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/families/registry.hpp"
#include "checkpoint/token_map.hpp"

namespace engram {

std::string list_checkpoint_files(const CheckpointSource& source) {
  const Container container = open_container(source.path);
  const Family& family = family_of(container);
  const int32_t layer = choose_layer(family.layers(container), source.layer);
  std::set<std::string> files;
  if (family.prefix != nullptr && container.unread.empty()) {
    for (const std::string& name : container.names(family.prefix(container, layer))) {
      if (!container.file_of(name).empty()) files.insert(container.file_of(name));
    }
  }
  if (family.compressed_size != nullptr && source.token_map.empty()) files.insert(kTokenizerFile);
  return JsonObject().set("files", std::vector(files.begin(), files.end())).dump();
}

}  // namespace engram
