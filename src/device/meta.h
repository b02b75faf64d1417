#pragma once

#include <bit>

#include "device/device.h"

namespace dtr::device {

// Counts the bytes that tensors without data would take. A storage counts from when an operator
// reads or returns it, which leaves out the temporaries of shape functions: real kernels have none.
class Meta final : public Device {
 public:
  static Device& instance() {
    static auto* const device = new Meta;
    return *device;
  }

  Bytes capacity() override { return engine::kNoLimit; }
  Bytes total_bytes() override { return engine::kNoLimit; }

  void notice(c10::StorageImpl& storage) override {
    c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
    const auto bytes = static_cast<Bytes>(storage.nbytes());
    if (data.get_deleter() == &release && std::bit_cast<Bytes>(data.get_context()) == bytes) return;
    data = make_buffer(bytes);
  }

  c10::DataPtr copy(const void* /*source*/, Bytes bytes, Bytes /*padding*/) override {
    return make_buffer(bytes);
  }

  bool has_allocated(const c10::DataPtr& buffer) const override {
    return buffer.get_deleter() == &release;
  }

  // The buffer's context is its size.
  c10::DataPtr make_buffer(Bytes bytes) override {
    add(bytes);
    return {nullptr, std::bit_cast<void*>(bytes), &release, c10::kMeta};
  }

 private:
  Meta() : Device(c10::kMeta, Frees::kReported) {}

  static void release(void* context) {
    static_cast<Meta&>(instance()).remove(std::bit_cast<Bytes>(context));
  }
};

}  // namespace dtr::device
