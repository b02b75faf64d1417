#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>

namespace dtr::testing {

inline std::string read_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

inline std::string fixture(const std::string& name) { return DTR_FIXTURES "/" + name; }

inline std::string replace_all(std::string text, std::string_view from, std::string_view to) {
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text = text.substr(0, at).append(to).append(text, at + from.size());
  }
  return text;
}

class ScratchFolder {
 public:
  ScratchFolder() : root_(std::filesystem::temp_directory_path() / "dtr-test-XXXXXX") {
    if (mkdtemp(root_.data()) == nullptr) throw std::runtime_error("cannot create " + root_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(root_, ignored);
  }

  std::string path(const std::string& name) const { return root_ + "/" + name; }

  std::string write(const std::string& name, const std::string& text) const {
    std::ofstream(path(name), std::ios::binary) << text;
    return path(name);
  }

 private:
  std::string root_;
};

}  // namespace dtr::testing
