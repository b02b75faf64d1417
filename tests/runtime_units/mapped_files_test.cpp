#include "runtime/offloading/mapped_files.h"

#include <ATen/ops/from_file.h>
#include <c10/util/tempfile.h>

#include "rig.h"

namespace dtr::runtime::testing {
namespace {

struct MappedRig {
  MappedRig() { shared.fill_(1); }
  at::Tensor map(bool is_shared) const {
    return at::from_file(file.name, is_shared, kElements, c10::kFloat);
  }

  c10::TempFile file = c10::make_tempfile();
  at::Tensor shared = map(/*is_shared=*/true);
};

}  // namespace

TEST_CASE_METHOD(MappedRig, "mapped files: only a loader's private mapping counts as one") {
  CHECK(is_mapped_from_a_file(*storage_of(map(/*is_shared=*/false))));
  CHECK_FALSE(is_mapped_from_a_file(*storage_of(shared)));
  CHECK_FALSE(is_mapped_from_a_file(*storage_of(filled(1))));
}

TEST_CASE_METHOD(MappedRig, "mapped files: paging out keeps a write that the file has not seen") {
  const at::Tensor loaded = map(/*is_shared=*/false);
  first_of(loaded) = 5;
  page_out(&first_of(loaded), kBytes);
  read_into_cache(&first_of(loaded), kBytes);
  CHECK(loaded.sum().item<float>() == kElements + 4);
}

TEST_CASE_METHOD(MappedRig, "mapped files: detached bytes keep their address and their values") {
  const at::Tensor attached = map(/*is_shared=*/false);
  const at::Tensor detached = map(/*is_shared=*/false);
  detach_from_file(&first_of(detached) + 1, kBytes - 2 * sizeof(float));  // Within its pages.
  shared.fill_(2);
  CHECK(attached.equal(filled(2)));
  CHECK(detached.equal(filled(1)));
}

}  // namespace dtr::runtime::testing
