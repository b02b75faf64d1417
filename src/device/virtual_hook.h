// Note [Hooking the allocator]
// A limit is exact only if we hear of each allocation beforehand, workspaces included. PyTorch has
// no such hook on an accelerator. It refuses to swap the allocator once that has been used, old
// storages would still resize through the old one, and a forwarding wrapper would need some forty
// methods that differ in each release. So we replace single entries of the allocator's table of
// virtual functions, by the rules of the Itanium C++ ABI, which every Linux compiler follows. The
// blocks are still PyTorch's own, with its deleter, so record_stream and IPC work on them.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdint>
#include <system_error>
#include <utility>

namespace dtr::device {

template <typename Class, typename Result, typename... Arguments>
class VirtualHook {
 public:
  using Function = Result (*)(Class*, Arguments...);

  // Routes `method` to `replacement` for good, on all objects of this object's dynamic type.
  void install(Class& object, Result (Class::*method)(Arguments...), Function replacement) {
    struct MethodPointer {
      std::uintptr_t offset;  // In the table. Some processors add 1, to mark it as virtual.
      std::ptrdiff_t adjustment;
    };
    Function* table = *reinterpret_cast<Function**>(&object);
    Function& entry = table[std::bit_cast<MethodPointer>(method).offset / sizeof(Function)];
    if (entry == replacement) return;

    // The page stays writable, as it may hold variables too.
    const auto page_size = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
    char* page =
        reinterpret_cast<char*>(&entry) - std::bit_cast<std::uintptr_t>(&entry) % page_size;
    if (mprotect(page, page_size, PROT_READ | PROT_WRITE) != 0) {
      throw std::system_error(errno, std::generic_category(),
                              "torch_dtr cannot hook the accelerator's allocator");
    }
    original_ = entry;
    std::atomic_ref(entry).store(replacement);
  }

  Result call_original(Class* object, Arguments... arguments) const {
    return original_(object, std::move(arguments)...);
  }

 private:
  Function original_ = nullptr;
};

}  // namespace dtr::device
