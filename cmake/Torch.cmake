# Makes the target dtr::torch from the torch that Python imports. find_package(Torch) is not used
# because with a CUDA build it demands the toolkit, which we do not need.
set(python_components Interpreter)
if(DTR_BUILD_PYTHON)
  list(APPEND python_components Development.Module)
endif()
find_package(Python 3.10 REQUIRED COMPONENTS ${python_components})

execute_process(COMMAND ${Python_EXECUTABLE} ${CMAKE_CURRENT_LIST_DIR}/describe_torch.py
                OUTPUT_VARIABLE torch_facts OUTPUT_STRIP_TRAILING_WHITESPACE
                RESULT_VARIABLE failed)
if(failed)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torch. Install torch 2.11 or later, "
                      "choose another Python with -DPython_EXECUTABLE=..., or build only the "
                      "simulator with -DDTR_WITH_TORCH=OFF.")
endif()
foreach(fact version include_dirs library_dir version_file)
  string(JSON DTR_TORCH_${fact} GET "${torch_facts}" ${fact})
endforeach()
if(DTR_TORCH_version VERSION_LESS 2.11)
  message(FATAL_ERROR "torch-dtr needs torch 2.11 or later, not ${DTR_TORCH_version}")
endif()
message(STATUS "Building against torch ${DTR_TORCH_version}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${DTR_TORCH_version_file})

include(${CMAKE_CURRENT_LIST_DIR}/TorchTarget.cmake)

# NVTX is header-only, and comes with the toolkit and with CUDA wheels.
file(GLOB wheel_includes ${DTR_TORCH_library_dir}/../../nvidia/*/include)
find_path(DTR_NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h HINTS ${wheel_includes}
          PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES include)

# PyTorch's header of its CUDA allocator includes CUDA's own. NVIDIA's wheels have all of those but
# crt/, which Triton's wheel has. We call nothing that they declare.
if(EXISTS ${DTR_TORCH_library_dir}/libc10_cuda.so)
  file(GLOB triton_includes ${DTR_TORCH_library_dir}/../../triton/backends/nvidia/include)
  set(places HINTS ${wheel_includes} ${triton_includes}
             PATHS ENV CUDA_HOME ENV CONDA_PREFIX /usr/local/cuda
             PATH_SUFFIXES include targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include)
  find_path(DTR_CUDA_RUNTIME_DIR cuda_runtime_api.h ${places})
  find_path(DTR_CUDA_CRT_DIR crt/host_defines.h ${places})
  if(DTR_CUDA_RUNTIME_DIR AND DTR_CUDA_CRT_DIR)
    set(DTR_CUDA_INCLUDE_DIRS ${DTR_CUDA_RUNTIME_DIR} ${DTR_CUDA_CRT_DIR})
  else()
    message(WARNING "CUDA's headers were not found, so torch-dtr will not see the blocks of the "
                    "CUDA allocator or the memory fraction, and will be slower on a full card. Set "
                    "CUDA_HOME to a toolkit.")
  endif()
endif()
