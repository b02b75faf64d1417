add_library(simulated_device MODULE generator.cpp kernels.cpp memory.cpp streams.cpp)
target_link_libraries(simulated_device PRIVATE dtr::dtr dtr_warnings)
target_include_directories(simulated_device PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(simulated_device PRIVATE -O0)  # The CPU's kernels do the work.

# Loading the device makes it the process's accelerator, so its tests get a process of their own.
add_test(NAME simulated_device WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
         COMMAND ${Python_EXECUTABLE} -m pytest -q -p simulated_device
                 tests/python/test_accelerator.py tests/python/test_accelerator_offload.py
                 tests/python/test_accelerator_rows.py
                 tests/simulated_device)
set(environment SIMULATED_DEVICE_LIBRARY=$<TARGET_FILE:simulated_device> OMP_NUM_THREADS=1
                DTR_COMMAND=$<TARGET_FILE:dtr_cli>
                PYTHONPATH=${PROJECT_BINARY_DIR}/stage:${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(simulated_device PROPERTIES ENVIRONMENT "${environment}")
