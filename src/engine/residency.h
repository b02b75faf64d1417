// Which values hold memory, which of them could be evicted, and which evicted ones are wanted back.
// It also frees and removes the dead values that nothing needs. Nothing here waits or replays.
#pragma once

#include <vector>

#include "engine/idle_constants.h"

namespace dtr::engine {

class Residency {
 public:
  using Place = Value::Place;

  Residency(Context& context, Graph& graph, IdleConstants& constants)
      : context_(context), graph_(graph), constants_(constants) {}

  // Keeps a Value from being deleted during a wait. The value may still be evicted or released.
  class KeepAlive {
   public:
    KeepAlive(Residency& residency, Value& value) : residency_(residency), value_(value) {
      ++value.waiting_calls;
    }
    KeepAlive(const KeepAlive&) = delete;
    KeepAlive& operator=(const KeepAlive&) = delete;
    ~KeepAlive() {
      --value_.waiting_calls;
      residency_.collect(value_);
    }

   private:
    Residency& residency_;
    Value& value_;
  };

  // Begins to count a value that has just been made.
  void add(Value& value);
  // Every change of a value's place comes here. The backend is not told to free anything.
  void set_place(Value& value, Place place);
  // The value's buffer now belongs to another value or to the driver. Its copy stays.
  void take_buffer(Value& value);
  void free(Value& value);
  // REQUIRES: it is not being stored.
  void discard_copy(Value& value);
  // REQUIRES: it is live or locked, is resident, and is not being stored.
  void make_external(Value& value);

  // A locked value stays resident, once it is.
  void lock(Value& value);
  void unlock(Value& value);
  void unlock(std::span<Value* const> values);
  void anchor(Value& value);
  void mark_dead(Value& value);
  // Lists the value as evictable or not, after a change that matters to that.
  void refile(Value& value);
  // Whether the inputs of scheduled replays may be evicted too; see Note [Replay order].
  bool are_pending_evictable = false;

  // Frees the value if it is dead and nothing needs it.
  void settle(Value& value);
  // Frees a dead value's buffer even if an evicted value depends on it. Does nothing if the policy
  // retains it, or if it could not come back.
  void free_dead(Value& value);
  // Removes the value if it is dead and unread, and with it all history that only it has needed.
  void collect(Value& value);
  void collect_garbage();
  // The dead values that had to be left, as a transfer uses their buffers. Transfers frees them.
  std::vector<Value::Handle> dead_in_transfer;

  bool can_evict(const Value& value) const;
  // Whether the backend may give the value another buffer, once its transfer has ended.
  bool can_move(const Value& value) const;
  // The results for which can_evict holds.
  std::span<Value* const> evictable() const { return pool_; }
  // The values that are being fetched, oldest first.
  std::span<Value* const> arriving() const { return arriving_; }

  // With the buffers that are being fetched into.
  Bytes resident_bytes() const { return resident_bytes_; }
  Bytes stored_bytes() const { return stored_bytes_; }
  // Of the live values that have a producer, resident or not.
  Bytes recomputable_bytes() const { return recomputable_bytes_; }
  // Of the offloadable constants, live and resident or not.
  Bytes offloadable_bytes() const { return offloadable_bytes_; }
  // The most that evicting and giving up fetches could free.
  Bytes evictable_bytes() const;
  // What the link could still take. Negative if it is closed.
  Bytes storage_room() const {
    return context_.link.is_open() ? context_.link.capacity - stored_bytes_ : -1;
  }
  Bytes untracked_bytes() const {
    return std::max<Bytes>(context_.memory->bytes_in_use() - resident_bytes_, 0);
  }
  // What the limit leaves for the engine's values.
  Bytes room() const { return context_.limit - untracked_bytes(); }

 private:
  void on_residency_changed(Value& value);
  void update_wanted(Value& value);
  void remove_if_unread(Value& value);

  Context& context_;
  Graph& graph_;
  IdleConstants& constants_;
  std::vector<Value*> pool_;
  std::vector<Value*> arriving_;
  std::vector<Value*> changed_;  // Scratch for update_wanted.
  Bytes pool_bytes_ = 0;
  Bytes resident_bytes_ = 0;
  Bytes stored_bytes_ = 0;
  Bytes recomputable_bytes_ = 0;
  Bytes offloadable_bytes_ = 0;
};

}  // namespace dtr::engine
