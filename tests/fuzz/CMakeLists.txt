# libFuzzer brings its own main. Without it the target is only compiled, so that it does not rot.
if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_executable(log_fuzzer log_fuzzer.cpp)
  target_link_options(log_fuzzer PRIVATE -fsanitize=fuzzer)
else()
  add_library(log_fuzzer OBJECT log_fuzzer.cpp)
endif()
target_link_libraries(log_fuzzer PRIVATE dtr_simulator dtr_warnings)
