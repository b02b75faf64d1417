# Most of the branches on an operator's path are for rare cases, which the compiler cannot know. So
# that path is compiled twice: first to count its branches in a few training steps on the CPU, and
# then by those counts. That saves about a quarter of our time on the host, for any device.
#
# `path` and `rest` are the object libraries that make up the runtime.
function(dtr_compile_by_profile path rest)
  # GCC finds a function's counts only if both compilations have one source and one base name.
  set(base ${CMAKE_CURRENT_BINARY_DIR}/${path})
  get_target_property(includes ${path} SOURCES)
  list(TRANSFORM includes REPLACE "(.+)" "#include \"\\1\"  // NOLINT(bugprone-suspicious-include)\n")
  list(JOIN includes "" includes)
  # The script's hash is in that source, so that changing the script compiles it again.
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/count_branches.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script})
  file(SHA1 ${script} hash)
  file(CONFIGURE OUTPUT ${base}.cpp CONTENT "// ${hash}\n${includes}" @ONLY)
  set_target_properties(${path} PROPERTIES SOURCES ${base}.cpp UNITY_BUILD OFF)

  add_library(dtr_counting_path OBJECT ${base}.cpp)
  set_target_properties(dtr_counting_path PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF)
  target_compile_options(dtr_counting_path PRIVATE -fprofile-generate -dumpbase ${base})
  target_link_libraries(dtr_counting_path PRIVATE dtr_runtime_options)

  add_library(dtr_counting MODULE $<TARGET_OBJECTS:dtr_counting_path> $<TARGET_OBJECTS:${rest}>
              ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/entry.cpp)
  target_compile_options(dtr_counting PRIVATE -O0)
  target_link_libraries(dtr_counting PRIVATE dtr_runtime_options)
  target_link_options(dtr_counting PRIVATE -fprofile-generate)

  add_custom_command(
    OUTPUT ${base}.gcda DEPENDS dtr_counting ${script} VERBATIM
    COMMENT "Counting branches (if this fails, build with -DDTR_USE_PROFILE=OFF)"
    COMMAND ${CMAKE_COMMAND} -E rm -f ${base}.gcda
    COMMAND ${CMAKE_COMMAND} -E env --unset=GCOV_PREFIX --unset=GCOV_PREFIX_STRIP
            ${Python_EXECUTABLE} ${script} $<TARGET_FILE:dtr_counting>)
  add_custom_target(dtr_counts DEPENDS ${base}.gcda)

  add_dependencies(${path} dtr_counts)
  # Partial, because code that has not run, such as an accelerator's, must not be taken for rare.
  target_compile_options(${path} PRIVATE -fprofile-use -fprofile-partial-training
                         -fprofile-correction -dumpbase ${base})
endfunction()
