add_library(dtr_test_main STATIC catch_main.cpp)
target_link_libraries(dtr_test_main PUBLIC dtr_catch2 dtr_warnings)
target_compile_options(dtr_test_main PRIVATE -O0)  # Optimizing Catch2 takes longer than running it.

# Makes one Catch2 program of the sources in a folder.
function(dtr_test_suite folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(${folder}_tests ${sources})
  target_link_libraries(${folder}_tests PRIVATE dtr_test_main ${ARGN})
  target_compile_definitions(${folder}_tests PRIVATE
                             DTR_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
  add_test(NAME ${folder} COMMAND ${folder}_tests)
endfunction()

dtr_test_suite(engine dtr_engine)
dtr_test_suite(logger dtr_logger dtr_json)
dtr_test_suite(simulator dtr_simulator dtr_json)
target_compile_options(logger_tests PRIVATE -O0)
target_compile_options(simulator_tests PRIVATE -O0)
add_subdirectory(fuzz)

# The library exports none of its parts. Those that need no torch are compiled again here.
set(src ${PROJECT_SOURCE_DIR}/src)
dtr_test_suite(runtime_parts dtr_engine)
target_sources(runtime_parts_tests PRIVATE
               ${src}/cost/calibration.cpp ${src}/device/block_map.cpp ${src}/device/windows.cpp
               ${src}/device/page_pool.cpp ${src}/device/system_memory.cpp
               ${src}/runtime/scope/slowdown_meter.cpp ${src}/runtime/scope/step_tracker.cpp
               ${src}/runtime/diagnosis/verdict_text.cpp ${src}/transfer/free_ranges.cpp)
target_include_directories(runtime_parts_tests PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(runtime_parts_tests PRIVATE -O0)
dtr_test_suite(locking dtr_engine)
target_sources(locking_tests PRIVATE
               engine/checked_driver.cpp ${src}/locking/lock.cpp ${src}/locking/watched_mutex.cpp)
target_compile_options(locking_tests PRIVATE -O0)

if(DTR_WITH_TORCH)
  dtr_test_suite(runtime dtr::dtr dtr_engine)
  target_compile_options(runtime_tests PRIVATE -O0)
  add_subdirectory(simulated_device)
  # The other parts are tested in the library's own objects.
  dtr_test_suite(runtime_units $<TARGET_PROPERTY:dtr,LINK_LIBRARIES>)
  target_sources(runtime_units_tests PRIVATE $<TARGET_OBJECTS:dtr_on_the_path>
                 $<TARGET_OBJECTS:dtr_off_the_path> $<TARGET_OBJECTS:dtr>
                 $<TARGET_OBJECTS:simulated_device>)
  target_include_directories(runtime_units_tests PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_compile_options(runtime_units_tests PRIVATE -O0)
  set_tests_properties(runtime runtime_units PROPERTIES LABELS needs_torch)
endif()
if(DTR_WITH_TORCH AND DTR_BUILD_PYTHON)
  add_subdirectory(cuda_stand_in)
endif()
