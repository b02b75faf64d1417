// Finds what a run by tiles streams, and what it begins with. See Note [Tiles].
#pragma once

#include "engine/evictor.h"

namespace dtr::engine {

// The calls that a run is for: one, and any riders.
struct Readers {
  void add(std::span<Value* const> its_inputs, const RowInfo& rows);
  void add(const Operator& op);

  std::vector<Value*> inputs;
  std::vector<const Value*> whole;  // The values that must not be streamed.
  Bytes scratch_bytes = 0;
  Bytes result_bytes = 0;  // Of a result with whole rows that needs a buffer.
  Bytes narrow_bytes = 0;
  bool is_split = false;
};

// The scratch is an estimate, so a choice that cannot be undone leaves room for twice as much.
Bytes ample_scratch(const TiledRun& run);

class ChainFinder {
 public:
  ChainFinder(const Context& context, const Graph& graph, const Residency& residency,
              Evictor& evictor)
      : context_(context), graph_(graph), residency_(residency), evictor_(evictor) {}

  // `as_if_evicted` are resident values that are to be streamed.
  TiledRun find(const Readers& readers, std::span<Value* const> as_if_evicted = {}) const;
  // Makes the chain longer or shorter if its sources would leave no room for the run. It evicts
  // only values that have no copy, so it never waits for a disk.
  TiledRun find_one_that_fits(Readers readers);
  // False if the value could not be streamed afterwards, and so stays.
  bool evict_to_stream(Value& value);
  // With no margin for an error in the scratch.
  bool could_barely_fit(const Readers& readers) const;

  // Whether the bytes would fit once all that can go has been evicted.
  bool could_fit(Bytes bytes) const { return context_.fits(bytes - residency_.evictable_bytes()); }
  bool takes_part_of_the_room(Bytes bytes, Bytes parts) const;
  static bool can_be_streamed(const Value& value);

  bool streams_everything = false;
  bool has_split = false;  // Whether this step has split a call.

 private:
  bool is_worth_streaming(const Value& value) const;
  bool could_be_streamed_if_evicted(const Value& value) const;
  Bytes need_of(const TiledRun& run, const Readers& readers) const;
  Value* find_source_to_stream(const TiledRun& run, const Readers& readers) const;
  void lengthen(const Readers& readers);
  bool shorten(Readers& readers) const;

  const Context& context_;
  const Graph& graph_;
  const Residency& residency_;
  Evictor& evictor_;
};

}  // namespace dtr::engine
