#include "device/system_memory.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace dtr::device {
namespace {

using engine::Bytes;
using std::filesystem::path;

// Empty also for "max", which is how a control group says that it has no limit.
std::optional<Bytes> read_number(const path& file) {
  Bytes number = 0;
  return std::ifstream(file) >> number ? std::optional(number) : std::nullopt;
}

std::optional<Bytes> read_field(const path& file, std::string_view name) {
  std::ifstream stream(file);
  Bytes number = 0;
  for (std::string word; stream >> word;) {
    if (word == name && stream >> number) return number;
  }
  return std::nullopt;
}

struct GroupFiles {
  const char* mount;
  std::vector<const char*> limits;  // Above "high" the system throttles, and above "max" it kills.
  const char* usage;
  std::array<const char*, 2> reclaimable;
};

const GroupFiles& files_of_version(bool is_second) {
  static const GroupFiles kFirst{"sys/fs/cgroup/memory",
                                 {"memory.limit_in_bytes"},
                                 "memory.usage_in_bytes",
                                 {"total_active_file", "total_inactive_file"}};
  static const GroupFiles kSecond{"sys/fs/cgroup",
                                  {"memory.max", "memory.high"},
                                  "memory.current",
                                  {"active_file", "inactive_file"}};
  return is_second ? kSecond : kFirst;
}

enum class Usage : std::uint8_t { kCounts, kIgnored };

Bytes room_in_group(const path& root, const GroupFiles& files, path group, Usage usage) {
  Bytes room = engine::kNoLimit;
  for (group = group.relative_path();; group = group.parent_path()) {
    const path folder = root / files.mount / group;
    for (const char* name : files.limits) {
      const auto limit = read_number(folder / name);
      if (!limit) continue;
      Bytes used = read_number(folder / files.usage).value_or(0);
      for (const char* field : files.reclaimable)
        used -= read_field(folder / "memory.stat", field).value_or(0);
      room = std::min(room, *limit - (usage == Usage::kCounts ? std::max<Bytes>(used, 0) : 0));
    }
    if (group.empty()) return room;
  }
}

Bytes find_room(const path& root, Usage usage) {
  const auto kibibytes =
      read_field(root / "proc/meminfo", usage == Usage::kCounts ? "MemAvailable:" : "MemTotal:");
  if (!kibibytes) {
    throw std::runtime_error(
        "this limit needs /proc/meminfo, which cannot be read; give the limit in bytes");
  }
  Bytes room = *kibibytes * 1024;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool version2 = line.starts_with("0::");
    if (!version2 && line.find(":memory:") == std::string::npos) continue;
    const path group = line.substr(line.find(':', line.find(':') + 1) + 1);
    room = std::min(room, room_in_group(root, files_of_version(version2), group, usage));
  }
  return std::max<Bytes>(room, 0);
}

}  // namespace

Bytes available_system_memory(const path& root) { return find_room(root, Usage::kCounts); }

Bytes total_system_memory(const path& root) { return find_room(root, Usage::kIgnored); }

}  // namespace dtr::device
