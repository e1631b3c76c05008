// A random layer, and calls on it that any host backend can run.
#pragma once

#include "description/layer.hpp"
#include "formats/encoding.hpp"
#include "support.hpp"

namespace engram::cpu {

/// The arrays of a packed call. Empty ones are absent.
struct TestCall {
  std::vector<int64_t> offsets;
  std::vector<int64_t> ids;
  std::vector<int64_t> slots;
  std::vector<uint8_t> mask;
  std::vector<int64_t> snapshot_targets;
  std::vector<int64_t> snapshot_offsets;
  Guarded hidden;
};

struct TestResult {
  std::vector<float> out;
  std::vector<float> gates;
};

/// A layer on one backend, with a state of its own.
class TestLayer {
 public:
  static constexpr int64_t kSlots = 12;

  TestLayer(Backend& backend, const LayerDescription& description, DType dtype,
            bool fp8_projection = false);

  TestResult forward(const TestCall& call, int threads = 3);

  /// As a prefetch and its apply, and in place.
  TestResult project_and_finish(const TestCall& call, int threads = 3);

 private:
  TestResult run(const TestCall& call, int threads, bool in_two_steps);

  Arenas arenas_;
  HashConstants hash_;
  MixerConstants constants_;
  RowView table_;
  Guarded state_;
  std::unique_ptr<HashKernels> hash_kernels_;
  std::unique_ptr<MixerKernels> mixer_;
};

class LayerTest : public IsaTest {
 protected:
  /// The weights are exact in every activation type, so that the reference holds the same ones.
  LayerDescription random_layer(const LayerShape& shape, DType stored, bool bias);

  /// Replaces the projection by e4m3 codes with a power of two for each 32 by 32 of them.
  void store_as_fp8_blocks(LayerDescription& description);

  /// `filler` tokens follow the last sequence.
  TestCall random_call(const LayerShape& shape, DType dtype, const std::vector<int64_t>& lengths,
                       int64_t filler = 0);

  Extent keep(const Guarded& bytes);

 private:
  std::vector<Guarded> kept_;
};

}  // namespace engram::cpu
