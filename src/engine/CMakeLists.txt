file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(dtr_engine STATIC ${sources})
target_include_directories(dtr_engine PUBLIC ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(dtr_engine PRIVATE dtr_warnings)
if(DTR_SANITIZE)
  target_compile_options(dtr_engine PRIVATE -O1)  # Its randomized tests take minutes at -O0.
endif()
