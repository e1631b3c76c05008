#include <algorithm>

#include "backends/webgpu/mixer/weights.hpp"
#include "base/threads.hpp"
#include "description/projection_weights.hpp"

namespace engram::webgpu {
namespace {

constexpr int64_t kMaxPartBytes = 256 << 20;  // bounds the host's copy while it is packed
constexpr int64_t kFewTokens = 32;
constexpr int64_t kTile = 128;  // as in project_tiles.wgsl

/// The shaders take a scale for each output and quad of inputs. With fewer than 16 inputs to a
/// scale, the scales would outweigh the codes.
constexpr Fp8Support kFp8Support{.tile_rows = 1, .tile_columns = 16};

/// Weights that are stored in 16 bits stay so: widening them would only double the reads.
DType weight_type(const MixerSetup& setup) {
  if (keeps_fp8(setup.description, setup.fp8_projection, kFp8Support)) return DType::kE4M3;
  const DType half = stored_half_type(setup.description);
  return half != DType::kNone ? half : setup.constants.dtype;
}

/// Packs one output's row at a time into its lane of the blocks.
struct Packer {
  const ProjectionWeights& weights;
  const LayerShape& shape;
  DType stored;
  int64_t group;  // inputs that share a scale

  int64_t inputs() const { return shape.embed_width(); }
  int64_t groups() const { return stored == DType::kE4M3 ? ceil_div(inputs(), group) : 0; }
  int64_t code_bytes() const { return bytes_of(stored, 16 * quads_of(inputs())); }

  /// `codes` and `scales` are those of the quad of outputs; `row` is scratch.
  void pack(int64_t quad, int lane, uint8_t* codes, float* scales, std::vector<float>& row) const {
    const int64_t d = quad % quads_of(shape.width) * 4 + lane;
    if (d >= shape.width) return;
    const int64_t output = quad / quads_of(shape.width) * shape.width + d;
    if (stored != DType::kE4M3) {
      weights.read_values(output, stored, row.data());
      return with_activation(stored,
                             [&]<class T>(T) { interleave<T>(row, inputs(), lane, codes); });
    }
    weights.read_codes(output, reinterpret_cast<uint8_t*>(row.data()));
    interleave<E4M3>(row, inputs(), lane, codes);
    weights.read_scales(output, group, row.data());
    interleave<float>(row, groups(), lane, scales);
  }

  /// Copies the first `count` elements of the scratch to every fourth place.
  template <class T>
  static void interleave(const std::vector<float>& row, int64_t count, int lane, void* to) {
    const auto* from = reinterpret_cast<const uint8_t*>(row.data());
    for (int64_t i = 0; i < count; ++i) {
      memcpy(static_cast<T*>(to) + 4 * i + lane, from + i * sizeof(T), sizeof(T));
    }
  }
};

Constant upload_part(Memory& memory, const Packer& packer, Window quads, int threads) {
  const int64_t code_bytes = packer.code_bytes();
  const int64_t scale_count = 4 * packer.groups();
  std::vector<float> words(quads.count * (code_bytes / 4 + scale_count));
  auto* codes = reinterpret_cast<uint8_t*>(words.data());
  float* scales = words.data() + quads.count * code_bytes / 4;
  parallel_ranges(threads, quads.count, 64, [&](int64_t begin, int64_t end) {
    std::vector<float> row(packer.inputs());
    for (int64_t q = begin; q < end; ++q) {
      for (int lane = 0; lane < 4; ++lane) {
        packer.pack(quads.first + q, lane, codes + q * code_bytes, scales + q * scale_count, row);
      }
    }
  });
  return upload_constant(memory, codes, 4 * std::ssize(words));
}

}  // namespace

Projection::Projection(Device& device, Memory& memory, const MixerSetup& setup)
    : dtype_(setup.constants.dtype),
      inputs_(setup.constants.shape.embed_width()),
      all_quads_((setup.constants.shape.streams + 1) * quads_of(setup.constants.shape.width)) {
  stored_ = weight_type(setup);
  const ProjectionWeights weights(setup.description, setup.fp8_projection, setup.threads);
  const int64_t columns = scale_columns(setup.description, setup.fp8_projection);
  const Packer packer{weights, setup.constants.shape, stored_,
                      columns > 0 ? columns : 4 * quads_of(inputs_)};
  group_quads_ = packer.group / 4;

  const int64_t quad_bytes = packer.code_bytes() + 16 * packer.groups();
  const int64_t size =
      std::min(device.fit("four rows of the projection", quad_bytes), kMaxPartBytes / quad_bytes);
  for_each_window(all_quads_, size, [&](Window quads) {
    parts_.push_back({quads, upload_part(memory, packer, quads, setup.threads)});
  });
  std::vector<float> bias = setup.description.bias;
  bias.resize(setup.constants.shape.projected_width());
  bias_ = upload_padded(memory, bias, setup.constants.shape.width);
}

void Projection::run(Commands& commands, Address rows, int64_t tokens, Address projected) const {
  const bool few = tokens <= kFewTokens;
  const Choice dtype = dtype_choice(dtype_);
  const Choice access = access_choice(dtype_, inputs_, {rows});
  const Choice weights{"WEIGHTS", name_of(stored_)};
  Dispatch project = few ? commands.kernel("mixer/project_few",
                                           {dtype, access, weights, threads_choice(inputs_, "64")})
                         : commands.kernel("mixer/project_tiles", {dtype, access, weights});
  project.bind("rows", rows, bytes_of(dtype_, tokens * inputs_))
      .bind("projected", projected, tokens * token_bytes())
      .set("tokens", tokens)
      .set("inputs", inputs_)
      .set("input_quads", quads_of(inputs_))
      .set("group_quads", group_quads_)
      .set("all_quads", all_quads_);
  bias_.bind(project, "bias");
  for (const auto& [quads, blocks] : parts_) {
    blocks.bind(project, "weights");
    project.set("first_quad", quads.first)
        .set("output_quads", quads.count)
        .run_groups(few ? quads.count * quads_of(tokens)
                        : ceil_div(4 * quads.count, kTile) * ceil_div(tokens, kTile));
  }
}

}  // namespace engram::webgpu
