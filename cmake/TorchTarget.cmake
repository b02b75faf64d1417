# Used by the build and by the installed package. Needs DTR_TORCH_include_dirs and _library_dir.
if(NOT TARGET dtr::torch)
  add_library(dtr::torch INTERFACE IMPORTED)
  target_include_directories(dtr::torch SYSTEM INTERFACE ${DTR_TORCH_include_dirs})
  foreach(library torch_cpu c10)
    target_link_libraries(dtr::torch INTERFACE ${DTR_TORCH_library_dir}/lib${library}.so)
  endforeach()
  target_compile_features(dtr::torch INTERFACE cxx_std_20)
endif()
