#include "backends/webgpu/shader.hpp"

#include <algorithm>
#include <set>

#include "base/error.hpp"
#include "base/portable.hpp"

namespace engram::webgpu {
namespace {

struct ShaderFile {
  std::string_view name;
  std::string_view text;
};

constexpr ShaderFile kFiles[] = {
#include "shader_files.inc"
};

template <class Items>
const auto& named(const Items& items, std::string_view name, std::string_view kernel) {
  for (const auto& item : items) {
    if (item.name == name) return item;
  }
  fail(ENGRAM_ERROR_INTERNAL, "the shader {} has no '{}'", kernel, name);
}

/// The pieces that are not empty.
std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> pieces;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = std::min(text.find(separator, begin), text.size());
    if (end > begin) pieces.emplace_back(text.substr(begin, end - begin));
  }
  return pieces;
}

uint32_t bytes_of_type(const std::string& type) {
  constexpr std::string_view kArray = "array<vec4u,";
  if (type.starts_with(kArray)) return 16 * std::stoi(type.substr(kArray.size()));
  if (type == "vec4u") return 16;
  return type == "vec2u" ? 8 : 4;
}

class Composer {
 public:
  Composer(std::string_view kernel, std::span<const Choice> choices) {
    shader_.kernel = kernel;
    values_["GROUP"] = std::to_string(kGroupThreads);
    for (const auto& [option, value] : choices) values_[std::string(option)] = value;
  }

  Shader compose() && {
    include(shader_.kernel);
    if (shader_.arrays.size() > kMaxArrays || param_bytes_ > kMaxParamBytes) {
      fail(ENGRAM_ERROR_INTERNAL, "the shader {} has {} arrays and {} bytes of params",
           shader_.kernel, shader_.arrays.size(), param_bytes_);
    }
    shader_.code +=
        fmt::format("struct Params {{\n{}}}\n@group(0) @binding({}) var<uniform> params: Params;\n",
                    fields_, kMaxArrays);
    return std::move(shader_);
  }

 private:
  void include(const std::string& path) {
    // A file of arrays/ comes once for each binding.
    const std::string owner = path.starts_with("arrays/") ? values_["self"] : "";
    if (!included_.insert(path + owner).second) return;
    for (std::string& line : split(named(kFiles, path, shader_.kernel).text, '\n')) {
      substitute(line);
      if (line.starts_with('#')) {
        obey(split(line.substr(0, line.find("//")), ' '));
      } else {
        shader_.code += line + '\n';
      }
    }
  }

  void substitute(std::string& line) const {
    for (size_t at = line.find("${"); at != std::string::npos; at = line.find("${", at)) {
      const size_t end = line.find('}', at);
      line.replace(at, end + 1 - at, values_.at(line.substr(at + 2, end - at - 2)));
    }
  }

  void obey(const std::vector<std::string>& words) {
    const std::string& name = words.at(1);
    if (words[0] == "#include") return include(name);
    if (words[0] == "#param") return add_param(name, words.at(2));
    if (words[0] == "#bind") return add_array(name, words.at(2));
    if (words[0] != "#option") fail(ENGRAM_ERROR_INTERNAL, "{} is no directive", words[0]);
    std::vector<std::string>& offered = shader_.options[name];
    for (const std::string& word : std::span(words).subspan(2)) offer(word, offered);
    values_.try_emplace(name, offered.at(0));
  }

  static void offer(const std::string& word, std::vector<std::string>& offered) {
    if (!word.ends_with('*')) return offered.push_back(word);
    const std::string_view folder(word.data(), word.size() - 1);
    for (const ShaderFile& file : kFiles) {
      if (file.name.starts_with(folder)) offered.emplace_back(file.name.substr(folder.size()));
    }
  }

  void add_param(const std::string& name, const std::string& type) {
    const uint32_t bytes = bytes_of_type(type);
    const auto offset = static_cast<uint32_t>(round_up(param_bytes_, std::min(bytes, 16U)));
    shader_.params.push_back({name, offset, bytes});
    param_bytes_ = offset + bytes;
    fields_ += fmt::format("  {}: {},\n", name, type);
  }

  void add_array(const std::string& name, const std::string& kind) {
    const auto binding = static_cast<uint32_t>(shader_.arrays.size());
    values_["self"] = name;
    values_["binding"] = std::to_string(binding);
    include("arrays/" + kind);
    shader_.arrays.push_back({name, binding, shader_.param(name + "_view").offset});
  }

  Shader shader_;
  std::map<std::string, std::string> values_;
  std::set<std::string> included_;
  std::string fields_;
  uint32_t param_bytes_ = 0;
};

}  // namespace

const Shader::Param& Shader::param(std::string_view name) const {
  return named(params, name, kernel);
}

const Shader::Array& Shader::array(std::string_view name) const {
  return named(arrays, name, kernel);
}

Shader compose_shader(std::string_view kernel, std::span<const Choice> choices) {
  return Composer(kernel, choices).compose();
}

}  // namespace engram::webgpu
