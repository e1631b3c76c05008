// Prints every variant of every kernel as JSON, for the test that compiles them in a browser.
#include <iostream>
#include <nlohmann/json.hpp>

#include "backends/webgpu/shader.hpp"

namespace engram::webgpu {
namespace {

nlohmann::json describe(const Shader& shader, const std::vector<Choice>& choices) {
  nlohmann::json variant = {{"kernel", shader.kernel}, {"code", shader.code}};
  variant["choices"] = nlohmann::json::array();
  for (const Choice& choice : choices) variant["choices"].push_back(choice.value);
  for (const Shader::Param& param : shader.params) variant["offsets"][param.name] = param.offset;
  for (const Shader::Array& array : shader.arrays) variant["bindings"][array.name] = array.binding;
  return variant;
}

void add_variants(nlohmann::json& variants, const Shader& first, std::vector<Choice> choices) {
  if (choices.size() == first.options.size()) {
    return variants.push_back(describe(compose_shader(first.kernel, choices), choices));
  }
  const auto& [option, values] = *std::next(first.options.begin(), std::ssize(choices));
  choices.emplace_back();
  for (const std::string& value : values) {
    choices.back() = {option, value};
    add_variants(variants, first, choices);
  }
}

}  // namespace
}  // namespace engram::webgpu

/// The arguments are the kernels.
int main(int count, char** arguments) {
  nlohmann::json variants = nlohmann::json::array();
  for (int i = 1; i < count; ++i) {
    engram::webgpu::add_variants(variants, engram::webgpu::compose_shader(arguments[i], {}), {});
  }
  std::cout << variants;
}
