// All factories allocate through two operators, whose choice of a backend we take over.
#include "checkpoint_tensor/factories.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_ops.h>
#include <ATen/ops/empty_strided_ops.h>
#include <c10/util/ScopeExit.h>

#include "checkpoint_tensor/interception.h"
#include "checkpoint_tensor/lock.h"
#include "checkpoint_tensor/runtime.h"
#include "checkpoint_tensor/silence.h"

namespace dtr::checkpoint_tensor {
namespace {

using Type = std::optional<c10::ScalarType>;
using Layout = std::optional<c10::Layout>;
using Device = std::optional<c10::Device>;

Runtime* find_runtime(Layout layout, Device device) {
  if (!device || device->is_cpu() || device->is_meta() ||
      c10::layout_or_default(layout) != c10::kStrided) {
    return nullptr;
  }
  if (!is_intercepting() || !c10::impl::hasDeviceGuardImpl(device->type())) return nullptr;
  return Runtime::find_active(
      device->has_index() ? *device : c10::impl::getDeviceGuardImpl(device->type())->getDevice());
}

// Without strides, those of a dense tensor. Sizes that the kernel will refuse give 0.
Bytes count_bytes(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides, Type type) {
  constexpr double kTooMany = 1e18;
  double elements = 1;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const auto size = static_cast<double>(sizes[i].maybe_as_int().value_or(0));
    if (size <= 0) return 0;
    const double stride =
        i < strides.size() ? static_cast<double>(strides[i].maybe_as_int().value_or(0)) : elements;
    elements += (size - 1) * stride;
  }
  const double bytes = elements * static_cast<double>(elementSize(c10::dtype_or_default(type)));
  return bytes > 0 && bytes < kTooMany ? static_cast<Bytes>(bytes) : 0;
}

at::Tensor allocate(Runtime& runtime, Bytes bytes, c10::function_ref<at::Tensor()> kernel) {
  if (const Lock lock; runtime.is_active() && !runtime.device().is_capturing()) {
    Limiter& limiter = runtime.limiter();
    const auto restore_name = c10::make_scope_exit(
        [&, outer = limiter.set_operator("aten::empty")] { limiter.set_operator(outer); });
    runtime.untracked().report();
    limiter.reserve(bytes, bytes);
  }
  at::Tensor result;
  runtime.with_retries(bytes, [&] { result = kernel(); });
  return result;
}

at::Tensor empty(c10::SymIntArrayRef sizes, Type type, Layout layout, Device device,
                 std::optional<bool> pinned, std::optional<c10::MemoryFormat> format) {
  const auto kernel = [&] {
    const c10::DispatchKeySet keys(c10::computeDispatchKey(type, layout, device));
    return at::_ops::empty_memory_format::redispatch(keys, sizes, type, layout, device, pinned,
                                                     format);
  };
  Runtime* runtime = find_runtime(layout, device);
  return runtime == nullptr ? kernel() : allocate(*runtime, count_bytes(sizes, {}, type), kernel);
}

at::Tensor empty_strided(c10::SymIntArrayRef sizes, c10::SymIntArrayRef strides, Type type,
                         Layout layout, Device device, std::optional<bool> pinned) {
  const auto kernel = [&] {
    const c10::DispatchKeySet keys(c10::computeDispatchKey(type, layout, device));
    return at::_ops::empty_strided::redispatch(keys, sizes, strides, type, layout, device, pinned);
  };
  Runtime* runtime = find_runtime(layout, device);
  return runtime == nullptr ? kernel()
                            : allocate(*runtime, count_bytes(sizes, strides, type), kernel);
}

}  // namespace

c10::RegistrationHandleRAII take_over_backend_select(c10::OperatorName name,
                                                     c10::KernelFunction kernel) {
  const Silence silence;  // PyTorch warns of any kernel that replaces another.
  return c10::Dispatcher::singleton().registerImpl(std::move(name), c10::DispatchKey::BackendSelect,
                                                   std::move(kernel), std::nullopt, nullptr,
                                                   "torch_dtr");
}

void watch_factories() {
  using c10::KernelFunction;
  [[gnu::used]] static const auto* const kRegistrations = new std::array{
      take_over_backend_select({"aten::empty", "memory_format"},
                               KernelFunction::makeFromUnboxedFunction(TORCH_FN(empty))),
      take_over_backend_select({"aten::empty_strided", ""},
                               KernelFunction::makeFromUnboxedFunction(TORCH_FN(empty_strided)))};
}

}  // namespace dtr::checkpoint_tensor
