# ENGRAM_CUDA, and how .cu files compile. The runtime is linked statically and cuBLASLt is opened
# when a layer is loaded, so the library needs no toolkit and no driver to load.
if(NOT DEFINED ENGRAM_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  set(have_nvcc ${CMAKE_CUDA_COMPILER})
endif()
if(have_nvcc)
  set(have_nvcc ON)
endif()
option(ENGRAM_CUDA "Build the CUDA backend (by default, if nvcc is found)" ${have_nvcc})

if(ENGRAM_CUDA)
  # Ada runs Ampere's code, and GPUs after Hopper compile Hopper's PTX.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # CUDA::cudart_static, for the one target that needs it
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  find_package(CUDAToolkit 12.5 REQUIRED)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # which first knew that nvcc has C++20
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()

  # Division and square root are within 2 ulp. Subnormals stay, since every code decodes exactly.
  set(ENGRAM_CUDA_FLAGS --expt-relaxed-constexpr --prec-div=false --prec-sqrt=false)
  if(ENGRAM_WERROR)
    list(APPEND ENGRAM_CUDA_FLAGS --Werror=all-warnings)
  endif()
endif()
