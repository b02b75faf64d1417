# The runtime: all that needs torch.
file(GLOB sources CONFIGURE_DEPENDS api/*.cpp checkpoint_tensor/*.cpp device/*.cpp overloads/*.cpp)
add_library(dtr SHARED ${sources})
add_library(dtr::dtr ALIAS dtr)
target_include_directories(dtr PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(dtr PUBLIC dtr::torch PRIVATE dtr_logger dtr_warnings ${CMAKE_DL_LIBS})
target_link_options(dtr PRIVATE $<$<NOT:$<BOOL:${DTR_SANITIZE}>>:LINKER:--no-undefined>)
target_compile_options(dtr PRIVATE -fno-plt)
# Nearly every source needs the dispatcher's headers, which take far longer than the source itself.
target_precompile_headers(dtr PRIVATE <ATen/Context.h> <ATen/core/Tensor.h>
                          <ATen/core/dispatch/Dispatcher.h>)
if(DTR_NVTX_INCLUDE_DIR)
  set_source_files_properties(device/profiler_range.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
                              COMPILE_OPTIONS "-DDTR_WITH_NVTX;-isystem${DTR_NVTX_INCLUDE_DIR}")
endif()
