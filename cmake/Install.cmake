# A wheel has the same layout as `cmake --install`, inside a folder of the Python package that is
# named after the torch. So wheels for several can be joined.
if(SKBUILD)
  set(root torch_dtr/builds/${DTR_TORCH_version}/)
  install(TARGETS dtr_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  set(root "")
  install(TARGETS dtr_cli DESTINATION bin)
endif()
if(NOT DTR_WITH_TORCH)
  return()
endif()

include(CMakePackageConfigHelpers)
set(config_dir ${root}lib/cmake/dtr)
set_target_properties(dtr PROPERTIES INSTALL_RPATH "$ORIGIN/../../../../torch/lib")
if(NOT SKBUILD)
  set_property(TARGET dtr APPEND PROPERTY INSTALL_RPATH ${DTR_TORCH_library_dir})
endif()
install(TARGETS dtr EXPORT dtrTargets LIBRARY DESTINATION ${root}lib
        INCLUDES DESTINATION ${root}include)
install(DIRECTORY include/dtr DESTINATION ${root}include)
install(EXPORT dtrTargets NAMESPACE dtr:: DESTINATION ${config_dir})
configure_file(cmake/dtrConfig.cmake.in dtrConfig.cmake @ONLY)
write_basic_package_version_file(dtrConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/dtrConfig.cmake ${PROJECT_BINARY_DIR}/dtrConfigVersion.cmake
              cmake/TorchTarget.cmake
        DESTINATION ${config_dir})

if(SKBUILD AND DTR_BUILD_PYTHON)
  set_target_properties(dtr_python PROPERTIES INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../../../torch/lib")
  install(TARGETS dtr_python DESTINATION ${root})
  install(FILES ${PROJECT_BINARY_DIR}/stage/torch_dtr/_build_info.py DESTINATION torch_dtr)
endif()
