add_library(dtr_explanation STATIC summary.cpp)
target_include_directories(dtr_explanation PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(dtr_explanation PUBLIC dtr_engine PRIVATE dtr_warnings)
