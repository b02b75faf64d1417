#include "runtime/offloader.h"

#include <c10/core/StreamGuard.h>

#include <chrono>

#include "checkpoint_tensor/kernel_scope.h"
#include "device/raw_tensor.h"
#include "device/streams.h"
#include "engine/sizes.h"
#include "runtime/runtime.h"

namespace dtr::runtime {
namespace {

using checkpoint_tensor::Slot;

transfer::Buffer buffer_of(Slot& slot) { return {slot.buffer().get(), slot.stream}; }

std::string message_of(const std::exception& error) {
  const auto* torchs = dynamic_cast<const c10::Error*>(&error);
  return torchs != nullptr ? torchs->what_without_backtrace() : error.what();
}

}  // namespace

engine::Link Offloader::use(const Offloading& offloading) {
  destination_ = offloading.destination;
  limit_ = offloading.limit;
  last_failure_.clear();
  return destination_ ? revise({.capacity = limit_}) : engine::Link();
}

engine::Link Offloader::revise(engine::Link link) const {
  if (destination_) link.bytes_per_second = destination_->bytes_per_second();
  return link;
}

bool Offloader::begin_store(engine::Value& value) {
  Slot& slot = Slot::of(value);
  try {
    TORCH_CHECK(!runtime_.device().is_capturing(), "a graph is being captured");
    slot.copy = destination_->begin_store(buffer_of(slot), value.bytes);
    return true;
  } catch (const std::exception& error) {
    warn(error);
    return false;
  }
}

bool Offloader::end_store(engine::Value& value) {
  try {
    await(value);
    return true;
  } catch (const std::exception& error) {
    Slot::of(value).copy.reset();
    warn(error);
    return false;
  }
}

void Offloader::begin_fetch(engine::Value& value) {
  using checkpoint_tensor::KernelScope;
  Slot& slot = Slot::of(value);
  device::Device& device = runtime_.device();
  TORCH_CHECK(!device.is_capturing(),
              "torch_dtr cannot fetch an offloaded tensor while a graph is being captured; call "
              "torch_dtr.pin() on the graph's inputs and weights first");
  if (&value == to_map_) {
    slot.buffer() = slot.copy->view_on_host();
    return;
  }
  const c10::OptionalStreamGuard guard(slot.stream);
  c10::DataPtr buffer;
  // As a recorded kernel's, the buffer is known to be evictable, which matters to its place.
  KernelScope("an offloaded tensor", /*trusted=*/true, /*recorded=*/true)
      .run(
          [&] {
            buffer = device::skip(device.make_buffer(slot.padding + value.bytes), slot.padding);
          },
          KernelScope::Shortage::kOfDevice);
  slot.copy->begin_fetch({buffer.get(), slot.stream});
  slot.buffer() = std::move(buffer);
}

void Offloader::end_fetch(engine::Value& value) {
  if (&value != to_map_) await(value);
}

void Offloader::abandon_fetch(engine::Value& value) {
  try {
    await(value);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nobody reads these bytes.
  }
}

void Offloader::await(engine::Value& value) {
  Slot& slot = Slot::of(value);
  const auto start = std::chrono::steady_clock::now();
  slot.copy->await(buffer_of(slot));
  if (slot.stream) {
    const c10::StreamGuard guard(*slot.stream);
    runtime_.device().note_own_use(slot.buffer(), /*writes=*/true);
  }
  // How long a stream waits could only be measured by making the host wait too.
  const engine::Nanos modelled = runtime_.engine().counters().transfer_wait;
  const engine::Nanos time =
      slot.copy->is_awaited_by_host()
          ? std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count()
          : modelled - modelled_wait_;
  modelled_wait_ = modelled;
  runtime_.scopes().unreported().transfer_wait_seconds += engine::to_seconds(time);
  runtime_.limiter().slowdown().add_wait(slot.last_wait = time);
}

void Offloader::pass_to_stream(engine::Value& value, const std::optional<c10::Stream>& stream) {
  Slot& slot = Slot::of(value);
  if (!stream || slot.stream == stream) return;
  const c10::StreamGuard guard(*stream);
  if (slot.stream) device::order(*slot.stream, *stream);
  runtime_.device().note_own_use(slot.buffer(), /*writes=*/false);
  slot.stream = stream;
}

void Offloader::warn(const std::exception& error) {
  last_failure_ = message_of(error);
  if (!destination_ || std::exchange(destination_->has_warned, true)) return;
  TORCH_WARN("torch_dtr: cannot offload any more to ", destination_->describe(), ": ",
             last_failure_,
             ". Tensors will be recomputed or stay in memory instead. Make room there, or lower "
             "offload_limit.");
}

std::string Offloader::describe_obstacles() const {
  if (!destination_) return {};
  const engine::Engine& engine = runtime_.engine();
  std::string text;
  const bool has_stayed = std::ranges::any_of(engine.values(), [&](const engine::Value* value) {
    return value->is_candidate && !engine.can_evict(*value);
  });
  if (!last_failure_.empty()) {
    text =
        c10::str(" Offloading to ", destination_->describe(), " has failed: ", last_failure_, ".");
  } else if (has_stayed) {
    text = c10::str(" The offload_limit of ", engine::format_size(limit_), " has been reached.");
  }
  const auto add = [&](Bytes bytes, const char* why) {
    if (bytes > 0)
      text += c10::str(" Of what was passed to offload(), ", engine::format_size(bytes), why);
  };
  const Offloadables::LeftPlain left = runtime_.offloadables().count_left_plain();
  add(left.for_good, " must stay, as it is pinned, or a graph or an operator goes on using it.");
  add(left.by_threads,
      " must stay, as a thread that has read it is still running: let that thread end, or give it "
      "copies.");
  add(left.shared,
      " must stay, as other tensors share its memory: drop any older state_dict(), view or array "
      "of it.");
  add(left.until_loans_end,
      " must stay until the next call of a model, optimizer step or budget, as its address was "
      "taken or it has new data.");
  return text;
}

}  // namespace dtr::runtime
