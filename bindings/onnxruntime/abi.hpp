// The part of ONNX Runtime's C ABI that the plug-in uses, as of API version 29 (release 1.29).
//
// Neither Debian 12 nor ONNX Runtime's wheels ship its header. The ABI only ever grows at the end
// of a table or a struct, so these positions hold for every later release.
// test_onnxruntime_interface.py holds each function that is declared here to the installed one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace engram::ort {

constexpr uint32_t kApiVersion = 29;

struct Status;  // null is success
struct Domain;
struct Env;
struct EpDevice;
struct ExternalInitializerInfo;
struct Graph;
struct GraphSupport;
struct HardwareDevice;
struct KernelContext;
struct KernelDef;
struct KernelDefBuilder;
struct KernelInfo;
struct KernelRegistry;
struct KeyValuePairs;
struct Logger;
struct MemoryInfo;
struct Node;
struct OpAttr;
struct Session;
struct SessionOptions;
struct TensorInfo;
struct TypeInfo;
struct Value;
struct ValueInfo;

/// Numbered as in ONNX's TensorProto.
using ElementType = int;
constexpr ElementType kAnyType = 0;
constexpr ElementType kFloat32 = 1;
constexpr ElementType kUint8 = 2;
constexpr ElementType kInt32 = 6;
constexpr ElementType kInt64 = 7;
constexpr ElementType kFloat16 = 10;
constexpr ElementType kBfloat16 = 16;
constexpr ElementType kFloat8E4M3 = 17;
constexpr ElementType kFloat8E4M3Fnuz = 18;
constexpr ElementType kFloat8E5M2 = 19;
constexpr ElementType kFloat8E5M2Fnuz = 20;
constexpr ElementType kUint4 = 21;
constexpr ElementType kInt4 = 22;
constexpr ElementType kFloat4E2M1 = 23;

/// Numbered as in OrtOpAttrType.
using AttributeType = int;
constexpr AttributeType kIntAttribute = 1;
constexpr AttributeType kFloatAttribute = 3;
constexpr AttributeType kStringAttribute = 5;

constexpr int kWarning = 2;  // levels of the log
constexpr int kFatal = 4;
constexpr int kFail = 1;  // error codes
constexpr int kInvalidArgument = 2;
constexpr int kCpu = 0;  // kinds of memory and of hardware
constexpr int kGpu = 1;

using Function = void (*)();
using Table = const Function*;

struct ApiBase {
  Table (*get_api)(uint32_t version);
  const char* (*get_version)();
};

// What the plug-in implements. A null callback is one that it lacks.

struct CustomOp {
  uint32_t version = kApiVersion;
  Function create_kernel_v1 = nullptr;
  const char* (*name)(const CustomOp*) = nullptr;
  const char* (*provider)(const CustomOp*) = nullptr;
  ElementType (*input_type)(const CustomOp*, size_t) = nullptr;
  size_t (*input_count)(const CustomOp*) = nullptr;
  ElementType (*output_type)(const CustomOp*, size_t) = nullptr;
  size_t (*output_count)(const CustomOp*) = nullptr;
  Function compute_v1 = nullptr;
  void (*destroy_kernel)(void*) = nullptr;
  int (*input_is_optional)(const CustomOp*, size_t) = nullptr;
  int (*output_is_optional)(const CustomOp*, size_t) = nullptr;
  int (*input_memory_type)(const CustomOp*, size_t) = nullptr;  // 0: the provider's own
  Function variadic[4] = {};
  Status* (*create_kernel)(const CustomOp*, Table, const KernelInfo*, void**) = nullptr;
  Status* (*compute)(void*, KernelContext*) = nullptr;
  Function infer_shapes = nullptr;
  int (*first_opset)(const CustomOp*) = nullptr;
  int (*last_opset)(const CustomOp*) = nullptr;
  Function rest[4] = {};
};

struct KernelImpl {
  uint32_t version = kApiVersion;
  uint32_t flags = 0;
  Status* (*compute)(KernelImpl*, KernelContext*) = nullptr;
  void (*release)(KernelImpl*) = nullptr;
  Function rest[2] = {};
};

struct NodeComputeInfo {
  uint32_t version = kApiVersion;
  Status* (*create_state)(NodeComputeInfo*, void* context, void** state) = nullptr;
  Status* (*compute)(NodeComputeInfo*, void* state, KernelContext*) = nullptr;
  void (*release_state)(NodeComputeInfo*, void* state) = nullptr;
  Function rest[4] = {};
};

struct Ep {
  uint32_t version = kApiVersion;
  const char* (*name)(const Ep*) = nullptr;
  Status* (*claim_nodes)(Ep*, const Graph*, GraphSupport*) = nullptr;
  Status* (*compile)(Ep*, const Graph**, const Node** fused, size_t, NodeComputeInfo**,
                     Node** saved) = nullptr;
  void (*release_compiled)(Ep*, NodeComputeInfo**, size_t) = nullptr;
  Function layouts_and_memory[8] = {};
  Status* (*kernel_registry)(Ep*, const KernelRegistry**) = nullptr;
  Function rest[12] = {};
};

struct EpFactory {
  uint32_t version = kApiVersion;
  const char* (*name)(const EpFactory*) = nullptr;
  const char* (*vendor)(const EpFactory*) = nullptr;
  Status* (*supported_devices)(EpFactory*, const HardwareDevice* const*, size_t, EpDevice**, size_t,
                               size_t*) = nullptr;
  Status* (*create_ep)(EpFactory*, const HardwareDevice* const*, const KeyValuePairs* const*,
                       size_t, const SessionOptions*, const Logger*, Ep**) = nullptr;
  void (*release_ep)(EpFactory*, Ep*) = nullptr;
  uint32_t (*vendor_id)(const EpFactory*) = nullptr;
  const char* (*version_text)(const EpFactory*) = nullptr;
  Function validate_compiled_model = nullptr;
  Function allocators[2] = {};
  Status* (*create_data_transfer)(EpFactory*, void**) = nullptr;
  bool (*is_stream_aware)(const EpFactory*) = nullptr;
  Function rest[8] = {};
};

// What the plug-in calls.

struct FusionOptions {
  uint32_t version = kApiVersion;
  bool drop_constant_initializers = false;
};

enum class Api : uint8_t { kCore, kEp };

/// Finds the tables, or tells why not. Every export calls it first.
Status* connect(const ApiBase* base) noexcept;
Table table(Api api);

/// Throws a failure as an engram::Error.
void check(Status* status);

/// Whether it is a success.
bool succeeded(Status* status);

/// The failure that is being handled, for ONNX Runtime.
Status* current_failure() noexcept;

/// What every callback runs its work in: no exception may reach ONNX Runtime.
template <class Body>
Status* guarded(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (...) {
    return current_failure();
  }
}

template <Api kApi, int kPosition, class Result, class... Args>
struct Entry {
  Result in(Table functions, Args... args) const {
    return reinterpret_cast<Result (*)(Args...)>(functions[kPosition])(args...);
  }
  Result operator()(Args... args) const { return in(table(kApi), args...); }
};

template <int kPosition, class Result, class... Args>
using Core = Entry<Api::kCore, kPosition, Result, Args...>;
template <int kPosition, class Result, class... Args>
using ForEps = Entry<Api::kEp, kPosition, Result, Args...>;

using Text = const char*;
using CreateKernel = Status* (*)(void* state, const KernelInfo*, KernelImpl**);

// These keep ONNX Runtime's names, so that its documentation can be searched for them.
// NOLINTBEGIN(readability-identifier-naming)
constexpr Core<0, Status*, int, Text> CreateStatus;
constexpr Core<2, Text, const Status*> GetErrorMessage;
constexpr Core<3, Status*, int, Text, Env**> CreateEnv;
constexpr Core<8, Status*, const Env*, const void*, size_t, const SessionOptions*, Session**>
    CreateSessionFromArray;
constexpr Core<10, Status*, SessionOptions**> CreateSessionOptions;
constexpr Core<12, Status*, const SessionOptions*, SessionOptions**> CloneSessionOptions;
constexpr Core<22, Status*, SessionOptions*, int> SetSessionLogSeverityLevel;
constexpr Core<23, Status*, SessionOptions*, int> SetSessionGraphOptimizationLevel;
constexpr Core<24, Status*, SessionOptions*, int> SetIntraOpNumThreads;
constexpr Core<26, Status*, Text, Domain**> CreateCustomOpDomain;
constexpr Core<27, Status*, Domain*, const CustomOp*> CustomOpDomain_Add;
constexpr Core<28, Status*, SessionOptions*, Domain*> AddCustomOpDomain;
constexpr Core<49, Status*, const MemoryInfo*, void*, size_t, const int64_t*, size_t, ElementType,
               Value**>
    CreateTensorWithDataAsOrtValue;
constexpr Core<55, Status*, const TypeInfo*, const TensorInfo**> CastTypeInfoToTensorInfo;
constexpr Core<60, Status*, const TensorInfo*, ElementType*> GetTensorElementType;
constexpr Core<61, Status*, const TensorInfo*, size_t*> GetDimensionsCount;
constexpr Core<62, Status*, const TensorInfo*, int64_t*, size_t> GetDimensions;
constexpr Core<69, Status*, int, int, MemoryInfo**> CreateCpuMemoryInfo;
constexpr Core<72, Status*, const MemoryInfo*, int*> MemoryInfoGetId;
constexpr Core<85, Status*, const KernelInfo*, Text, float*> KernelInfoGetAttribute_float;
constexpr Core<86, Status*, const KernelInfo*, Text, int64_t*> KernelInfoGetAttribute_int64;
constexpr Core<87, Status*, const KernelInfo*, Text, char*, size_t*> KernelInfoGetAttribute_string;
constexpr Core<88, Status*, const KernelContext*, size_t*> KernelContext_GetInputCount;
constexpr Core<89, Status*, const KernelContext*, size_t*> KernelContext_GetOutputCount;
constexpr Core<90, Status*, const KernelContext*, size_t, const Value**> KernelContext_GetInput;
constexpr Core<91, Status*, KernelContext*, size_t, const int64_t*, size_t, Value**>
    KernelContext_GetOutput;
constexpr Core<92, void, Env*> ReleaseEnv;
constexpr Core<93, void, Status*> ReleaseStatus;
constexpr Core<94, void, MemoryInfo*> ReleaseMemoryInfo;
constexpr Core<95, void, Session*> ReleaseSession;
constexpr Core<96, void, Value*> ReleaseValue;
constexpr Core<100, void, SessionOptions*> ReleaseSessionOptions;
constexpr Core<150, Status*, SessionOptions*, Text, const Value*> AddInitializer;
constexpr Core<193, Status*, const KernelContext*, void**> KernelContext_GetGPUComputeStream;
constexpr Core<194, Status*, const Value*, const MemoryInfo**> GetTensorMemoryInfo;
constexpr Core<225, void, const MemoryInfo*, int*> MemoryInfoGetDeviceType;
constexpr Core<230, Status*, const KernelInfo*, size_t*> KernelInfo_GetInputCount;
constexpr Core<231, Status*, const KernelInfo*, size_t*> KernelInfo_GetOutputCount;
constexpr Core<232, Status*, const KernelInfo*, size_t, char*, size_t*> KernelInfo_GetInputName;
constexpr Core<233, Status*, const KernelInfo*, size_t, char*, size_t*> KernelInfo_GetOutputName;
constexpr Core<237, Status*, const SessionOptions*, Text, int*> HasSessionConfigEntry;
constexpr Core<245, Status*, const KernelInfo*, const Logger**> KernelInfo_GetLogger;
constexpr Core<247, Status*, const Logger*, int, Text, Text, int, Text> Logger_LogMessage;
constexpr Core<249, Status*, const KernelInfo*, size_t, int*, const Value**>
    KernelInfoGetConstantInput_tensor;
constexpr Core<272, Status*, const OpAttr*, AttributeType, void*, size_t, size_t*> ReadOpAttr;
constexpr Core<289, Status*, const ValueInfo*, Text*> GetValueInfoName;
constexpr Core<290, Status*, const ValueInfo*, const TypeInfo**> GetValueInfoTypeInfo;
constexpr Core<297, Text, const KeyValuePairs*, Text> GetKeyValue;
constexpr Core<300, void, KeyValuePairs*> ReleaseKeyValuePairs;
constexpr Core<301, Status*, Env*, Text, Text> RegisterExecutionProviderLibrary;
constexpr Core<303, Status*, const Env*, const EpDevice* const**, size_t*> GetEpDevices;
constexpr Core<304, Status*, SessionOptions*, Env*, const EpDevice* const*, size_t, const Text*,
               const Text*, size_t>
    SessionOptionsAppendExecutionProvider_V2;
constexpr Core<307, int, const HardwareDevice*> HardwareDevice_Type;
constexpr Core<312, Text, const EpDevice*> EpDevice_EpName;
constexpr Core<317, Table> GetEpApi;
constexpr Core<323, Status*, const ValueInfo*, const Node**, size_t*> ValueInfo_GetValueProducer;
constexpr Core<324, Status*, const ValueInfo*, size_t*> ValueInfo_GetValueNumConsumers;
constexpr Core<325, Status*, const ValueInfo*, const Node**, int64_t*, size_t>
    ValueInfo_GetValueConsumers;
constexpr Core<326, Status*, const ValueInfo*, const Value**> ValueInfo_GetInitializerValue;
constexpr Core<327, Status*, const ValueInfo*, ExternalInitializerInfo**>
    ValueInfo_GetExternalInitializerInfo;
constexpr Core<330, Status*, const ValueInfo*, bool*> ValueInfo_IsGraphOutput;
constexpr Core<331, Status*, const ValueInfo*, bool*> ValueInfo_IsConstantInitializer;
constexpr Core<334, Status*, const Graph*, Text*> Graph_GetModelPath;
constexpr Core<336, Status*, const Graph*, size_t*> Graph_GetNumOperatorSets;
constexpr Core<337, Status*, const Graph*, Text*, int64_t*, size_t> Graph_GetOperatorSets;
constexpr Core<344, Status*, const Graph*, size_t*> Graph_GetNumNodes;
constexpr Core<345, Status*, const Graph*, const Node**, size_t> Graph_GetNodes;
constexpr Core<346, Status*, const Graph*, const Node**> Graph_GetParentNode;
constexpr Core<350, Status*, const Node*, Text*> Node_GetOperatorType;
constexpr Core<351, Status*, const Node*, Text*> Node_GetDomain;
constexpr Core<353, Status*, const Node*, size_t*> Node_GetNumInputs;
constexpr Core<354, Status*, const Node*, const ValueInfo**, size_t> Node_GetInputs;
constexpr Core<355, Status*, const Node*, size_t*> Node_GetNumOutputs;
constexpr Core<356, Status*, const Node*, const ValueInfo**, size_t> Node_GetOutputs;
constexpr Core<359, Status*, const Node*, size_t*> Node_GetNumAttributes;
constexpr Core<360, Status*, const Node*, const OpAttr**, size_t> Node_GetAttributes;
constexpr Core<363, Status*, const OpAttr*, AttributeType*> OpAttr_GetType;
constexpr Core<364, Status*, const OpAttr*, Text*> OpAttr_GetName;
constexpr Core<369, void, ExternalInitializerInfo*> ReleaseExternalInitializerInfo;
constexpr Core<378, Status*, const Value*, const void**> GetTensorData;
constexpr Core<379, Status*, const SessionOptions*, KeyValuePairs**> GetSessionOptionsConfigEntries;
constexpr Core<391, Status*, const KernelInfo*, KeyValuePairs**> KernelInfo_GetConfigEntries;
constexpr Core<414, Status*, const Value*, ElementType*, const int64_t**, size_t*>
    GetTensorElementTypeAndShapeDataReference;

constexpr ForEps<0, Status*, EpFactory*, const HardwareDevice*, const KeyValuePairs*,
                 const KeyValuePairs*, EpDevice**>
    CreateEpDevice;
constexpr ForEps<2, Status*, GraphSupport*, const Node* const*, size_t, const FusionOptions*>
    EpGraphSupportInfo_AddNodesToFuse;
constexpr ForEps<3, Status*, GraphSupport*, const Node*> EpGraphSupportInfo_AddSingleNode;
constexpr ForEps<18, Status*, KernelRegistry**> CreateKernelRegistry;
constexpr ForEps<20, Status*, KernelRegistry*, const KernelDef*, CreateKernel, void*>
    KernelRegistry_AddKernel;
constexpr ForEps<21, Status*, KernelDefBuilder**> CreateKernelDefBuilder;
constexpr ForEps<22, void, KernelDefBuilder*> ReleaseKernelDefBuilder;
constexpr ForEps<23, Status*, KernelDefBuilder*, Text> KernelDefBuilder_SetOperatorType;
constexpr ForEps<24, Status*, KernelDefBuilder*, Text> KernelDefBuilder_SetDomain;
constexpr ForEps<25, Status*, KernelDefBuilder*, int, int> KernelDefBuilder_SetSinceVersion;
constexpr ForEps<26, Status*, KernelDefBuilder*, Text> KernelDefBuilder_SetExecutionProvider;
constexpr ForEps<32, Status*, KernelDefBuilder*, KernelDef**> KernelDefBuilder_Build;
constexpr ForEps<33, void, KernelDef*> ReleaseKernelDef;
constexpr ForEps<41, Status*, GraphSupport*, const Node*, const KernelDef**>
    EpGraphSupportInfo_LookUpKernel;
constexpr ForEps<43, Status*, const KernelInfo*, const Ep**> KernelInfo_GetEp;
// NOLINTEND(readability-identifier-naming)

/// The result of an entry whose last argument receives one.
template <class T, class Call, class... Args>
T get(Call call, Args... args) {
  T result{};
  check(call(args..., &result));
  return result;
}

/// The results of a pair of entries, of which the first counts what the second lists.
template <class T, class Count, class List, class Owner>
std::vector<const T*> get_all(Count count, List list, const Owner* owner) {
  std::vector<const T*> results(get<size_t>(count, owner));
  if (!results.empty()) check(list(owner, results.data(), results.size()));
  return results;
}

template <class T, class Release>
std::unique_ptr<T, Release> own(T* object, Release release) {
  return {object, release};
}

}  // namespace engram::ort
