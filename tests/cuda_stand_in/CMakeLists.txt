# `run` builds the library. This target is never built: it tells clang-tidy how to read the sources.
execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/build_stand_in.py --includes
                OUTPUT_VARIABLE cuda_includes OUTPUT_STRIP_TRAILING_WHITESPACE)
if(cuda_includes)
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_library(cuda_stand_in OBJECT EXCLUDE_FROM_ALL ${sources})
  target_include_directories(cuda_stand_in SYSTEM PRIVATE ${cuda_includes})
  target_link_libraries(cuda_stand_in PRIVATE dtr_warnings)
endif()

add_test(NAME cuda_stand_in WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${Python_EXECUTABLE} -m pytest -q
                 tests/python/test_accelerator.py tests/python/test_accelerator_offload.py
                 tests/python/test_accelerator_rows.py
                 tests/python/test_cuda.py tests/python/test_kernels_triton.py tests/cuda_stand_in
                 benchmarks/race tools/gpu_check)
set(environment DTR_REQUIRE_CUDA=1 OMP_NUM_THREADS=1 PYTHONPATH=${PROJECT_BINARY_DIR}/stage)
set_tests_properties(cuda_stand_in PROPERTIES ENVIRONMENT "${environment}" LABELS needs_torch
                                              SKIP_RETURN_CODE 77)
