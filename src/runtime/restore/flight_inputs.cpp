#include "runtime/restore/flight_inputs.h"

#include "device/raw_tensor.h"

namespace dtr::runtime {

void FlightInputs::take_buffer(const engine::Value& value) {
  taken_.emplace_back(&value, std::move(Slot::of(value).buffer()));
}

c10::DataPtr FlightInputs::release_buffer(const engine::Value* value) {
  for (auto& [owner, buffer] : taken_) {
    if (owner == value) return std::move(buffer);
  }
  return {};
}

c10::Storage FlightInputs::view(engine::Value& value, const replay::Recipe& reader,
                                std::string_view name) {
  if (value.is_external()) {
    running_.add(HeldInputs::storage_of(value).unsafeGetStorageImpl(), /*written=*/false);
    device_.note_own_use(HeldInputs::buffer(value), /*writes=*/false);
    return held_.view(value, name);
  }
  if (value.is_offloadable()) offloader_.pass_to_stream(value, reader.stream);
  running_.add(Slot::of(value).storage(), /*written=*/false);
  const void* data = Slot::of(value).buffer().get();
  for (const auto& [owner, buffer] : taken_) {
    if (owner == &value) data = buffer.get();
  }
  return device::borrow_storage(data, value.bytes, device_.id());
}

TileChain::Input FlightInputs::view_or_stream(engine::Value& value, const engine::TiledRun& run,
                                              const OperatorRecipe& reader) {
  const auto streamed = std::ranges::find(run.streamed, &value, &engine::TiledRun::Streamed::value);
  if (streamed == run.streamed.end()) return {view(value, reader, reader.name())};
  return {.call = static_cast<int>(streamed - run.streamed.begin())};
}

std::vector<TileChain::Input> FlightInputs::view_or_stream(const engine::Operator& op,
                                                           const engine::TiledRun& run) {
  std::vector<TileChain::Input> inputs;
  for (const engine::Operator::Input& input : op.inputs)
    inputs.push_back(view_or_stream(*input.value, run, row_recipe_of(op)));
  return inputs;
}

}  // namespace dtr::runtime
