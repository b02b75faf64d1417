#include "hooks/allocators.h"

#include "device/virtual_hook.h"

namespace dtr::hooks {
namespace {

using AllocateHook = device::VirtualHook<c10::Allocator, c10::DataPtr, std::size_t>;

// A replacement gets no context, so each type of device has functions of its own.
template <c10::DeviceType Type>
struct HookOf {
  static inline constinit AllocateHook hook;

  static c10::DataPtr unhooked(c10::Allocator* allocator, std::size_t size) {
    return hook.call_original(allocator, size);
  }

  static c10::DataPtr hooked(c10::Allocator* allocator, std::size_t size) {
    // No device has that much memory, and sums of such sizes would overflow.
    constexpr std::size_t kAbsurdSize = std::size_t{1} << 60;
    device::Supplier* supplier =
        size == 0 || size >= kAbsurdSize
            ? nullptr
            : device::Accelerator::supplier_of(c10::impl::getDeviceGuardImpl(Type)->getDevice());
    return supplier != nullptr ? supplier->supply(static_cast<engine::Bytes>(size))
                               : unhooked(allocator, size);
  }

  static void install(device::Accelerator& device) {
    device.set_unhooked_allocate(&unhooked);
    hook.install(device.allocator(), &c10::Allocator::allocate, &hooked);
  }
};

template <std::size_t... Types>
constexpr auto list_installers(std::index_sequence<Types...> /*types*/) {
  return std::array{&HookOf<static_cast<c10::DeviceType>(Types)>::install...};
}

}  // namespace

void hook_allocator(device::Accelerator& device) {
  constexpr auto kInstallers =
      list_installers(std::make_index_sequence<c10::COMPILE_TIME_MAX_DEVICE_TYPES>());
  kInstallers[static_cast<std::size_t>(device.id().type())](device);
}

}  // namespace dtr::hooks
