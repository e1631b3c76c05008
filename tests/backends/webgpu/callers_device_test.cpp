// A program that links wgpu-native itself, and gives the library its own device and buffers.
#include <engram/engram.h>
#include <gtest/gtest.h>
#include <wgpu.h>

#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

namespace {

constexpr WGPUBufferUsage kUsage =
    WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst;

template <class Status, class Object>
void keep(Status /*status*/, Object object, WGPUStringView /*message*/, void* to,
          void* /*unused*/) {
  *static_cast<Object*>(to) = object;
}

/// With WebGPU's default limits, and wgpu-native's default for errors that the library lets escape,
/// which is to abort.
WGPUDevice open_device() {
  WGPUInstance instance = wgpuCreateInstance(nullptr);
  WGPUAdapter adapter = nullptr;
  WGPUDevice device = nullptr;
  wgpuInstanceRequestAdapter(instance, nullptr,
                             {nullptr, WGPUCallbackMode_AllowSpontaneous, keep, &adapter});
  if (adapter != nullptr) {
    WGPUDeviceDescriptor descriptor{};
    descriptor.deviceLostCallbackInfo.callback = [](const WGPUDevice*, WGPUDeviceLostReason,
                                                    WGPUStringView, void*, void*) {};
    wgpuAdapterRequestDevice(adapter, &descriptor,
                             {nullptr, WGPUCallbackMode_AllowSpontaneous, keep, &device});
    wgpuAdapterRelease(adapter);
  }
  wgpuInstanceRelease(instance);
  return device;
}

class CallersDevice : public testing::Test {
 protected:
  void SetUp() override {
    device_ = open_device();
    if (device_ == nullptr) {
      const char* required = std::getenv("ENGRAM_REQUIRE_DEVICES");
      ASSERT_FALSE(required != nullptr && strstr(required, "webgpu") != nullptr) << "no adapter";
      GTEST_SKIP() << "no WebGPU adapter";
    }
    queue_ = wgpuDeviceGetQueue(device_);
    ASSERT_EQ(engram_webgpu_add_device(device_, &index_), ENGRAM_OK) << engram_last_error();
  }

  void TearDown() override {
    for (WGPUBuffer buffer : buffers_) wgpuBufferRelease(buffer);
    if (device_ == nullptr) return;
    wgpuQueueRelease(queue_);
    wgpuDeviceRelease(device_);
  }

  WGPUBuffer new_buffer(WGPUBufferUsage usage = kUsage, bool mapped = false) {
    const WGPUBufferDescriptor descriptor{
        .usage = usage, .size = kFloats * sizeof(float), .mappedAtCreation = mapped};
    return buffers_.emplace_back(wgpuDeviceCreateBuffer(device_, &descriptor));
  }

  std::vector<float> read(WGPUBuffer buffer) {
    std::vector<float> values(kFloats);
    const size_t bytes = kFloats * sizeof(float);
    WGPUBuffer copy = new_buffer(WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst);
    WGPUCommandEncoder encoder = wgpuDeviceCreateCommandEncoder(device_, nullptr);
    wgpuCommandEncoderCopyBufferToBuffer(encoder, buffer, 0, copy, 0, bytes);
    WGPUCommandBuffer commands = wgpuCommandEncoderFinish(encoder, nullptr);
    wgpuQueueSubmit(queue_, 1, &commands);
    wgpuCommandBufferRelease(commands);
    wgpuCommandEncoderRelease(encoder);
    wgpuBufferMapAsync(copy, WGPUMapMode_Read, 0, bytes,
                       {.mode = WGPUCallbackMode_AllowSpontaneous,
                        .callback = [](WGPUMapAsyncStatus, WGPUStringView, void*, void*) {}});
    wgpuDevicePoll(device_, 1, nullptr);
    memcpy(values.data(), wgpuBufferGetConstMappedRange(copy, 0, bytes), bytes);
    return values;
  }

  /// Sums neighbours: three samples from float `from` on, with the two taps at the buffer's start.
  engram_status convolve(WGPUBuffer buffer, int64_t from, int64_t to) {
    static constexpr int64_t kSamples[] = {1, 1, 3};
    static constexpr int64_t kTaps[] = {1, 1, 2};
    const auto floats = [&](int64_t first, const int64_t* shape) {
      return engram_tensor{buffer, 4 * first, ENGRAM_FLOAT32, ENGRAM_MEMORY_WEBGPU,
                           index_, 3,         shape};
    };
    const engram_tensor input = floats(from, kSamples);
    const engram_tensor weight = floats(0, kTaps);
    const engram_tensor output = floats(to, kSamples);
    const engram_conv_args args{
        .struct_size = sizeof(args), .input = &input, .weight = &weight, .dilation = 1};
    const engram_op_call call{.struct_size = sizeof(call), .outputs = {&output}};
    return engram_ops_causal_conv_with_state(&args, &call, nullptr);
  }

  void expect_error(engram_status status, engram_status expected, const std::string& text) {
    EXPECT_EQ(status, expected);
    EXPECT_NE(std::string(engram_last_error()).find(text), std::string::npos)
        << engram_last_error();
  }

  static constexpr size_t kFloats = 12;
  WGPUDevice device_ = nullptr;
  WGPUQueue queue_ = nullptr;
  int32_t index_ = 0;
  std::vector<WGPUBuffer> buffers_;
};

TEST_F(CallersDevice, CallsChainInOneBufferWithNothingOnTheHost) {
  WGPUBuffer buffer = new_buffer();
  const std::vector<float> start = {10, 1, 1, 2, 3, -1, -1, -1, -1, -1, -1, -1};
  wgpuQueueWriteBuffer(queue_, buffer, 0, start.data(), kFloats * sizeof(float));
  ASSERT_EQ(convolve(buffer, 2, 5), ENGRAM_OK) << engram_last_error();
  ASSERT_EQ(convolve(buffer, 5, 8), ENGRAM_OK) << engram_last_error();
  EXPECT_EQ(read(buffer), (std::vector<float>{10, 1, 1, 2, 3, 1, 12, 23, 1, 22, 143, -1}));
}

TEST_F(CallersDevice, IsListedAndAddedOnce) {
  int32_t again = 0;
  WGPUDevice found = nullptr;
  const char* names = nullptr;
  ASSERT_EQ(engram_webgpu_add_device(device_, &again), ENGRAM_OK);
  ASSERT_EQ(engram_webgpu_get_device(index_, &found), ENGRAM_OK);
  ASSERT_EQ(engram_devices(&names), ENGRAM_OK);
  EXPECT_EQ(again, index_);
  EXPECT_EQ(found, device_);
  EXPECT_NE(std::string(names).find("webgpu:" + std::to_string(index_)), std::string::npos);
  expect_error(engram_webgpu_get_device(99, &found), ENGRAM_ERROR_DEVICE, "webgpu:99");
  expect_error(engram_webgpu_add_device(nullptr, &again), ENGRAM_ERROR_VALUE, "device");
}

TEST_F(CallersDevice, MisusedBuffersAreErrorsAndTheDeviceGoesOn) {
  expect_error(convolve(new_buffer(WGPUBufferUsage_CopyDst), 2, 5), ENGRAM_ERROR_DEVICE, "STORAGE");
  expect_error(convolve(new_buffer(), 2, 10), ENGRAM_ERROR_VALUE, "buffer of 48");
  expect_error(convolve(new_buffer(kUsage, true), 2, 5), ENGRAM_ERROR_VALUE, "is mapped");
  WGPUBuffer destroyed = new_buffer();
  wgpuBufferDestroy(destroyed);
  expect_error(convolve(destroyed, 2, 5), ENGRAM_ERROR_DEVICE, "destroyed");
  EXPECT_EQ(convolve(new_buffer(), 2, 5), ENGRAM_OK) << engram_last_error();
}

TEST_F(CallersDevice, ALostDeviceIsAnError) {
  WGPUBuffer buffer = new_buffer();
  ASSERT_EQ(convolve(buffer, 2, 5), ENGRAM_OK) << engram_last_error();
  wgpuDeviceDestroy(device_);
  expect_error(convolve(buffer, 2, 5), ENGRAM_ERROR_DEVICE, "lost");
  expect_error(convolve(buffer, 2, 5), ENGRAM_ERROR_DEVICE, "lost");
}

// Last, since the library's own device stays lost.
TEST_F(CallersDevice, TheLibrarysDeviceServesTheCallersBuffersUntilItIsLost) {
  wgpuDeviceRelease(device_);
  index_ = 0;
  ASSERT_EQ(engram_webgpu_get_device(index_, &device_), ENGRAM_OK);
  wgpuDeviceAddRef(device_);
  WGPUBuffer buffer = new_buffer();
  ASSERT_EQ(convolve(buffer, 2, 5), ENGRAM_OK) << engram_last_error();
  wgpuDeviceDestroy(device_);
  expect_error(convolve(buffer, 2, 5), ENGRAM_ERROR_DEVICE, "lost");
}

}  // namespace
