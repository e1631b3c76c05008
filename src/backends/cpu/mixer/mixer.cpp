// The fused layer. A call goes through its tokens range by range: fetch, project, add the memory
// term, write the slots. In one call the keys are summed as they leave the product, so the scratch
// is that of one range, and no key reaches memory.
#include "backends/cpu/mixer/mixer.hpp"

#include "backends/cpu/mixer/memory_term.hpp"
#include "backends/cpu/table/fetch.hpp"
#include "base/threads.hpp"

namespace engram::cpu {
namespace {

// Enough for the threads to wait little for each other between the stages, and few enough for the
// range's hidden state to be still in cache when it is read again.
constexpr int64_t kRangeTokens = 768;

constexpr int64_t kFetchTokens = 8;  // the most in one task

// About ten microseconds of the tail's work: less is not worth a task.
constexpr int64_t kGrainElements = 8192;

/// Of even sizes, since a short last range would read all the weights for little.
template <class Body>
void for_each_range(int64_t tokens, const Body& body) {
  const int64_t size = round_up(ceil_div(tokens, ceil_div(tokens, kRangeTokens)), 32);
  for (int64_t begin = 0; begin < tokens; begin += size) {
    body(TokenRange{begin, std::min(tokens, begin + size)});
  }
}

class CpuPass final : public HostPass {
 public:
  CpuPass(Isa isa, const LayerConstants& layer, const Projection& projection)
      : HostPass(layer),
        isa_(isa),
        shape_(layer.shape),
        projector_(isa, layer, projection),
        term_(isa, layer) {}

  void reserve(int64_t tokens, int64_t /*sequences*/, Queue queue) override {
    reserve_ranges(tokens, tokens, queue.threads);
    keys_.reserve_host(bytes_of(DType::kF32, tokens * shape_.channels()));
  }

  void lookup(const RowRequest& request, int64_t count, Address out, Queue queue) override {
    row_buffers_.reserve(queue.threads, shape_.row_width);
    const int64_t piece = std::max<int64_t>(128, ceil_div(count, int64_t{queue.threads} * 8));
    parallel_for(queue.threads, ceil_div(count, piece), [&](int64_t task, int worker) {
      const Address to = out + bytes_of(layer().dtype, task * piece * shape_.row_width);
      fetch_rows(isa_, request, task * piece, std::min(count, (task + 1) * piece), layer().dtype,
                 to.as<void>(), row_buffers_[worker]);
    });
  }

  void project(const Batch& batch, const RowSource& source, Queue queue) override {
    reserve(batch.tokens, batch.sequences, queue);
    for_each_range(batch.tokens, [&](TokenRange range) {
      project_range(batch, source, range, queue,
                    [&](const ProjectedBlock& key) { keep_key(key, range.begin); });
    });
  }

  void finish(const Batch& batch, const Activations& activations, Queue queue) override {
    for_each_range(batch.tokens, [&](TokenRange range) {
      finish_range(batch, range, keys_.address().as<float>(), activations, queue.threads);
    });
  }

  void forward(const Batch& batch, const RowSource& source, const Activations& activations,
               Queue queue) override {
    const int64_t history = batch.state && shape_.conv_history() > 0 ? batch.state.layout.length
                                                                     : shape_.conv_history();
    reserve_ranges(batch.tokens, std::min(batch.tokens, kRangeTokens + history), queue.threads);
    for_each_range(batch.tokens, [&](TokenRange range) {
      term_.slide({std::max<int64_t>(0, range.begin - history), range.begin});
      project_range(batch, source, range, queue, [&](const ProjectedBlock& key) {
        term_.take_key(key, range.begin, activations);
      });
      finish_range(batch, range, nullptr, activations, queue.threads);
    });
  }

 private:
  void reserve_ranges(int64_t tokens, int64_t window_tokens, int threads) {
    const int64_t range_tokens = std::min(tokens, kRangeTokens);
    row_ids_.reserve(threads, kFetchTokens * shape_.heads());
    rows_.reserve(threads, bytes_of(layer().dtype, kFetchTokens * shape_.embed_width()));
    row_buffers_.reserve(threads, shape_.row_width);
    projector_.reserve(range_tokens, threads);
    term_.reserve(window_tokens, range_tokens);
  }

  /// Gives [tokens.size(), embed_width] in the layer's dtype.
  const void* rows_of(const Batch& batch, const RowSource& source, TokenRange tokens, int worker) {
    if (source.rows) {
      return (source.rows + bytes_of(layer().dtype, tokens.begin * shape_.embed_width()))
          .as<void>();
    }
    RowRequest request = source.request;
    int64_t first = tokens.begin * shape_.heads();
    if (!request.ids && !request.gathered) {
      hash_tokens(batch, tokens.begin, tokens.end, row_ids_[worker]);
      request.ids = {{row_ids_[worker]}, sizeof(int64_t)};
      first = 0;
    }
    fetch_rows(isa_, request, first, first + tokens.size() * shape_.heads(), layer().dtype,
               rows_[worker], row_buffers_[worker]);
    return rows_[worker];
  }

  void project_range(const Batch& batch, const RowSource& source, TokenRange range, Queue queue,
                     FunctionRef<void(const ProjectedBlock&)> take_key) {
    // Waking takes longer than a few tokens' fetch. So every thread that the product will use has a
    // task here, if only an empty one.
    const int64_t piece = clamp(range.size() / (2 * queue.threads), 1, kFetchTokens);
    const int64_t woken = std::min<int64_t>(queue.threads, projector_.blocks());
    const int64_t tasks = std::max(ceil_div(range.size(), piece), woken);
    parallel_for(queue.threads, tasks, [&](int64_t task, int worker) {
      const int64_t begin = range.begin + task * piece;
      if (begin >= range.end) return;
      const TokenRange tokens{begin, std::min(range.end, begin + piece)};
      projector_.set_inputs(begin - range.begin, tokens.size(),
                            rows_of(batch, source, tokens, worker));
    });
    projector_.run(range.size(), queue.threads, [&](const ProjectedBlock& block) {
      if (block.part < shape_.streams) return take_key(block);
      term_.take_value(block, range.begin);
    });
  }

  void keep_key(const ProjectedBlock& key, int64_t range_begin) {
    float* to = keys_.address().as<float>() + (range_begin + key.first_token) * shape_.channels() +
                int64_t{key.part} * shape_.width + key.first;
    for (int64_t t = 0; t < key.tokens; ++t) {
      std::copy_n(key.sums + t * kSumsStride, key.count, to + t * shape_.channels());
    }
  }

  /// Writes the slots of sequences `begin` to `end`, as far as they are due in this range.
  void commit_sequences(const Batch& batch, int64_t begin, int64_t end, TokenRange range) const {
    for (int64_t b = begin; batch.state && b < end; ++b) {
      const Sequence sequence = sequence_at(batch, b);
      if (sequence.live) commit(batch, sequence, term_.conv_inputs(), range.begin, range.end);
    }
  }

  // A token's output needs the gates of the tokens before it, and those need a hidden state that
  // the output may overwrite; a slot is written after its last use. So there are three rounds.
  // Sequences do not depend on each other: where each is a small share of the range, one task takes
  // it through all three, while its data is in that thread's cache and with no wait in between.
  void finish_range(const Batch& batch, TokenRange range, const float* keys,
                    const Activations& activations, int threads) const {
    const int64_t first = sequence_index_of(batch, range.begin);
    const int64_t count = sequence_index_of(batch, range.end - 1) + 1 - first;
    const auto start_of = [&](int64_t i) {
      if (i == 0 || i == count) return i == 0 ? range.begin : range.end;
      return sequence_span(batch, first + i - 1).end;
    };
    int64_t longest = 0;
    for (int64_t i = 0; i < count; ++i) longest = std::max(longest, start_of(i + 1) - start_of(i));

    const int64_t streams = shape_.streams;
    const int64_t grain = kGrainElements / shape_.width;
    if (longest <= std::max<int64_t>(1, range.size() / (4 * threads))) {
      return parallel_ranges(threads, count, grain / streams, [&](int64_t begin, int64_t end) {
        const TokenRange tokens{start_of(begin), start_of(end)};
        term_.gate(batch, tokens, range.begin, keys, activations);
        term_.add(batch, tokens.begin * streams, tokens.end * streams, range.begin, activations);
        commit_sequences(batch, first + begin, first + end, range);
      });
    }
    parallel_ranges(threads, range.size(), grain, [&](int64_t begin, int64_t end) {
      term_.gate(batch, {range.begin + begin, range.begin + end}, range.begin, keys, activations);
    });
    parallel_ranges(threads, range.size() * streams, grain, [&](int64_t begin, int64_t end) {
      const int64_t row = range.begin * streams;
      term_.add(batch, row + begin, row + end, range.begin, activations);
    });
    parallel_ranges(threads, batch.state ? count : 0, 16, [&](int64_t begin, int64_t end) {
      commit_sequences(batch, first + begin, first + end, range);
    });
  }

  Isa isa_;
  const LayerShape& shape_;
  WorkerScratch<int64_t> row_ids_;    // [kFetchTokens, heads]
  WorkerScratch<uint8_t> rows_;       // [kFetchTokens, embed_width] in the layer's dtype
  WorkerScratch<float> row_buffers_;  // [row_width]
  Projector projector_;
  MemoryTerm term_;
  Scratch keys_;  // [tokens, streams, width] float32, from project() to finish()
};

class CpuLayer final : public DeviceLayer {
 public:
  CpuLayer(Isa isa, const MixerSetup& setup)
      : isa_(isa), layer_(setup.constants), projection_(isa, setup, choose_weights(setup)) {}

  std::unique_ptr<Pass> new_pass() override {
    return std::make_unique<CpuPass>(isa_, layer_, projection_);
  }

 private:
  Isa isa_;
  const LayerConstants& layer_;
  Projection projection_;
};

}  // namespace

std::unique_ptr<DeviceLayer> new_layer(Isa isa, const MixerSetup& setup) {
  return std::make_unique<CpuLayer>(isa, setup);
}

}  // namespace engram::cpu
