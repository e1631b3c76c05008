// The mixer. A call goes through its tokens range by range: fetch, project, add the memory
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

class CpuMixer final : public HostMixerKernels {
 public:
  CpuMixer(Isa with, const MixerSetup& setup)
      : HostMixerKernels(setup),
        isa(with),
        table(with),
        tail(tail_kernels(with, setup.constants.dtype)),
        projection(with, setup) {}

  void plan(const MixerCall& call, Scratch& scratch) const override;
  void project(const MixerCall& call, const RowSource& source, Queue queue) const override;
  void finish(const MixerCall& call, const Activations& activations, Queue queue) const override;
  void forward(const MixerCall& call, const RowSource& source, const Activations& activations,
               Queue queue) const override;

  Isa isa;
  CpuTable table;
  TailKernels tail;
  Projection projection;
};

/// One call, with its arrays.
class Run {
 public:
  Run(const CpuMixer& mixer, const MixerCall& call, Scratch& scratch)
      : mixer_(mixer),
        shape_(mixer.constants().shape),
        dtype_(mixer.constants().dtype),
        history_(call.batch.state && shape_.conv_history() > 0 ? call.batch.state.layout.length
                                                               : shape_.conv_history()),
        row_ids_(scratch, call.threads, kFetchTokens * shape_.heads()),
        rows_(scratch, call.threads, bytes_of(dtype_, kFetchTokens * shape_.embed_width())),
        projector_(mixer.isa, mixer.constants(), mixer.projection,
                   std::min(call.batch.tokens, kRangeTokens), call.threads, scratch),
        term_(mixer.isa, mixer.constants(),
              call.prefetched ? call.batch.tokens
                              : std::min(call.batch.tokens, kRangeTokens + history_),
              std::min(call.batch.tokens, kRangeTokens), scratch),
        keys_(scratch.host_array<float>(call.prefetched ? call.batch.tokens * shape_.channels()
                                                        : 0)) {}

  void project(const Batch& batch, const RowSource& source, Queue queue) {
    for_each_range(batch.tokens, [&](TokenRange range) {
      project_range(batch, source, range, queue,
                    [&](const ProjectedBlock& key) { keep_key(key, range.begin); });
    });
  }

  void finish(const Batch& batch, const Activations& activations, Queue queue) const {
    for_each_range(batch.tokens, [&](TokenRange range) {
      finish_range(batch, range, keys_, activations, queue.threads);
    });
  }

  void forward(const Batch& batch, const RowSource& source, const Activations& activations,
               Queue queue) {
    for_each_range(batch.tokens, [&](TokenRange range) {
      term_.slide({std::max<int64_t>(0, range.begin - history_), range.begin});
      project_range(batch, source, range, queue, [&](const ProjectedBlock& key) {
        term_.take_key(key, range.begin, activations);
      });
      finish_range(batch, range, nullptr, activations, queue.threads);
    });
  }

 private:
  /// Gives [tokens.size(), embed_width] in the layer's dtype.
  const void* rows_of(const Batch& batch, RowSource source, TokenRange tokens, int worker) {
    if (source.kind == RowSource::Kind::kDense) {
      return (source.dense + bytes_of(dtype_, tokens.begin * shape_.embed_width())).as<void>();
    }
    int64_t first = tokens.begin * shape_.heads();
    if (source.kind == RowSource::Kind::kHashed) {
      mixer_.hash().hash_tokens(batch, tokens.begin, tokens.end, row_ids_[worker]);
      source.kind = RowSource::Kind::kById;
      source.ids = {{row_ids_[worker]}, sizeof(int64_t)};
      first = 0;
    }
    mixer_.table.dequantize(source, first, first + tokens.size() * shape_.heads(), dtype_,
                            rows_[worker]);
    return rows_[worker];
  }

  /// Gives the projection's inputs: `rows`, or their norms while they are still in cache.
  const void* inputs_of(const void* rows, int64_t tokens, int worker) {
    const MixerConstants& layer = mixer_.constants();
    if (layer.row_norm.empty()) return rows;
    const int64_t bytes = bytes_of(dtype_, shape_.embed_width());
    for (int64_t t = 0; t < tokens; ++t) {
      mixer_.tail.normalize_rows(static_cast<const uint8_t*>(rows) + t * bytes, shape_.heads(),
                                 shape_.row_width, layer.row_norm.data(), layer.epsilon,
                                 rows_[worker] + t * bytes);
    }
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
      const void* rows = rows_of(batch, source, tokens, worker);
      projector_.set_inputs(begin - range.begin, tokens.size(),
                            inputs_of(rows, tokens.size(), worker));
    });
    projector_.run(range.size(), queue.threads, [&](const ProjectedBlock& block) {
      if (block.part < shape_.streams) return take_key(block);
      term_.take_value(block, range.begin);
    });
  }

  void keep_key(const ProjectedBlock& key, int64_t range_begin) {
    float* to = keys_ + (range_begin + key.first_token) * shape_.channels() +
                int64_t{key.part} * shape_.width + key.first;
    for (int64_t t = 0; t < key.tokens; ++t) {
      std::copy_n(key.sums + t * kSumsStride, key.count, to + t * shape_.channels());
    }
  }

  /// Writes the slots of sequences `begin` to `end`, as far as they are due in this range.
  void commit_sequences(const Batch& batch, int64_t begin, int64_t end, TokenRange range) const {
    for (int64_t b = begin; batch.state && b < end; ++b) {
      const Sequence sequence = sequence_at(batch, b);
      if (sequence.live)
        mixer_.commit(batch, sequence, term_.conv_inputs(), range.begin, range.end);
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

  const CpuMixer& mixer_;
  const LayerShape& shape_;
  DType dtype_;
  int64_t history_;                 // tokens before a range that its tail reads
  WorkerScratch<int64_t> row_ids_;  // [kFetchTokens, heads]
  WorkerScratch<uint8_t> rows_;     // [kFetchTokens, embed_width] in the layer's dtype
  Projector projector_;
  MemoryTerm term_;
  float* keys_;  // [tokens, streams, width], from project() to finish()
};

void CpuMixer::plan(const MixerCall& call, Scratch& scratch) const {
  const Run run(*this, call, scratch);
}

void CpuMixer::project(const MixerCall& call, const RowSource& source, Queue queue) const {
  Scratch scratch = call.scratch;
  Run(*this, call, scratch).project(call.batch, source, queue);
}

void CpuMixer::finish(const MixerCall& call, const Activations& activations, Queue queue) const {
  Scratch scratch = call.scratch;
  Run(*this, call, scratch).finish(call.batch, activations, queue);
}

void CpuMixer::forward(const MixerCall& call, const RowSource& source,
                       const Activations& activations, Queue queue) const {
  Scratch scratch = call.scratch;
  Run(*this, call, scratch).forward(call.batch, source, activations, queue);
}

}  // namespace

std::unique_ptr<MixerKernels> new_mixer(Isa isa, const MixerSetup& setup) {
  return std::make_unique<CpuMixer>(isa, setup);
}

}  // namespace engram::cpu
