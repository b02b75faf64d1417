#include "device/system_memory.h"

#include <unistd.h>

#include <catch2/catch.hpp>
#include <fstream>

namespace {

namespace fs = std::filesystem;
using dtr::device::available_system_memory;

struct Machine {
  fs::path root = fs::temp_directory_path() / ("dtr-machine-" + std::to_string(getpid()));

  Machine() { write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"); }
  ~Machine() {
    std::error_code ignored;
    fs::remove_all(root, ignored);
  }

  void write(const fs::path& file, const char* text) const {
    fs::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
  }
};

}  // namespace

TEST_CASE_METHOD(Machine, "without a container the machine's free memory counts") {
  write("proc/self/cgroup", "0::/\n");
  write("sys/fs/cgroup/memory.max", "max\n");
  CHECK(available_system_memory(root) == 8'192'000);
  CHECK(dtr::device::total_system_memory(root) == 9'216'000);
}

TEST_CASE_METHOD(Machine, "the tightest enclosing group counts, with its file cache as free") {
  write("proc/self/cgroup", "0::/job/task\n");
  write("sys/fs/cgroup/job/task/memory.max", "5000\n");
  write("sys/fs/cgroup/job/memory.max", "3000\n");
  write("sys/fs/cgroup/job/memory.current", "1000\n");
  write("sys/fs/cgroup/job/memory.stat", "active_file 7\ninactive_file 200\n");
  CHECK(available_system_memory(root) == 2207);
  CHECK(dtr::device::total_system_memory(root) == 3000);
  write("sys/fs/cgroup/job/memory.high", "2000\n");
  CHECK(available_system_memory(root) == 1207);
  write("sys/fs/cgroup/job/memory.max", "max\n");
  CHECK(available_system_memory(root) == 1207);
}

TEST_CASE_METHOD(Machine, "the first version of control groups counts too") {
  write("proc/self/cgroup", "3:cpu:/other\n2:memory:/not/mounted/here\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1500\n");
  CHECK(available_system_memory(root) == 2500);
}
