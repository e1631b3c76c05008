// Makes a kernel's WGSL from the files in shaders/. WGSL has no imports and no generics, so the
// files have four directives, each on a line of its own:
//
//   #include PATH          that file, once
//   #option NAME VALUE...  a choice that the host makes; ${NAME} is its value from here on.
//                          FOLDER/* stands for the name of each file there
//   #param NAME TYPE       a field of the uniform `params`, which the host sets by name
//   #bind NAME KIND        the next binding: arrays/KIND, with ${self} and ${binding} filled in
//
// ${GROUP} is kGroupThreads. No number reaches the text but as an integer; floats are params.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace engram::webgpu {

constexpr int kGroupThreads = 128;
constexpr int kMaxArrays = 8;  // what every device offers; `params` has the binding after them
constexpr int kMaxParamBytes = 512;

struct Choice {
  std::string_view option;
  std::string_view value;
};

struct Shader {
  struct Param {
    std::string name;
    uint32_t offset;
    uint32_t bytes;
  };
  struct Array {
    std::string name;
    uint32_t binding;
    uint32_t view_offset;  // among the params
  };

  std::string kernel;
  std::string code;
  std::vector<Param> params;
  std::vector<Array> arrays;
  std::map<std::string, std::vector<std::string>> options;

  const Param& param(std::string_view name) const;
  const Array& array(std::string_view name) const;
};

/// An option that is not chosen has its first value.
Shader compose_shader(std::string_view kernel, std::span<const Choice> choices);

}  // namespace engram::webgpu
