#include "engram/base.h"

#include "backends/registry/devices.hpp"
#include "base/threads.hpp"
#include "c_api/boundary.hpp"

using engram::guarded;
using engram::required;

const char* engram_version() { return ENGRAM_VERSION; }

const char* engram_dtype_name(int32_t dtype) {
  return engram::name_of(static_cast<engram::DType>(dtype));
}

engram_status engram_dtype_from_name(const char* name, int32_t* dtype) {
  return guarded([&] {
    required("dtype", dtype) = static_cast<int32_t>(engram::dtype_named(&required("name", name)));
  });
}

engram_status engram_devices(const char** names) {
  return guarded([&] {
    thread_local std::string list;
    list.clear();
    for (const std::string& name : engram::device_names()) list += (list.empty() ? "" : ",") + name;
    required("names", names) = list.c_str();
  });
}

engram_status engram_set_num_threads(int32_t threads) {
  return guarded([&] { engram::set_default_threads(threads); });
}

engram_status engram_get_num_threads(int32_t* threads) {
  return guarded([&] { required("threads", threads) = engram::default_threads(); });
}
