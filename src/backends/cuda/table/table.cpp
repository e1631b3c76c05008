#include "backends/cuda/device.hpp"
#include "backends/cuda/table/kernels.hpp"
#include "table/kernels.hpp"

namespace engram::cuda {
namespace {

class CudaTable final : public TableKernels {
 public:
  explicit CudaTable(Device& device) : device_(device) {}

  void lookup(const Lookup& lookup, Queue queue) const override {
    const Device::Scope scope(device_, queue);
    const LookupArgs args{
        row_args(lookup.source, lookup.count, lookup.dtype, lookup.out.as<void>()),
        lookup.faults.as<FaultRecord>()};
    if (lookup.dtype == DType::kU8)
      return copy_rows(args, lookup.marks_bad_stored_rows(), scope.stream());
    dequantize_rows(args, scope.stream());
  }

 private:
  Device& device_;
};

}  // namespace

RowArgs row_args(const RowSource& source, int64_t count, DType dtype, void* out) {
  const RowView& view = *source.view;
  RowArgs args{.format = view.format,
               .view_rows = view.rows,
               .held = source.held,
               .ids = source.ids,
               .gathered = source.kind == RowSource::Kind::kGathered,
               .failed = source.failed.as<const uint8_t>(),
               .count = count,
               .out = out,
               .dtype = dtype,
               .overlay = source.overlay.current.as<const uint64_t>()};
  for (int p = 0; p < kPlanes; ++p) {
    args.planes[p] = view.rows > 0 ? view.blocks[0][p].as<const uint8_t>() : nullptr;
    args.strides[p] = view.strides[p];
  }
  return args;
}

std::shared_ptr<const TableKernels> new_table_kernels(Device& device) {
  return std::make_shared<CudaTable>(device);
}

}  // namespace engram::cuda
