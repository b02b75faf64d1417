# The build folder's stage/ holds an importable package, for work without installing.
set(stage ${PROJECT_BINARY_DIR}/stage/torch_dtr)

Python_add_library(dtr_python MODULE WITH_SOABI address_bindings.cpp bindings.cpp
                   explanation_bindings.cpp foreign_bindings.cpp)
find_library(torch_python torch_python NO_CACHE REQUIRED
             HINTS ${DTR_TORCH_library_dir} ${DTR_TORCH_version_file}/../lib)
target_include_directories(dtr_python PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(dtr_python PRIVATE dtr dtr_warnings ${torch_python})
target_compile_options(dtr_python PRIVATE -O1)  # Little here is on a hot path.
set_target_properties(dtr_python PROPERTIES OUTPUT_NAME _C UNITY_BUILD ON
                      LIBRARY_OUTPUT_DIRECTORY ${stage}/builds/${DTR_TORCH_version})

file(CONFIGURE OUTPUT ${stage}/_build_info.py CONTENT "VERSION = \"${PROJECT_VERSION}\"\n")
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/torch_dtr
     torch_dtr/*.py)
foreach(module ${modules})
  cmake_path(GET module PARENT_PATH folder)
  file(MAKE_DIRECTORY ${stage}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/torch_dtr/${module} ${stage}/${module} SYMBOLIC)
endforeach()
