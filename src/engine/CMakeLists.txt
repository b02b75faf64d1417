file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(dtr_engine STATIC ${sources})
target_include_directories(dtr_engine PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(dtr_engine PRIVATE dtr_warnings)
