#include "runtime/tiles/row_planner.h"

#include <algorithm>

#include "runtime/tiles/row_description.h"

namespace dtr::runtime {

// Under a limit that is far off, nothing that is small beside the room will ever be tiled. But a
// trace must show the same calls at any limit.
bool RowPlanner::may_be_large(const Call& call) const {
  const RowRule& rule = *call.info.row_rule;
  constexpr Bytes kPartsOfTheRoom = 256;
  const Bytes least = engine_.is_traced() ? 0 : limiter_.room_of_calm_step() / kPartsOfTheRoom;
  // These make a large result of small arguments.
  const bool may_widen = rule.rows_from != 0;
  const Bytes large = std::max(kLeastBytesToTile / 2, may_widen ? 0 : least);
  const auto is_large = [&](const Argument& a) {
    return operators::is_ordinary(a.impl()) && std::cmp_greater_equal(a.tensor().nbytes(), large);
  };
  return rule.kind == RowRule::Kind::kZeros || call.tensors.any(is_large) ||
         estimate_result_bytes(call) >= 2 * large;
}

RowPlanner::Ways RowPlanner::describe(const Call& call, const Circumstances& at) const {
  const Settings& settings = scopes_.settings();
  // A log shows what could be split in any run, for the simulator's --inexact.
  const bool may_split = !settings.exact || scopes_.any_logs();
  const bool is_any_size = engine_.tiling().tiles_everything();
  if (!settings.tiles || at.capturing ||
      (!may_split && call.info.row_rule->kind == RowRule::Kind::kProduct) ||
      !(is_any_size || may_be_large(call))) {
    return {};
  }
  const RowDescription description(call, at, is_any_size);
  Ways ways{.rows = description.as_exact()};
  if (may_split && (!ways.rows || ways.rows.narrow_bytes > 0)) ways.split = description.as_split();
  if (!ways.split) return ways;
  // Counting takes a pass over all weights, which most calls are too small to need.
  const bool may_be_wide =
      is_any_size || settings.minimal ||
      engine::Splitter::is_wide(2 * ways.split.wide_bytes,
                                settings.limit - engine_.residency().untracked_bytes());
  if (may_be_wide || scopes_.any_logs()) count_staying_model(at.device, ways.split);
  if (settings.exact ||
      !(may_be_wide || engine_.splitter().is_wide_in_this_step(ways.split.wide_bytes)))
    return ways;
  if (const engine::RowInfo rows = decide_on_split(ways.split)) ways.rows = rows;
  return ways;
}

void RowPlanner::count_staying_model(c10::Device device, engine::SplitInfo& split) const {
  roles_.for_each([&](const c10::StorageImpl& storage, const Role& role) {
    if (storage.device() != device ||
        CheckpointStorage::tracked(const_cast<c10::StorageImpl*>(&storage)) != nullptr)
      return;
    split.model_bytes += static_cast<Bytes>(storage.nbytes());
    if (role.is_trained) split.trained_bytes += static_cast<Bytes>(storage.nbytes());
  });
}

engine::RowInfo RowPlanner::decide_on_split(const engine::SplitInfo& split) const {
  constexpr Bytes kLeastRoomOfMinimal = Bytes{16} << 20;
  const Settings& settings = scopes_.settings();
  if (engine_.tiling().tiles_everything()) return engine_.splitter().split(split, engine::kNoLimit);
  if (settings.limit == engine::kNoLimit || !scopes_.is_binding()) return {};
  const engine::Residency& values = engine_.residency();
  const Bytes staying = values.untracked_bytes() - held_.count_abandoned();
  const Bytes evictable = values.recomputable_bytes() + values.offloadable_bytes();
  if (!settings.minimal)
    return engine_.splitter().decide(split, settings.limit, {staying, evictable});
  // What "min" stands for depends on measured times, so the model's own size takes its place.
  const Bytes room = std::max(split.model_bytes + values.offloadable_bytes(), kLeastRoomOfMinimal);
  return engine_.splitter().decide(split, split.model_bytes + room, {split.model_bytes, evictable});
}

int gradient_depth_of(const Call& call) {
  int depth = 0;
  for (const Argument& argument : call.tensors) {
    if (const CheckpointStorage* storage = argument.tracked())
      depth = std::max<int>(depth, storage->gradient_depth);
  }
  return depth + 1;
}

bool RowPlanner::is_gradient_worth_recording(const Call& call, const Circumstances& at,
                                             const engine::RowInfo& rows) const {
  constexpr Bytes kPartsForPlainInputs = 8;
  const bool may_pay = engine_.limit() != engine::kNoLimit || scopes_.any_logs() ||
                       engine_.tiling().tiles_everything();
  const bool reads_much_plain = call.tensors.any([&](const Argument& a) {
    return !a.shape_only && (a.tracked() == nullptr || a.tracked()->is_offloaded_gradient) &&
           a.storage_bytes() > rows.result_bytes / kPartsForPlainInputs;
  });
  // What a step splits its products for is never to be made whole, whatever that holds on to.
  const bool is_wide =
      rows.is_split() || engine_.splitter().is_wide_in_this_step(rows.result_bytes);
  return at.position.in_backward && scopes_.is_binding() && may_pay &&
         (is_wide || !reads_much_plain) && (rows.waits || rows.result_bytes >= at.min_bytes) &&
         std::cmp_less_equal(gradient_depth_of(call), engine::kLongestChain);
}

engine::CallByRows RowPlanner::prepare(const Call& call, const Circumstances& at,
                                       engine::RowInfo rows, bool is_recorded) const {
  const Argument& first = call.tensors.front();
  const bool writes_plain = call.info.is_mutable && !(is_recorded && first.is_recomputable());
  if (writes_plain) rows.result_bytes = 0;
  // With an input that others can write, recording may yet fail, and the result must exist by then.
  const bool reads_much_exposed = call.tensors.any([&](const Argument& a) {
    return a.tracked() == nullptr && !a.shape_only &&
           std::cmp_greater(a.tensor().nbytes(), rows.result_bytes / 8) &&
           is_exposed(call, a, held_);
  });
  const RowRule& rule = *call.info.row_rule;
  // Other operators' further results are narrow, and would not be streamed.
  const bool has_only_rows =
      call.info.return_count == 1 || rule.kind == RowRule::Kind::kElementwise;
  rows.waits = rows.waits && is_recorded;
  rows.may_be_born_evicted = is_recorded && has_only_rows && !reads_much_exposed &&
                             (rows.waits || rows.result_bytes >= at.min_bytes) &&
                             (at.position.in_backward || !rule.checks_values);
  if (rule.kind == RowRule::Kind::kProduct && estimate_result_bytes(call) > 0)
    rows.whole_input = static_cast<std::int16_t>(call.tensors.back().input);
  return {.rows = rows, .overwrites = call.info.is_mutable ? first.input : -1};
}

}  // namespace dtr::runtime
