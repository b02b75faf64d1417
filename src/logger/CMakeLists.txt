add_library(dtr_logger STATIC format.cpp log_file.cpp log_reader.cpp log_writer.cpp record.cpp
                              trace_builder.cpp)
target_link_libraries(dtr_logger PUBLIC dtr_engine dtr_explanation PRIVATE dtr_json dtr_warnings)
