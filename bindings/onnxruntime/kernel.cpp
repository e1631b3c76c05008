#include "kernel.hpp"

#include "node.hpp"

namespace engram::ort {
namespace {

void read_attributes(const KernelInfo* node, ops::HashArgs& args, std::string& /*text*/) {
  args.max_ngram_size = required_attribute(node, "max_ngram_size");
  args.n_head_per_ngram = required_attribute(node, "n_head_per_ngram");
  args.pad_id = required_attribute(node, "pad_id");
  read_attribute(node, "reset_on_eos", args.reset_on_eos);
  read_attribute(node, "state_update_capacity", args.state_update_capacity);
}

void read_attributes(const KernelInfo* node, ops::GateArgs& args, std::string& /*text*/) {
  read_attribute(node, "epsilon", args.epsilon);
}

void read_attributes(const KernelInfo* node, ops::GatherArgs& args, std::string& /*text*/) {
  read_attribute(node, "gather_axis", args.gather_axis);
  read_attribute(node, "quantize_axis", args.quantize_axis);
  read_attribute(node, "block_size", args.block_size);
  read_attribute(node, "bits", args.bits);
}

void expect_default(const KernelInfo* node, const std::string& name, int64_t only) {
  int64_t value = only;
  read_attribute(node, name.c_str(), value);
  if (value == only) return;
  throw Error(ENGRAM_ERROR_VALUE, name + ": it is " + std::to_string(value) +
                                      ", but FlashEngram takes only " + std::to_string(only));
}

/// `args` points into `activation` afterwards.
void read_attributes(const KernelInfo* node, ops::ConvArgs& args, std::string& activation) {
  expect_default(node, "ndim", 1);
  expect_default(node, "state_window", 0);
  activation = args.activation;
  read_attribute(node, "activation", activation);
  args.activation = activation.c_str();
  read_attribute(node, "dilation", args.dilation);
  read_attribute(node, "channels_last", args.channels_last);
  read_attribute(node, "state_update_capacity", args.state_update_capacity);
}

/// kInputs are the members of Args that a node's inputs fill, in order.
template <const auto& kOperator, class Args, Tensor Args::*... kInputs>
class KernelOf final : public Kernel {
 public:
  KernelOf(const KernelInfo* node, int32_t threads) : threads_(threads) {
    read_attributes(node, attributes_, text_);
  }
  KernelOf(const KernelOf&) = delete;
  KernelOf& operator=(const KernelOf&) = delete;

  void compute(KernelContext* context) const override {
    Args args = attributes_;
    size_t index = 0;
    ((args.*kInputs = input(context, index++)), ...);
    kOperator(
        args, outputs(context, kOperator.plan(args)),
        {.threads = threads_, .stream = get<void*>(KernelContext_GetGPUComputeStream, context)});
  }

 private:
  int32_t threads_;
  Args attributes_;
  std::string text_;
};

template <const auto& kOperator, class Args, Tensor Args::*... kInputs>
std::unique_ptr<Kernel> make(const KernelInfo* node, int32_t threads) {
  return std::make_unique<KernelOf<kOperator, Args, kInputs...>>(node, threads);
}

using Hash = ops::HashArgs;
using Gate = ops::GateArgs;
using Gather = ops::GatherArgs;
using Conv = ops::ConvArgs;

constexpr ElementType kIds[] = {kInt32, kInt64};
constexpr ElementType kFloats[] = {kFloat32, kFloat16, kBfloat16};

constexpr Operator kOperators[] = {
    {"NGramHashMapping", "TTTttti", "Tt", kIds,
     make<ops::ngram_hash_mapping, Hash, &Hash::input_ids, &Hash::multipliers, &Hash::vocab_sizes,
          &Hash::past_ids, &Hash::head_offsets, &Hash::eos_token_id, &Hash::segment_ids>},
    {"VarlenNGramHashMapping", "TTTItttiii", "Ttit", kIds,
     make<ops::varlen_ngram_hash_mapping, Hash, &Hash::input_ids, &Hash::multipliers,
          &Hash::vocab_sizes, &Hash::cumulative_sequence_length, &Hash::past_ids,
          &Hash::head_offsets, &Hash::eos_token_id, &Hash::segment_ids, &Hash::past_segment_ids,
          &Hash::capture_count>},
    {"EngramGate", "TTTTTt", "Tt", kFloats,
     make<ops::engram_gate, Gate, &Gate::key, &Gate::query, &Gate::value, &Gate::key_norm_scale,
          &Gate::query_norm_scale, &Gate::conv_norm_scale>},
    {"GatherBlockQuantized", "AATa", "T", kFloats,
     make<ops::gather_block_quantized, Gather, &Gather::data, &Gather::indices, &Gather::scales,
          &Gather::zero_points>},
    {"CausalConvWithState", "TTtt", "Tt", kFloats,
     make<ops::causal_conv_with_state, Conv, &Conv::input, &Conv::weight, &Conv::bias,
          &Conv::past_state>},
    {"VarlenCausalConvWithState", "TTItTi", "Ttt", kFloats,
     make<ops::varlen_causal_conv_with_state, Conv, &Conv::input, &Conv::weight,
          &Conv::cumulative_sequence_length, &Conv::bias, &Conv::past_state, &Conv::capture_count>},
};

}  // namespace

std::span<const Operator> operators() { return kOperators; }

}  // namespace engram::ort
