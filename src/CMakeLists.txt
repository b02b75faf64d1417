# The runtime: all that needs torch. It has two units: the path that every operator takes, which is
# compiled by a profile, and the rest.
file(GLOB_RECURSE on_the_path CONFIGURE_DEPENDS api/*.cpp checkpoint_tensor/*.cpp cost/*.cpp
     hooks/*.cpp locking/*.cpp operators/*.cpp overloads/*.cpp replay/*.cpp runtime/*.cpp
     transfer/*.cpp)
file(GLOB device_sources CONFIGURE_DEPENDS device/*.cpp)
list(APPEND on_the_path ${device_sources})
set(off_the_path ${on_the_path})
list(FILTER off_the_path INCLUDE REGEX
     "/src/(api|cost|hooks|transfer|runtime/(card|offloading|sharding|tiles))/|/(advisor|block_map|fingerprint|lists|logs|minimizer|refusal_writer|row_rules|system_memory|windows)\\.cpp")
list(FILTER off_the_path EXCLUDE REGEX "/(allocators|placer|row_description|row_layout|row_planner)\\.cpp")
list(REMOVE_ITEM on_the_path ${off_the_path})

add_library(dtr_runtime_options INTERFACE)
target_include_directories(dtr_runtime_options INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(dtr_runtime_options INTERFACE dtr::torch dtr_logger dtr_warnings ${CMAKE_DL_LIBS})
target_compile_options(dtr_runtime_options INTERFACE -fno-plt)
if(DTR_NVTX_INCLUDE_DIR)
  target_compile_definitions(dtr_runtime_options INTERFACE DTR_WITH_NVTX)
  target_include_directories(dtr_runtime_options SYSTEM INTERFACE ${DTR_NVTX_INCLUDE_DIR})
endif()

add_library(dtr_on_the_path OBJECT ${on_the_path})
add_library(dtr_off_the_path OBJECT ${off_the_path})
target_link_libraries(dtr_on_the_path PRIVATE dtr_runtime_options)
target_link_libraries(dtr_off_the_path PRIVATE dtr_runtime_options)
if(DTR_USE_PROFILE)
  get_target_property(engines_part dtr_engine DTR_ON_THE_PATH)
  target_sources(dtr_on_the_path PRIVATE ${engines_part})
  include(${PROJECT_SOURCE_DIR}/cmake/branch_profile/BranchProfile.cmake)
  dtr_compile_by_profile(dtr_on_the_path dtr_off_the_path)
endif()

# The profiled unit comes first, as the linker takes each inline function from the first that has it.
add_library(dtr SHARED $<TARGET_OBJECTS:dtr_on_the_path> $<TARGET_OBJECTS:dtr_off_the_path>)
add_library(dtr::dtr ALIAS dtr)
target_include_directories(dtr PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(dtr PUBLIC dtr::torch PRIVATE dtr_runtime_options)
target_link_options(dtr PRIVATE $<$<NOT:$<BOOL:${DTR_SANITIZE}>>:LINKER:--no-undefined>)
if(DTR_CUDA_INCLUDE_DIRS)
  # In a unit of their own: beside these, other code would inline methods that call the CUDA runtime.
  file(GLOB cuda_sources CONFIGURE_DEPENDS device/cuda/*.cpp)
  target_sources(dtr PRIVATE ${cuda_sources})
  target_include_directories(dtr SYSTEM PRIVATE ${DTR_CUDA_INCLUDE_DIRS})
  target_link_libraries(dtr PRIVATE ${DTR_TORCH_library_dir}/libc10_cuda.so)
endif()
