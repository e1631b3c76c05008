#include <algorithm>
#include <numeric>

#include "backends/webgpu/mixer/weights.hpp"
#include "base/threads.hpp"

namespace engram::webgpu {
namespace {

constexpr int64_t kMaxPartBytes = 256 << 20;  // bounds the host's copy while it is packed
constexpr int64_t kFewTokens = 32;
constexpr int64_t kTile = 128;  // as in project_tiles.wgsl
constexpr int64_t kQuantizedGroup = 32;

/// The inputs that share a scale if every part has FP8 codes that can be kept as they are; or 0.
int64_t stored_fp8_group(const MixerDescription& description) {
  int64_t group = 0;
  for (const StoredMatrix& part : description.projection) {
    const RowFormat& format = part.format;
    if (format.encoding == Encoding::kFp8) {
      group = std::gcd(group, 4 * quads_of(format.width));
    } else if (format.encoding == Encoding::kFp8Blocks) {
      group = std::gcd(group, format.group);
    } else {
      return 0;
    }
  }
  return group % 16 == 0 ? group : 0;  // with shorter groups, the scales would outweigh the codes
}

/// Weights that are stored in 16 bits stay so: widening them would only double the reads.
DType plain_type(const MixerSetup& setup) {
  const auto all_are = [&](Encoding encoding) {
    return std::ranges::all_of(setup.description.projection, [&](const StoredMatrix& part) {
      return part.format.encoding == encoding && part.format.scale == 1.0F;
    });
  };
  if (all_are(Encoding::kBf16)) return DType::kBf16;
  return all_are(Encoding::kF16) ? DType::kF16 : setup.constants.dtype;
}

/// Packs one output's row at a time into its lane of the blocks.
struct Packer {
  const MixerDescription& description;
  DType stored;
  bool keeps_codes;
  int64_t group;  // inputs that share a scale

  int64_t inputs() const { return description.shape.embed_width(); }
  int64_t groups() const { return stored == DType::kE4M3 ? ceil_div(inputs(), group) : 0; }
  int64_t code_bytes() const { return bytes_of(stored, 16 * quads_of(inputs())); }

  /// `codes` and `scales` are those of the quad of outputs; `row` is scratch.
  void pack(int64_t quad, int lane, uint8_t* codes, float* scales, std::vector<float>& row) const {
    const int64_t width = description.shape.width;
    const int64_t d = quad % quads_of(width) * 4 + lane;
    if (d >= width) return;
    int64_t output = quad / quads_of(width) * width + d;
    const StoredMatrix* part = description.projection.data();
    for (; output >= part->rows; ++part) output -= part->rows;

    if (keeps_codes)
      return copy_codes(part->format, part->row(output), codes + lane, scales + lane);
    if (stored == DType::kE4M3) {
      decode_rows(*part, output, 1, DType::kF32, row.data());
      return quantize(row, codes + lane, scales + lane);
    }
    decode_rows(*part, output, 1, stored, row.data());
    with_activation(stored, [&]<class T>(T) {
      const auto* from = reinterpret_cast<const uint8_t*>(row.data());
      for (int64_t i = 0, count = inputs(); i < count; ++i) {
        memcpy(codes + (4 * i + lane) * sizeof(T), from + i * sizeof(T), sizeof(T));
      }
    });
  }

  void copy_codes(const RowFormat& format, const RowBytes& row, uint8_t* codes,
                  float* scales) const {
    for (int64_t i = 0, count = inputs(); i < count; ++i) codes[4 * i] = row.plane[kCodes][i];
    for (int64_t g = 0; g < groups(); ++g) {
      const bool has_scales = format.encoding == Encoding::kFp8Blocks;
      scales[4 * g] =
          format.scale * (has_scales ? group_entry(format, row, kScales, g * group) : 1);
    }
  }

  void quantize(const std::vector<float>& row, uint8_t* codes, float* scales) const {
    for_each_window(inputs(), group, [&](Window w) {
      float largest = std::numeric_limits<float>::min() * 448;
      for (int64_t i = w.first; i < w.first + w.count; ++i)
        largest = std::max(largest, fabsf(row[i]));
      const float scale = scales[w.first / group * 4] = largest / 448;
      for (int64_t i = w.first; i < w.first + w.count; ++i) {
        codes[4 * i] = from_float<E4M3>(row[i] / scale).bits;
      }
    });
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
  const int64_t kept_group = stored_fp8_group(setup.description);
  stored_ = kept_group > 0 || setup.fp8_projection ? DType::kE4M3 : plain_type(setup);
  const Packer packer{setup.description, stored_, kept_group > 0,
                      kept_group > 0 ? kept_group : kQuantizedGroup};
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
