#include "abi.hpp"

#include <atomic>

#include "engram/tensor.hpp"

namespace engram::ort {
namespace {

std::atomic<Table> core;

}  // namespace

Status* connect(const ApiBase* base) noexcept {
  const Table found = base->get_api(kApiVersion);
  if (found == nullptr) {
    return CreateStatus.in(base->get_api(1), kFail, "FlashEngram needs ONNX Runtime 1.29 or later");
  }
  Table earlier = nullptr;
  if (core.compare_exchange_strong(earlier, found) || earlier == found) return nullptr;
  return CreateStatus.in(found, kFail,
                         "FlashEngram already serves another copy of ONNX Runtime in this process");
}

Table table(Api api) { return api == Api::kCore ? core.load() : GetEpApi.in(core); }

bool succeeded(Status* status) {
  if (status != nullptr) ReleaseStatus(status);
  return status == nullptr;
}

void check(Status* status) {
  if (status == nullptr) return;
  const auto owned = own(status, ReleaseStatus);
  throw Error(ENGRAM_ERROR_INTERNAL, GetErrorMessage(status));
}

Status* current_failure() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    const bool bad_input =
        error.status() == ENGRAM_ERROR_VALUE || error.status() == ENGRAM_ERROR_TYPE;
    return CreateStatus(bad_input ? kInvalidArgument : kFail, error.what());
  } catch (const std::exception& error) {
    return CreateStatus(kFail, error.what());
  } catch (...) {
    return CreateStatus(kFail, "an unknown exception was thrown");
  }
}

}  // namespace engram::ort
