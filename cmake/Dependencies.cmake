# Header-only libraries: the system's package if there is one, else a pinned download. To build with
# no network, pass -DDTR_HEADER_DIR=<a folder that holds nlohmann/, CLI/ and catch2/>.
include(FetchContent)
set(DTR_HEADER_DIR "" CACHE PATH "Folder with the header-only dependencies")

function(dtr_header_library name header include_dir repository tag)
  find_path(DTR_${name}_INCLUDE_DIR ${header} HINTS ${DTR_HEADER_DIR})
  set(directory ${DTR_${name}_INCLUDE_DIR})
  if(NOT directory)
    message(STATUS "No ${header} on this system; downloading ${name} ${tag}")
    # SOURCE_SUBDIR names no folder, so that the library's own build is not run.
    FetchContent_Declare(${name} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON
                         SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(${name})
    set(directory ${${name}_SOURCE_DIR}/${include_dir})
  endif()
  add_library(dtr_${name} INTERFACE)
  target_include_directories(dtr_${name} SYSTEM INTERFACE ${directory})
endfunction()

dtr_header_library(json nlohmann/json.hpp single_include https://github.com/nlohmann/json v3.11.3)
dtr_header_library(cli11 CLI/CLI.hpp include https://github.com/CLIUtils/CLI11 v2.4.2)
if(DTR_BUILD_TESTS)
  dtr_header_library(catch2 catch2/catch.hpp single_include https://github.com/catchorg/Catch2
                     v2.13.10)
endif()
