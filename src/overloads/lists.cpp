#include "overloads/lists.h"

#include <c10/util/ScopeExit.h>

#include <bit>
#include <numeric>
#include <set>

#include "overloads/call.h"
#include "runtime/runtime.h"
#include "runtime/scope/updates.h"

namespace dtr::overloads {
namespace {

using engine::Bytes;
using Values = std::span<const c10::IValue>;

// A piece takes at most this part of the room, so that the next can arrive while the last leaves.
constexpr Bytes kPartsOfTheRoom = 8;

// The number of rows, or 0 if the lists do not agree on it. Lists that are not used are empty.
std::size_t count_rows(const OperatorInfo& info, Values values) {
  const auto returns_list = [](const c10::Argument& result) {
    return result.type()->kind() == c10::TypeKind::ListType;
  };
  if (!std::ranges::all_of(info.handle.schema().returns(), returns_list)) return 0;
  std::size_t rows = 0;
  for (const c10::IValue& value : values) {
    const std::size_t length = value.isList() ? value.toListRef().size() : 0;
    if (length > 0 && rows > 0 && length != rows) return 0;
    rows = std::max(rows, length);
  }
  return rows;
}

// All of an element by which PyTorch chooses a list's kernel. `first` is that of the first list.
auto describe_element(const c10::IValue& element, const at::Tensor& first) {
  using Description = std::tuple<c10::ScalarType, std::optional<c10::Device>, bool, bool, bool>;
  if (!element.isTensor()) return Description(element.toScalar().type(), {}, false, false, false);
  const at::Tensor& tensor = element.toTensor();
  const bool has_same_sizes = tensor.sizes() == first.sizes();
  bool has_same_strides = has_same_sizes;
  for (std::int64_t d = 0; has_same_strides && d < tensor.dim(); ++d)
    has_same_strides = tensor.size(d) == 1 || tensor.stride(d) == first.stride(d);
  return Description(tensor.scalar_type(), tensor.device(), tensor.is_non_overlapping_and_dense(),
                     has_same_sizes, has_same_strides);
}

// A scalar may come before it, as in _foreach_pow.
c10::ArrayRef<c10::IValue> first_list(Values values) {
  return std::ranges::find_if(values, &c10::IValue::isList)->toListRef();
}

bool are_rows_alike(Values values) {
  const auto firsts = first_list(values);
  return std::ranges::all_of(values, [&](const c10::IValue& value) {
    const auto list = value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>();
    for (std::size_t row = 1; row < list.size(); ++row) {
      if (describe_element(list[row], firsts[row].toTensor()) !=
          describe_element(list[0], firsts[0].toTensor())) {
        return false;
      }
    }
    return true;
  });
}

struct Pieces {
  runtime::Runtime* runtime = nullptr;
  std::vector<std::size_t> ends;  // The row after each. Empty if the call is to run whole.
  Bytes most_bytes = 0;           // That one of them reads.
};

Pieces divide(const locking::Lock& lock, const OperatorInfo& info, Values values) {
  std::vector<Bytes> sizes(count_rows(info, values));
  if (sizes.size() < 2 || first_list(values).empty()) return {};
  std::optional<c10::Device> device;
  bool are_ordinary = true;
  std::set<std::pair<std::size_t, const void*>> counted;  // A row may name one tensor twice.
  replay::for_each_tensor(values, [&](const at::Tensor& tensor, replay::Place place) {
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    are_ordinary = are_ordinary && operators::is_ordinary(impl);
    const auto* storage =
        runtime::CheckpointStorage::offloadable(checkpoint_tensor::peek_storage(impl));
    if (storage == nullptr || place.element == replay::Place::kWhole ||
        !counted.emplace(place.element, storage).second) {
      return;
    }
    sizes[place.element] += storage->value.load()->bytes;
    device = storage->device();
  });
  if (!device || !are_ordinary) return {};
  Pieces pieces{runtime::Runtime::find_active(lock, *device)};
  if (pieces.runtime == nullptr) return {};

  // A power of two, so that steps divide alike although their room differs a little.
  const auto share = std::max<Bytes>(pieces.runtime->limiter().find_room(), 0) / kPartsOfTheRoom;
  const auto most = static_cast<Bytes>(std::bit_floor(static_cast<std::uint64_t>(share)));
  if (std::reduce(sizes.begin(), sizes.end()) / 2 <= most) return {};
  if (!device->is_cpu() && !are_rows_alike(values)) return {};
  Bytes bytes = 0;
  for (std::size_t row = 0; row < sizes.size(); ++row) {
    if (bytes > 0 && sizes[row] > 0 && bytes + sizes[row] > most) {
      pieces.ends.push_back(row);
      bytes = 0;
    }
    bytes += sizes[row];
    pieces.most_bytes = std::max(pieces.most_bytes, bytes);
  }
  pieces.ends.push_back(sizes.size());
  return pieces;
}

torch::jit::Stack take_rows(const OperatorInfo& info, Values values, std::size_t begin,
                            std::size_t end) {
  torch::jit::Stack piece(values.begin(), values.end());
  for (std::size_t i = 0; i < piece.size(); ++i) {
    if (values[i].isList() && !values[i].toListRef().empty()) {
      c10::impl::GenericList rows(values[i].toList().elementType());
      for (std::size_t row = begin; row < end; ++row) rows.push_back(values[i].toListRef()[row]);
      piece[i] = rows;
    } else if (values[i].isTensor() && info.handle.schema().arguments()[i].name() == "scalars") {
      piece[i] = values[i].toTensor().slice(0, begin, end);
    }
  }
  return piece;
}

void run_in_pieces(const OperatorInfo& info, c10::DispatchKeySet keys, torch::jit::Stack& stack,
                   std::span<const std::size_t> ends) {
  torch::jit::Stack results;
  std::size_t begin = 0;
  for (const std::size_t end : ends) {
    torch::jit::Stack piece =
        take_rows(info, std::span(stack).last(info.argument_count), std::exchange(begin, end), end);
    run_boxed_call(info, keys, piece);
    for (std::size_t i = 0; i < results.size(); ++i) results[i].toList().append(piece[i].toList());
    if (results.empty()) results = std::move(piece);
  }
  torch::jit::drop(stack, info.argument_count);
  std::ranges::move(results, std::back_inserter(stack));
}

}  // namespace

void run_list_call(const OperatorInfo& info, c10::DispatchKeySet keys, torch::jit::Stack& stack) {
  if (!runtime::AllowedTensors::has_ever_had_any()) return run_boxed_call(info, keys, stack);
  Pieces pieces;
  // See Note [Whole updates], which holds for any operator that writes its pieces.
  const bool needs_protection = info.is_mutable && !runtime::is_in_protected_update();
  if (needs_protection) runtime::name_list_update(info.handle.schema().name());
  const auto forget_name = c10::make_scope_exit([] { runtime::name_list_update({}); });
  {
    const locking::Lock lock;
    pieces = divide(lock, info, std::span(stack).last(info.argument_count));
    if (!pieces.ends.empty() && needs_protection)
      pieces.runtime->limiter().require_for_update(pieces.most_bytes);
  }
  if (pieces.ends.empty()) return run_boxed_call(info, keys, stack);
  if (!needs_protection) return run_in_pieces(info, keys, stack, pieces.ends);

  runtime::protect_update(/*runs_model=*/false);
  const auto end = c10::make_scope_exit([&] {
    const locking::Lock lock;
    if (runtime::end_update()) pieces.runtime->limiter().forget_failed_update();
  });
  run_in_pieces(info, keys, stack, pieces.ends);
  const locking::Lock lock;
  runtime::end_update();
  pieces.runtime->limiter().refuse_after_update();
}

}  // namespace dtr::overloads
