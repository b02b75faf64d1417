#include "simulator/offload_options.h"

#include <stdexcept>

#include "engine/sizes.h"
#include "logger/format.h"

namespace dtr::simulator {
namespace {

engine::Bytes parse_bandwidth(const std::string& text) {
  const auto bytes =
      engine::parse_size(text.ends_with("/s") ? text.substr(0, text.size() - 2) : text);
  if (bytes && *bytes > 0) return *bytes;
  throw std::invalid_argument("invalid bandwidth " + logger::excerpt(text) +
                              "; give a size for each second, such as 25GB/s");
}

engine::Bytes parse_offload_limit(const std::string& text) {
  if (text == "auto" || text == "none") return engine::kNoLimit;
  if (const auto bytes = engine::parse_size(text)) return *bytes;
  throw std::invalid_argument("invalid offload limit " + logger::excerpt(text) + "; give " +
                              std::string(engine::kSizeForms));
}

}  // namespace

engine::Link OffloadOptions::resolve(const engine::Link& recorded) const {
  if (destination && destination != "host" && destination != "disk" && destination != "none") {
    throw std::invalid_argument("invalid --offload " + logger::excerpt(*destination) +
                                "; give host, disk or none");
  }
  engine::Link link = recorded;
  if (destination == "none") {
    link = {};
  } else if (destination && !recorded.is_open()) {
    link.bytes_per_second =
        destination == "host" ? engine::kUsualHostBytesPerSecond : engine::kUsualDiskBytesPerSecond;
  }
  if (bandwidth) link.bytes_per_second = parse_bandwidth(*bandwidth);
  if (limit) link.capacity = parse_offload_limit(*limit);
  if (destination == "none" ? bandwidth || limit : limit && !link.is_open()) {
    throw std::invalid_argument(
        "--bandwidth and --offload-limit need --offload host or --offload disk");
  }
  return link;
}

}  // namespace dtr::simulator
