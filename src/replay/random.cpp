#include "replay/random.h"

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>

#include <array>
#include <atomic>
#include <cstring>

#include "device/cpu.h"
#include "engine/contract.h"

namespace dtr::replay {
namespace {

void copy_state(const at::Generator& from, at::Generator& to) {
  const device::Uncounted uncounted;
  to.set_state(from.get_state());
}

// On CUDA, set_state makes the next cuDNN RNN reseed its dropout, which changes later numbers.
// Swapping the pointer to the state does not, so we do that wherever the generator can.
bool can_swap_state(const at::Generator& generator) {
  enum Answer : std::uint8_t { kUnknown, kYes, kNo };
  static std::array<std::atomic<Answer>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> answers;
  auto& answer = answers[static_cast<std::size_t>(generator.device().type())];
  if (answer == kUnknown) {
    try {
      generator.graphsafe_get_state();
      answer = kYes;
    } catch (const c10::Error&) {
      answer = kNo;
    }
  }
  return answer == kYes;
}

}  // namespace

at::Generator default_generator(c10::Device device) {
  return at::globalContext().defaultGenerator(device);
}

FirstDraw::FirstDraw(at::Generator source, bool passable)
    : source_(std::move(source)), lock_(source_.mutex()) {
  before_ = source_.clone();
  if (passable && source_.device().is_cpu()) {
    stand_in_ = before_.clone();
  } else {
    lock_.unlock();
  }
}

bool FirstDraw::has_drawn() {
  DTR_REQUIRE(!stand_in_.defined());
  const device::Uncounted uncounted;
  const std::scoped_lock lock(source_.mutex());
  const at::Tensor then = before_.get_state();
  const at::Tensor now = source_.get_state();
  return then.nbytes() != now.nbytes() ||
         std::memcmp(then.const_data_ptr(), now.const_data_ptr(), now.nbytes()) != 0;
}

FirstDraw::~FirstDraw() {
  if (stand_in_.defined()) copy_state(stand_in_, source_);
}

RepeatedDraw::RepeatedDraw(const at::Generator& state)
    : generator_(default_generator(state.device())) {
  const std::scoped_lock lock(generator_.mutex());
  if (can_swap_state(generator_)) {
    displaced_ = generator_.graphsafe_get_state();
    generator_.graphsafe_set_state(state.clone());
  } else {
    displaced_ = generator_.clone();
    copy_state(state, generator_);
  }
}

RepeatedDraw::~RepeatedDraw() {
  const std::scoped_lock lock(generator_.mutex());
  if (can_swap_state(generator_)) {
    generator_.graphsafe_set_state(displaced_);
  } else {
    copy_state(displaced_, generator_);
  }
}

}  // namespace dtr::replay
