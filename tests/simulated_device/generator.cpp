// A counter-based generator with CUDA's semantics, and the hooks through which PyTorch finds it.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/util/hash.h>

#include <cstring>

#include "device.h"

namespace simulated {
namespace {

struct State {
  std::uint64_t seed = c10::default_rng_seed_val;
  std::uint64_t offset = 0;
};

const at::Generator& default_generator(c10::DeviceIndex device);

class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(c10::DeviceIndex device,
                     std::shared_ptr<State> state = std::make_shared<State>())
      : GeneratorImpl({kType, device < 0 ? current_device() : device},
                      c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        state_(std::move(state)) {}

  std::uint64_t draw() {
    return c10::hash_combine(state_->seed, ++state_->offset) * 0x9e3779b97f4b;
  }

  std::uint64_t current_seed() const override { return state_->seed; }
  std::uint64_t get_offset() const override { return state_->offset; }
  void set_current_seed(std::uint64_t seed) override { assign({seed, 0}); }
  void set_offset(std::uint64_t offset) override { assign({state_->seed, offset}); }
  std::uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_->seed;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), state_.get(), sizeof(State));
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    assign(*static_cast<const State*>(bytes.data()));
  }

  // These share the state, where the others copy it.
  c10::intrusive_ptr<GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<Generator>(device().index(), state_);
  }
  void graphsafe_set_state(const c10::intrusive_ptr<GeneratorImpl>& other) override {
    state_ = dynamic_cast<Generator&>(*other).state_;
  }

 private:
  GeneratorImpl* clone_impl() const override {
    TORCH_CHECK(!is_capturing(), "a generator cannot be cloned during capture");
    return new Generator(device().index(), std::make_shared<State>(*state_));
  }

  // On CUDA this makes the next cuDNN RNN draw a new seed, so the tests count it.
  void assign(State state) {
    TORCH_CHECK(!is_capturing(), "a generator cannot be set during capture");
    *state_ = state;
    if (this == default_generator(device().index()).unsafeGetGeneratorImpl()) {
      ++Locked()->numbers["reseeds"];
    }
  }

  std::shared_ptr<State> state_;
};

const at::Generator& default_generator(c10::DeviceIndex device) {
  static const auto* const all =
      new std::array{at::make_generator<Generator>(0), at::make_generator<Generator>(1)};
  return all->at(device < 0 ? current_device() : device);
}

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  void init() const override { Locked()->numbers["initialized"] = 1; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(device);
  }
};

[[maybe_unused]] const bool kRegistered = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

}  // namespace

std::uint64_t draw_seed(c10::DeviceIndex device, c10::intrusive_ptr_target* given) {
  auto& generator = dynamic_cast<Generator&>(
      given != nullptr ? *given : *default_generator(device).unsafeGetGeneratorImpl());
  const std::scoped_lock lock(generator.mutex_);
  return generator.draw();
}

SIMULATED_API void simulated_seed(std::uint64_t seed) {
  for (c10::DeviceIndex device = 0; device < kDevices; ++device) {
    default_generator(device).unsafeGetGeneratorImpl()->set_current_seed(seed);
  }
}

SIMULATED_API std::uint64_t simulated_offset(int device) {
  return default_generator(static_cast<c10::DeviceIndex>(device)).get_offset();
}

}  // namespace simulated
