#include "checkpoint/write/survey.hpp"

#include <cfloat>

#include "checkpoint/hash_constants.hpp"
#include "formats/trellis.hpp"

namespace engram {
namespace {

/// Calls visit(reader, id, worker) with each row decoded, and gives the largest magnitude.
template <class Visit>
float for_each_row(const SourceRows& source, Pieces& pieces, const Visit& visit) {
  struct alignas(128) Worker {
    RowReader reader;
    float largest = 0;
  };
  std::vector<Worker> workers(Pieces::kMaxWorkers);
  const int64_t piece = ceil_div(Pieces::kUsualValues, source.table.format.width);
  pieces.run(source.table.rows, piece, [&](int64_t first, int64_t rows, int index) {
    auto& [reader, largest] = workers[index];
    reader.read(source, first, rows);
    for (int64_t id = first; id < first + rows; ++id) {
      reader.decode(source, id);
      largest = std::max(largest, reader.largest);
      visit(reader, id, index);
    }
  });
  return std::ranges::max_element(workers, {}, &Worker::largest)->largest;
}

/// The median of the largest magnitudes of some rows, without those of zeros.
float usual_magnitude(const SourceRows& source) {
  constexpr int64_t kSample = 255;
  RowReader reader;
  std::vector<float> found;
  for (int64_t id = 0; id < source.table.rows; id += ceil_div(source.table.rows, kSample)) {
    reader.read(source, id, 1);
    reader.decode(source, id);
    if (reader.largest > 0) found.push_back(reader.largest);
  }
  std::ranges::sort(found);
  return found.empty() ? 0 : found[(found.size() - 1) / 2];
}

/// In integers, whose sums are the same in any order.
struct alignas(128) Sums {
  std::vector<int64_t> columns;  // [heads, width]
  std::vector<int64_t> rows;     // [heads]
  uint64_t fingerprint = 0;
};

uint64_t fingerprint_of(const std::vector<float>& values, int64_t id) {
  uint64_t sum = 0;
  for (uint32_t i = 0; i < values.size(); ++i)
    sum += uint64_t{bit_cast<uint32_t>(values[i])} * (2 * i + 1);
  return SplitMix64{SplitMix64{sum}() + id}();
}

}  // namespace

float find_largest_magnitude(const SourceRows& source, Pieces& pieces) {
  return for_each_row(source, pieces, [](const RowReader&, int64_t, int) {});
}

Survey survey_heads(const SourceRows& source, std::span<const int64_t> offsets, Pieces& pieces) {
  constexpr double kOutlier = 32;  // times the usual magnitude
  const int width = source.table.format.width;
  const auto heads = static_cast<int>(offsets.size());
  const double limit = std::max<double>(kOutlier * usual_magnitude(source), FLT_MIN);
  const double units = 0x1p24 / limit;

  std::vector<Sums> sums(Pieces::kMaxWorkers);
  Survey survey;
  survey.largest =
      for_each_row(source, pieces, [&](const RowReader& reader, int64_t id, int worker) {
        Sums& own = sums[worker];
        own.fingerprint += fingerprint_of(reader.values, id);
        if (reader.largest > limit) return;
        own.columns.resize(int64_t{heads} * width);
        own.rows.resize(heads);
        const int64_t head = trellis::head_of(offsets.data(), heads, id);
        ++own.rows[head];
        int64_t* columns = &own.columns[head * width];
        const float* values = reader.values.data();
        for (int i = 0, count = width; i < count; ++i)
          columns[i] += static_cast<int32_t>(values[i] * units);
      });

  Sums all{std::vector<int64_t>(int64_t{heads} * width), std::vector<int64_t>(heads)};
  for (const Sums& own : sums) {
    survey.fingerprint += own.fingerprint;
    for (size_t i = 0; i < own.columns.size(); ++i) all.columns[i] += own.columns[i];
    for (size_t head = 0; head < own.rows.size(); ++head) all.rows[head] += own.rows[head];
  }
  for (size_t i = 0; i < all.columns.size(); ++i) {
    const int64_t rows = std::max<int64_t>(all.rows[i / width], 1);
    survey.means.push_back(static_cast<double>(all.columns[i]) / units / static_cast<double>(rows));
  }
  return survey;
}

}  // namespace engram
