find_package(Threads REQUIRED)

add_library(dtr_simulator STATIC budget.cpp command.cpp options.cpp output.cpp plot.cpp report.cpp
                                 sweep.cpp text.cpp timeline.cpp workload.cpp)
target_link_libraries(dtr_simulator PUBLIC dtr_logger
                      PRIVATE dtr_cli11 dtr_json dtr_warnings Threads::Threads)
set_source_files_properties(options.cpp PROPERTIES COMPILE_DEFINITIONS
                            DTR_VERSION="${PROJECT_VERSION}")

add_executable(dtr_cli main.cpp)
target_link_libraries(dtr_cli PRIVATE dtr_simulator dtr_warnings)
set_target_properties(dtr_cli PROPERTIES OUTPUT_NAME dtr
                                         RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
