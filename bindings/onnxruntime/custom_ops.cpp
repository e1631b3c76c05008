// The plug-in as a library of custom operators. They replace ONNX Runtime's own of the same names
// inside its CPU and CUDA providers, and so share those providers' memory and streams.
#include <cctype>
#include <deque>

#include "checker.hpp"
#include "environment.hpp"
#include "provider.hpp"
#include "settings.hpp"
#include "surveyed.hpp"

namespace engram::ort {
namespace {

// flash_engram.onnxruntime sets it. Python drops the providers of a session's options if it is
// given a list, so that function puts ours in the list.
constexpr const char* kListsCheckerEntry = "flash_engram.lists_checker";

/// One kernel, with the signature that ONNX Runtime is told.
struct Variant : CustomOp {
  const Operator& op;
  const char* provider_name;
  std::string_view release;  // of ONNX Runtime
  int opset;
  std::string_view inputs = {};
  std::string_view outputs = {};
  ElementType type = kAnyType;

  ElementType type_of(char letter) const {
    if (std::toupper(letter) == 'T') return type;
    return std::toupper(letter) == 'I' ? kInt32 : kAnyType;
  }
};

const Variant& of(const CustomOp* op) { return *static_cast<const Variant*>(op); }

std::unique_ptr<Kernel> new_kernel(const Variant& variant, const KernelInfo* node) {
  const bool checked = was_checked(node, variant.op);
  if (is_surveyed(variant.release)) {
    expect_known(node, variant.op);
  } else if (!checked) {
    refuse(variant.op, "on ONNX Runtime " + std::string(variant.release) + " only " + kCheckerName +
                           " can check its attributes, and the session lacks it; in Python, use " +
                           "flash_engram.onnxruntime.session");
  }
  return variant.op.new_kernel(node, Settings(node).threads);
}

constexpr CustomOp kCallbacks{
    .name = [](const CustomOp* v) { return of(v).op.name; },
    .provider = [](const CustomOp* v) { return of(v).provider_name; },
    .input_type = [](const CustomOp* v, size_t i) { return of(v).type_of(of(v).inputs[i]); },
    .input_count = [](const CustomOp* v) { return of(v).inputs.size(); },
    .output_type = [](const CustomOp* v, size_t i) { return of(v).type_of(of(v).outputs[i]); },
    .output_count = [](const CustomOp* v) { return of(v).outputs.size(); },
    .destroy_kernel = [](void* kernel) { delete static_cast<Kernel*>(kernel); },
    .input_is_optional = [](const CustomOp* v, size_t i) { return +is_optional(of(v).inputs[i]); },
    .output_is_optional = [](const CustomOp* v,
                             size_t i) { return +is_optional(of(v).outputs[i]); },
    .input_memory_type = [](const CustomOp*, size_t) { return 0; },
    .create_kernel =
        [](const CustomOp* v, Table, const KernelInfo* node, void** kernel) {
          return guarded([&] { *kernel = new_kernel(of(v), node).release(); });
        },
    .compute =
        [](void* kernel, KernelContext* context) {
          return guarded([&] { static_cast<const Kernel*>(kernel)->compute(context); });
        },
    .first_opset = [](const CustomOp* v) { return of(v).opset; },
    .last_opset = [](const CustomOp* v) { return of(v).opset; }};

constexpr int kLastOpset = 1000;
constexpr const char* kProviders[] = {"CPUExecutionProvider", "CUDAExecutionProvider"};

/// ONNX Runtime makes a schema from the first variant of a name. That schema lets any attribute
/// pass, and would hide the release's own, which does not. So the first variant is of the next
/// version of the domain, where it has no arrays and so refuses every node. In ONNX's own
/// domain, whose next version exists, it is of the last that a custom domain can have. The others
/// have no arrays either, and therefore fit a node of any types.
void add_under_its_schema(std::deque<Variant>& variants, const Operator& op,
                          std::string_view release) {
  variants.push_back(
      {kCallbacks, op, kProviders[0], release, op.is_standard() ? kLastOpset : op.opset + 1});
  for (const char* provider : kProviders) {
    variants.push_back({kCallbacks, op, provider, release, op.opset});
  }
}

/// ONNX Runtime infers an output's type only from a kernel with fixed types, so each has its own.
void add_with_our_schema(std::deque<Variant>& variants, const Operator& op,
                         std::string_view release) {
  for (const char* provider : kProviders) {
    for (const ElementType type : op.types) {
      variants.push_back({kCallbacks, op, provider, release, kOpset, op.inputs, op.outputs, type});
    }
  }
}

/// Sessions point into them, so they last as long as the process.
std::vector<Domain*> new_domains(std::string_view release) {
  static auto* const variants = new std::deque<Variant>;
  // These lack some of the operators, or parts of them. No older one gets this far.
  const bool lacks_schemas = release.starts_with("1.29.") || release.starts_with("1.30.");
  variants->clear();  // of an attempt that failed
  for (const Operator& op : operators()) {
    const bool is_ours = lacks_schemas && !op.is_standard();
    (is_ours ? add_with_our_schema : add_under_its_schema)(*variants, op, release);
  }
  auto* contrib = get<Domain*>(CreateCustomOpDomain, kDomain);
  auto* standard = get<Domain*>(CreateCustomOpDomain, "");
  for (const Variant& variant : *variants) {
    check(CustomOpDomain_Add(variant.op.is_standard() ? standard : contrib, &variant));
  }
  return {contrib, standard};
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): ONNX Runtime looks for this name
extern "C" __attribute__((visibility("default"))) Status* RegisterCustomOps(SessionOptions* options,
                                                                            const ApiBase* base) {
  if (Status* failure = connect(base)) return failure;
  return guarded([&] {
    const std::string_view release = base->get_version();  // a constant of ONNX Runtime
    if (get<int>(HasSessionConfigEntry, options, kListsCheckerEntry) == 0) {
      if (Settings(options).table) add_provider(options, kProviderName, "only_tables");
      if (!is_surveyed(release)) add_provider(options, kCheckerName);
    }
    static const std::vector<Domain*> domains = new_domains(release);
    for (Domain* domain : domains) check(AddCustomOpDomain(options, domain));
  });
}

}  // namespace engram::ort
