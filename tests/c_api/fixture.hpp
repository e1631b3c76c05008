// A small layer and seeded inputs for tests of the public interface.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>
#include <vector>

#include "engram/engram.hpp"

/// A seeded Qwen checkpoint in a folder that lasts as long as the process.
const std::string& small_checkpoint();

engram::Layer small_layer(const char* table = "host", int32_t threads = 2);

/// One sequence's inputs.
struct Prompt {
  Prompt(const engram::Layer& layer, int64_t token_count, unsigned seed);

  engram::Tensor ids_from(int64_t first, int64_t count) const;

  /// Part of an array that is shaped like `hidden`.
  engram::Tensor part(const std::vector<float>& array, int64_t first, int64_t count) const;

  /// The layer's output for all tokens in one call, without a state.
  std::vector<float> run_whole(const engram::Layer& layer) const;

  int64_t tokens;
  int64_t channels;
  std::vector<int32_t> ids;
  std::vector<float> hidden;
};

/// Whether two outputs are within the float32 bound, measured on the memory term.
testing::AssertionResult agree(const Prompt& prompt, const std::vector<float>& found,
                               const std::vector<float>& expected);

/// Whether `call` throws this status, with a message that contains `text`.
testing::AssertionResult refuses(engram_status status, const std::string& text,
                                 const std::function<void()>& call);
