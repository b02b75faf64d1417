add_library(simulated_device MODULE generator.cpp kernels.cpp memory.cpp streams.cpp)
target_link_libraries(simulated_device PRIVATE dtr::dtr dtr_warnings)
target_include_directories(simulated_device PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(simulated_device PRIVATE -O0)  # The CPU's kernels do the work.

# Loading the device makes it the process's accelerator, so its tests get a process of their own.
set(tests tests/python/test_accelerator_offload.py tests/python/test_accelerator_rows.py
          tests/python/test_accelerator_inputs.py tests/simulated_device)
set(environment SIMULATED_DEVICE_LIBRARY=$<TARGET_FILE:simulated_device> OMP_NUM_THREADS=1
                DTR_COMMAND=$<TARGET_FILE:dtr_cli>
                PYTHONPATH=${PROJECT_BINARY_DIR}/stage:${CMAKE_CURRENT_SOURCE_DIR})
if(DTR_SANITIZE)
  # The installed package runs on this build's library. Python itself leaks.
  execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libasan.so OUTPUT_VARIABLE asan
                  OUTPUT_STRIP_TRAILING_WHITESPACE)
  list(APPEND environment LD_PRELOAD=${asan}:$<TARGET_FILE:dtr> ASAN_OPTIONS=detect_leaks=0)
elseif(DTR_BUILD_PYTHON)
  list(APPEND tests tests/python/test_accelerator.py)
else()
  return()
endif()
add_test(NAME simulated_device WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
         COMMAND ${Python_EXECUTABLE} -m pytest -q -p simulated_device ${tests})
set_tests_properties(simulated_device PROPERTIES ENVIRONMENT "${environment}" LABELS needs_torch)
