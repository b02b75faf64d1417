# The runtime: all that needs torch.
file(GLOB hot_sources CONFIGURE_DEPENDS
     checkpoint_tensor/*.cpp locking/*.cpp overloads/*.cpp replay/*.cpp runtime/*.cpp)
file(GLOB sources CONFIGURE_DEPENDS api/*.cpp cost/*.cpp device/*.cpp hooks/*.cpp
     transfer/*.cpp)
list(APPEND sources ${hot_sources})
add_library(dtr SHARED ${sources})
add_library(dtr::dtr ALIAS dtr)
target_include_directories(dtr PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(dtr PUBLIC dtr::torch PRIVATE dtr_logger dtr_warnings ${CMAKE_DL_LIBS})
target_link_options(dtr PRIVATE $<$<NOT:$<BOOL:${DTR_SANITIZE}>>:LINKER:--no-undefined>)
target_compile_options(dtr PRIVATE -fno-plt)
# Two units, one for each of two cores. An operator's path lies within the first.
set_source_files_properties(${sources} PROPERTIES UNITY_GROUP rest)
set_source_files_properties(${hot_sources} PROPERTIES UNITY_GROUP operators)
set_source_files_properties(overloads/unboxed.cpp runtime/card.cpp runtime/compactor.cpp
                            runtime/placer.cpp runtime/advisor.cpp runtime/minimizer.cpp
                            runtime/log_endings.cpp runtime/offloader.cpp runtime/offloadables.cpp
                            runtime/suspension.cpp runtime/tiler.cpp replay/row_call.cpp
                            replay/row_layout.cpp replay/row_rules.cpp replay/tile_chain.cpp
                            PROPERTIES UNITY_GROUP rest)
set_target_properties(dtr PROPERTIES UNITY_BUILD_MODE GROUP)
if(DTR_CUDA_INCLUDE_DIRS)
  # In a unit of their own: beside these, other code would inline methods that call the CUDA runtime.
  file(GLOB cuda_sources CONFIGURE_DEPENDS device/cuda/*.cpp)
  target_sources(dtr PRIVATE ${cuda_sources})
  set_source_files_properties(${cuda_sources} PROPERTIES UNITY_GROUP cuda)
  target_include_directories(dtr SYSTEM PRIVATE ${DTR_CUDA_INCLUDE_DIRS})
  target_link_libraries(dtr PRIVATE ${DTR_TORCH_library_dir}/libc10_cuda.so)
endif()
if(DTR_NVTX_INCLUDE_DIR)
  target_compile_definitions(dtr PRIVATE DTR_WITH_NVTX)
  target_include_directories(dtr SYSTEM PRIVATE ${DTR_NVTX_INCLUDE_DIR})
endif()
