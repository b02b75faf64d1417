cmake_minimum_required(VERSION 3.24)
project(dtr VERSION 0.1.0 LANGUAGES CXX)

option(DTR_WITH_TORCH "Build the runtime; without it, only the engine and the simulator" ON)
option(DTR_BUILD_PYTHON "Build the Python package" ${DTR_WITH_TORCH})
option(DTR_BUILD_TESTS "Build the Catch2 suites" OFF)
option(DTR_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(DTR_SANITIZE_THREADS "Build with ThreadSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# Headers take far longer to compile than the sources that include them, torch's above all.
option(CMAKE_UNITY_BUILD "Compile each target's sources together" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

# See cmake/branch_profile/BranchProfile.cmake.
include(CMakeDependentOption)
cmake_dependent_option(
  DTR_USE_PROFILE "Compile the runtime by a profile, which the build takes" ON
  "CMAKE_CXX_COMPILER_ID STREQUAL GNU;CMAKE_BUILD_TYPE STREQUAL Release;NOT CMAKE_CROSSCOMPILING;NOT DTR_SANITIZE;NOT DTR_SANITIZE_THREADS"
  OFF)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

add_library(dtr_warnings INTERFACE)
target_compile_options(dtr_warnings INTERFACE -Wall -Wextra -Wno-missing-field-initializers)
if(DTR_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
elseif(DTR_SANITIZE_THREADS)
  add_compile_options(-fsanitize=thread)
  add_link_options(-fsanitize=thread)
endif()

include(cmake/Dependencies.cmake)

add_subdirectory(src/engine)
add_subdirectory(src/explanation)
add_subdirectory(src/logger)
add_subdirectory(src/simulator)
if(DTR_WITH_TORCH)
  include(cmake/Torch.cmake)
  add_subdirectory(src)
  if(DTR_BUILD_PYTHON)
    add_subdirectory(python)
  endif()
endif()
include(cmake/Install.cmake)

if(DTR_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
