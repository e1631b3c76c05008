#include "kernel.hpp"

#include <atomic>
#include <list>
#include <variant>

#include "node.hpp"

namespace engram::ort {
namespace {

/// An attribute, with the member of Args that it fills.
template <class Args>
struct Field {
  const char* name;
  std::variant<int64_t Args::*, bool Args::*, float Args::*, const char * Args::*> member;
  bool required = false;

  Attribute attribute() const {
    constexpr AttributeType kTypes[] = {kIntAttribute, kIntAttribute, kFloatAttribute,
                                        kStringAttribute};
    return {name, kTypes[member.index()], required, std::holds_alternative<bool Args::*>(member)};
  }
};

/// Where a node's inputs, in order, and its attributes go.
template <class Args>
struct Members {
  std::vector<Tensor Args::*> inputs;
  std::vector<Field<Args>> attributes;
};

template <const auto& kOperator, class Args>
class KernelOf final : public Kernel {
 public:
  KernelOf(const Members<Args>& members, const KernelInfo* node, int32_t threads)
      : inputs_(members.inputs), threads_(threads) {
    for (const Field<Args>& field : members.attributes) {
      if (field.required) expect_attribute(node, field.name);
      std::visit([&](auto member) { read(node, field.name, attributes_.*member); }, field.member);
    }
    if constexpr (kIsHash) has_constant_sizes_ = is_constant_input(node, /*vocab_sizes*/ 2);
  }
  KernelOf(const KernelOf&) = delete;
  KernelOf& operator=(const KernelOf&) = delete;

  void compute(KernelContext* context) const override {
    Args args = attributes_;
    for (size_t i = 0; i < inputs_.size(); ++i) args.*inputs_[i] = input(context, i);
    // Checking sizes on a GPU waits for its stream, so constant ones are checked only once.
    if constexpr (kIsHash) args.vocab_sizes_checked = has_constant_sizes_ && has_run_;
    kOperator(
        args, outputs(context, kOperator.plan(args)),
        {.threads = threads_, .stream = get<void*>(KernelContext_GetGPUComputeStream, context)});
    if constexpr (kIsHash) has_run_ = true;
  }

 private:
  static constexpr bool kIsHash = std::is_same_v<Args, ops::HashArgs>;

  void read(const KernelInfo* node, const char* name, auto& number) {
    read_attribute(node, name, number);
  }

  void read(const KernelInfo* node, const char* name, const char*& text) {
    std::string& kept = texts_.emplace_back(text);
    read_attribute(node, name, kept);
    text = kept.c_str();
  }

  std::vector<Tensor Args::*> inputs_;
  int32_t threads_;
  Args attributes_;
  std::list<std::string> texts_;  // attributes_ points into them
  bool has_constant_sizes_ = false;
  mutable std::atomic<bool> has_run_ = false;
};

/// One list says both what is read and what is known, so no attribute passes without being read.
template <const auto& kOperator, class Args>
Operator describe(const char* name, std::string_view inputs, std::string_view outputs,
                  const std::vector<ElementType>& types, const Members<Args>& members) {
  Operator op{name, inputs, outputs, types, {}, [members](const KernelInfo* node, int32_t threads) {
                return std::make_unique<KernelOf<kOperator, Args>>(members, node, threads);
              }};
  for (const Field<Args>& field : members.attributes) op.attributes.push_back(field.attribute());
  return op;
}

std::vector<Operator> describe_all() {
  using Hash = ops::HashArgs;
  using Gate = ops::GateArgs;
  using Gather = ops::GatherArgs;
  using Conv = ops::ConvArgs;
  const std::vector<ElementType> ids = {kInt32, kInt64};
  const std::vector<ElementType> floats = {kFloat32, kFloat16, kBfloat16};
  const Field<Hash> order{"max_ngram_size", &Hash::max_ngram_size, true};
  const Field<Hash> heads{"n_head_per_ngram", &Hash::n_head_per_ngram, true};
  const Field<Hash> pad{"pad_id", &Hash::pad_id, true};
  const Field<Hash> reset{"reset_on_eos", &Hash::reset_on_eos};
  const Field<Conv> activation{"activation", &Conv::activation};
  const Field<Conv> dilation{"dilation", &Conv::dilation};
  const Field<Conv> capacity{"state_update_capacity", &Conv::state_update_capacity};
  const std::vector dense_inputs{&Conv::input, &Conv::weight, &Conv::bias, &Conv::past_state};
  Operator standard = describe<ops::causal_conv_with_state, Conv>(
      "CausalConvWithState", "TTtt", "TT", floats, {dense_inputs, {activation}});
  standard.domain = "";
  standard.opset = 27;
  return {
      standard,
      describe<ops::ngram_hash_mapping, Hash>(
          "NGramHashMapping", "TTTttti", "Tt", ids,
          {{&Hash::input_ids, &Hash::multipliers, &Hash::vocab_sizes, &Hash::past_ids,
            &Hash::head_offsets, &Hash::eos_token_id, &Hash::segment_ids},
           {order, heads, pad, reset}}),
      describe<ops::varlen_ngram_hash_mapping, Hash>(
          "VarlenNGramHashMapping", "TTTItttiii", "Ttit", ids,
          {{&Hash::input_ids, &Hash::multipliers, &Hash::vocab_sizes,
            &Hash::cumulative_sequence_length, &Hash::past_ids, &Hash::head_offsets,
            &Hash::eos_token_id, &Hash::segment_ids, &Hash::past_segment_ids, &Hash::capture_count},
           {order, heads, pad, reset, {"state_update_capacity", &Hash::state_update_capacity}}}),
      describe<ops::engram_gate, Gate>(
          "EngramGate", "TTTTTt", "Tt", floats,
          {{&Gate::key, &Gate::query, &Gate::value, &Gate::key_norm_scale, &Gate::query_norm_scale,
            &Gate::conv_norm_scale},
           {{"epsilon", &Gate::epsilon}}}),
      describe<ops::gather_block_quantized, Gather>(
          "GatherBlockQuantized", "QNTq", "T", floats,
          {{&Gather::data, &Gather::indices, &Gather::scales, &Gather::zero_points},
           {{"gather_axis", &Gather::gather_axis},
            {"quantize_axis", &Gather::quantize_axis},
            {"block_size", &Gather::block_size},
            {"bits", &Gather::bits}}}),
      describe<ops::causal_conv_with_state, Conv>(
          "CausalConvWithState", "TTtt", "TTt", floats,
          {dense_inputs,
           {activation,
            dilation,
            capacity,
            {"channels_last", &Conv::channels_last},
            {"state_window", &Conv::state_window},
            {"state_channels_last", &Conv::state_channels_last},
            {"state_length", &Conv::state_length},
            {"input_channels", &Conv::input_channels},
            {"input_channel_offset", &Conv::input_channel_offset}}}),
      describe<ops::varlen_causal_conv_with_state, Conv>(
          "VarlenCausalConvWithState", "TTItTi", "TTt", floats,
          {{&Conv::input, &Conv::weight, &Conv::cumulative_sequence_length, &Conv::bias,
            &Conv::past_state, &Conv::capture_count},
           {activation, dilation, capacity}}),
  };
}

}  // namespace

const std::vector<Operator>& operators() {
  // Never destroyed: a session may outlive static objects.
  static const auto* const all = new std::vector(describe_all());
  return *all;
}

void refuse(const Operator& op, const std::string& cause) {
  throw Error(ENGRAM_ERROR_VALUE, std::string("a node of ") + op.name + " is refused: " + cause);
}

}  // namespace engram::ort
