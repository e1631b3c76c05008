#include "table/load.hpp"
#include "table/placement.hpp"
#include "table/room.hpp"

namespace engram {
namespace {

class DeviceTable final : public Placement {
 public:
  DeviceTable(const RowRange& range, Memory& device, const TableOptions& options)
      : Placement(range) {
    if (range.stored().place == device.place()) {
      view_ = range.view(device.max_buffer_bytes());
      return;
    }
    if (const std::optional<int64_t> free = free_bytes_on(device)) {
      expect_room(range.bytes(), *free, device.place().text() + " memory", options);
    }
    const BlockLayout layout(range.format(), range.rows(), device.max_buffer_bytes());
    blocks_ = load_to_device(range, layout, device, options);
    layout.describe(view_, [&](int64_t block) { return address_of(blocks_[block]); });
    view_.first_row = range.first_row();
  }

  const char* name() const override { return "device"; }
  const RowView* in_place(int64_t /*count*/) const override { return &view_; }

 private:
  std::vector<Buffer> blocks_;
  RowView view_;
};

}  // namespace

std::unique_ptr<Placement> place_on_device(const RowRange& range, Memory& device,
                                           const TableOptions& options) {
  return std::make_unique<DeviceTable>(range, device, options);
}

}  // namespace engram
