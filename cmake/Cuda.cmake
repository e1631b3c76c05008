# ENGRAM_CUDA, and how .cu files compile. The runtime is linked statically and cuBLASLt is opened
# when a layer is loaded, so the library needs no toolkit and no driver to load.
include(CheckLanguage)
set(oldest_cuda 12.5)  # the Makefile has it too

# The nvcc that CMake would take, as a command. It is asked before CMake tries it, because an old
# one often fails on a new GCC, with a message that does not name the cause.
function(find_nvcc result)
  if(CMAKE_CUDA_COMPILER)
    set(nvcc ${CMAKE_CUDA_COMPILER})
  elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
    get_filename_component(nvcc "$ENV{CUDACXX}" PROGRAM PROGRAM_ARGS ignored)
  else()
    find_program(nvcc nvcc PATHS $ENV{CUDA_PATH}/bin NO_CACHE)
  endif()
  set(${result} ${nvcc} PARENT_SCOPE)
endfunction()

# Why this nvcc is too old, or nothing.
function(check_nvcc_version nvcc result)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE printed ERROR_QUIET)
  set(${result} "" PARENT_SCOPE)
  if(printed MATCHES "release ([0-9]+\\.[0-9]+)" AND CMAKE_MATCH_1 VERSION_LESS oldest_cuda)
    set(${result} "${nvcc} is version ${CMAKE_MATCH_1}, but ${oldest_cuda} or later is needed"
      PARENT_SCOPE)
  endif()
endfunction()

function(warn_without_cuda cause)
  set(text "FlashEngram is built without CUDA: ${cause}. CUDACXX can name another nvcc.")
  message(WARNING "${text}")
  if(SKBUILD)  # pip hides the output of a build that succeeds, so the terminal is told directly
    execute_process(COMMAND sh -c "printf '\\n%s\\n' \"$0\" > /dev/tty" "${text}" ERROR_QUIET)
  endif()
endfunction()

if(ENGRAM_CUDA OR NOT DEFINED ENGRAM_CUDA)
  find_nvcc(nvcc)
  if(nvcc)
    check_nvcc_version(${nvcc} unfit)
  endif()
endif()

set(have_nvcc OFF)
if(DEFINED ENGRAM_CUDA)
  if(unfit)
    message(FATAL_ERROR "ENGRAM_CUDA is on, but CUDA cannot be built: ${unfit}")
  endif()
elseif(NOT nvcc)
  message(STATUS "FlashEngram is built without CUDA: nvcc was not found")
elseif(unfit)
  warn_without_cuda("${unfit}")
else()
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(have_nvcc ON)
  else()
    warn_without_cuda("${nvcc} cannot compile a program here")
  endif()
endif()
option(ENGRAM_CUDA "Build the CUDA backend (by default, if nvcc is found)" ${have_nvcc})

if(ENGRAM_CUDA)
  # Machine code also runs on later GPUs of its major version: Ampere's on Ada, sm_100's on sm_103
  # and sm_120's on sm_121. Any other GPU after Hopper compiles Hopper's PTX.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
    execute_process(COMMAND ${nvcc} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
    foreach(blackwell 100 120)
      if(known MATCHES "sm_${blackwell}\n")
        list(APPEND CMAKE_CUDA_ARCHITECTURES ${blackwell}-real)
      endif()
    endforeach()
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # CUDA::cudart_static, for the one target that needs it
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  find_package(CUDAToolkit ${oldest_cuda} REQUIRED)
  message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # which first knew nvcc's C++20; Debian 12 has 3.25.1
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()

  # Division and square root are within 2 ulp. Subnormals stay, since every code decodes exactly.
  set(ENGRAM_CUDA_FLAGS --expt-relaxed-constexpr --prec-div=false --prec-sqrt=false)
  # nvcc alone leaves small machine code uncompressed, at five times the size. --compress-mode would
  # save a little more, but needs a newer driver.
  list(APPEND ENGRAM_CUDA_FLAGS -Xfatbin=-compress-all)
  if(ENGRAM_WERROR)
    list(APPEND ENGRAM_CUDA_FLAGS --Werror=all-warnings)
  endif()
endif()
