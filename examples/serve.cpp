// Continuous batching with speculative decoding, around one Engram layer.
//
//     serve CHECKPOINT [DEVICE]
//
// The rest of the model is left out: each request's text is fixed in advance, and a draft guesses
// it or not at random. At the end every output is compared with the request run alone and whole.
#include <cmath>
#include <deque>
#include <iostream>
#include <random>

#include "engram/engram.hpp"

namespace {

constexpr int32_t kSlots = 4;
constexpr int32_t kDraft = 3;
constexpr int64_t kChunk = 16;

struct Request {
  std::vector<int32_t> text;
  int64_t prompt_length = 0;
  int64_t done = 0;  // tokens that were accepted
  int32_t slot = -1;
  std::vector<float> output;
};

/// The arrays of one step: prefill chunks and drafts side by side.
struct Step {
  std::vector<int32_t> ids;
  std::vector<int32_t> offsets{0};
  std::vector<int32_t> slots;
  std::vector<int64_t> past_lengths;
  std::vector<int32_t> rejected;

  void add(const Request& request, std::mt19937& random) {
    const bool prefill = request.done < request.prompt_length;
    const int64_t end = prefill ? std::min(request.done + kChunk, request.prompt_length)
                                : std::min(request.done + 1 + kDraft, std::ssize(request.text));
    const auto wrong = static_cast<int32_t>(prefill ? 0 : random() % (end - request.done));
    for (int64_t t = request.done; t < end; ++t) {
      ids.push_back(t < end - wrong ? request.text[t] : request.text[t] + 1);
    }
    offsets.push_back(static_cast<int32_t>(ids.size()));
    slots.push_back(request.slot);
    // From this count a slot forgets a rejected draft, or the request that it served before.
    past_lengths.push_back(request.done);
    rejected.push_back(wrong);
  }
};

/// Stands for the decoder layers before the Engram layer.
std::vector<float> earlier_layers(const std::vector<int32_t>& ids, int64_t channels) {
  std::vector<float> hidden;
  for (const int32_t id : ids) {
    for (int64_t i = 0; i < channels; ++i)
      hidden.push_back(std::sin(static_cast<float>(id + i)) / 100);
  }
  return hidden;
}

void serve(const engram::Layer& layer, int64_t channels, std::vector<Request>& requests,
           std::mt19937& random) {
  engram::State state = layer.new_state({.slots = kSlots, .max_rollback = kDraft});
  layer.reserve(kSlots * kChunk, kSlots);
  std::deque<int32_t> free_slots = {0, 1, 2, 3};
  std::vector<Request*> running;
  for (auto next = requests.begin(); next != requests.end() || !running.empty();) {
    for (; next != requests.end() && !free_slots.empty(); ++next, free_slots.pop_front()) {
      next->slot = free_slots.front();
      running.push_back(&*next);
    }
    Step step;
    for (const Request* request : running) step.add(*request, random);

    const engram::Pending pending = layer.prefetch({.input_ids = step.ids,
                                                    .cu_seqlens = step.offsets,
                                                    .state = &state,
                                                    .slots = step.slots,
                                                    .past_lengths = step.past_lengths});
    std::vector<float> hidden = earlier_layers(step.ids, channels);
    layer.apply(pending, {.hidden = {hidden, {std::ssize(step.ids), channels}}});

    for (size_t b = 0; b < running.size(); ++b) {
      Request& request = *running[b];
      const int64_t accepted = step.offsets[b + 1] - step.offsets[b] - step.rejected[b];
      const auto first = hidden.begin() + step.offsets[b] * channels;
      request.output.insert(request.output.end(), first, first + accepted * channels);
      request.done += accepted;
      if (request.done == std::ssize(request.text)) free_slots.push_back(request.slot);
    }
    std::erase_if(running, [](const Request* r) { return r->done == std::ssize(r->text); });
  }
}

double error_against_whole(const engram::Layer& layer, int64_t channels, const Request& request) {
  std::vector<float> whole = earlier_layers(request.text, channels);
  layer.forward({.input_ids = {request.text, {1, request.done}}},
                {.hidden = {whole, {1, request.done, channels}}});
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < whole.size(); ++i) {
    error += std::pow(request.output[i] - whole[i], 2);
    norm += std::pow(whole[i], 2);
  }
  return std::sqrt(error / norm);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::invalid_argument("usage: serve CHECKPOINT [DEVICE]");
  const auto layer =
      engram::Layer::load(argv[1], {.device = argc > 2 ? argv[2] : "cpu", .dtype = ENGRAM_FLOAT32});
  const engram_layer_info info = layer.info();
  const int64_t channels = int64_t{info.streams} * info.width;

  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): every run is the same
  std::vector<Request> requests(10);
  for (Request& request : requests) {
    request.prompt_length = static_cast<int64_t>(1 + random() % 40);
    request.text.resize(request.prompt_length + 20);
    for (int32_t& id : request.text) id = static_cast<int32_t>(random() % (info.vocab_size - 1));
  }
  serve(layer, channels, requests, random);
  layer.check();

  int agreeing = 0;
  for (const Request& request : requests) {
    if (error_against_whole(layer, channels, request) <= 1e-4) ++agreeing;
  }
  std::cout << agreeing << " of " << requests.size() << " requests equal their whole runs\n";
  return agreeing == std::ssize(requests) ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
