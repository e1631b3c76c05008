#include "table/load.hpp"
#include "table/placements.hpp"
#include "table/room.hpp"

namespace engram {
namespace {

class DeviceTable final : public Table {
 public:
  DeviceTable(const RowRange& range, Memory& device, const TableOptions& options) {
    if (range.stored().place == device.place()) {
      view_ = range.view(device.max_buffer_bytes());
      return;
    }
    expect_room(range.bytes(), device.free_bytes(), device.place().text() + " memory", options);
    const BlockLayout layout(range.format(), range.rows(), device.max_buffer_bytes());
    blocks_ = load_to_device(range, layout, device, options);
    layout.describe(view_, [&](int64_t block) { return address_of(blocks_[block]); });
    view_.first_row = range.first_row();
  }

  const char* placement() const override { return "device"; }
  const RowFormat& format() const override { return view_.format; }
  int64_t first_row() const override { return view_.first_row; }
  int64_t rows() const override { return view_.rows; }
  const RowView* in_place(int64_t /*count*/) const override { return &view_; }
  std::unique_ptr<Gatherer> new_gatherer() override { return nullptr; }

 private:
  std::vector<Buffer> blocks_;
  RowView view_;
};

}  // namespace

std::unique_ptr<Table> device_table(const RowRange& range, Memory& device,
                                    const TableOptions& options) {
  return std::make_unique<DeviceTable>(range, device, options);
}

}  // namespace engram
